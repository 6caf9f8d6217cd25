"""stagein gets training data onto GPU nodes, whole and fast.

    stagein.sync("s3://corpora/nemotron", "/scratch/nemotron", prune=True)
    with stagein.hold("/scratch/nemotron") as data:
        train(data.version)

Each name is imported when it is first used, so that importing this package costs nothing.
"""

# ruff: noqa: F405

__version__ = "0.1.0"
__all__ = [
    "AuditJob",
    "Cancelled",
    "DataError",
    "DestinationError",
    "HashMismatch",
    "Held",
    "ItemsFailed",
    "ManifestError",
    "NotReady",
    "SourceChanged",
    "SourceError",
    "SourceUnavailable",
    "StageinError",
    "UsageError",
    "audit",
    "check",
    "datasets",
    "history",
    "hold",
    "plan",
    "remove",
    "rollback",
    "sync",
]

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from stagein.api import audit, check, datasets, history, hold, plan, remove, rollback, sync
    from stagein.auditing import AuditJob
    from stagein.errors import *  # noqa: F403


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'stagein' has no attribute {name!r}")
    from importlib import import_module

    home = "auditing" if name == "AuditJob" else "api" if name.islower() else "errors"
    return getattr(import_module(f"stagein.{home}"), name)
