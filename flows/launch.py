"""The released address of the functions in `stagein.launch`."""

from stagein.launch import audit_with_prefect, sync_with_prefect

__all__ = ["audit_with_prefect", "sync_with_prefect"]
