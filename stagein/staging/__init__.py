"""The one sequence: lock, plan, execute the steps, catalog, publish."""
