"""`stagein node`: the loop that follows schedules and takes runs from the server."""
