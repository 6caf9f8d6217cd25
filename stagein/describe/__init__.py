"""`stagein manifest`: a transfer manifest for data where it lies."""
