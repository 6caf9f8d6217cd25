"""Prefect tasks, and their retry and cache policy. They are thin: the core does the work."""
