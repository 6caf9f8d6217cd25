"""What a node tells those who watch it: Prometheus metrics, a health check and Prefect events."""
