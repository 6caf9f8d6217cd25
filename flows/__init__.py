"""The Prefect flows. Importing this package loads no Prefect."""
