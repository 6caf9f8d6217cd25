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
    "index",
    "manifest",
    "pack",
    "plan",
    "remove",
    "rollback",
    "run_async",
    "sync",
]

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from stagein.api import (
        audit,
        check,
        datasets,
        history,
        hold,
        index,
        manifest,
        pack,
        plan,
        remove,
        rollback,
        sync,
    )
    from stagein.api.asynchronous import run_async
    from stagein.auditing import AuditJob
    from stagein.errors import *  # noqa: F403
else:  # hidden from type checkers, which would take any misspelt name for one of these
    _HOMES = {"AuditJob": "auditing", "run_async": "api.asynchronous"}

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'stagein' has no attribute {name!r}")
        from importlib import import_module

        home = _HOMES.get(name, "api" if name.islower() else "errors")
        return getattr(import_module(f"stagein.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
