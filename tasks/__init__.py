"""The Prefect tasks, with their retry and cache policy. Each calls one phase of the core."""
