"""Prefect flows, and how a command starts one. Importing this package loads no Prefect."""
