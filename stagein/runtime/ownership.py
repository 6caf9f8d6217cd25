"""Whether this process is stagein's own, or that of a program which calls it as a library.

Only in its own may stagein change what the whole process shares: the garbage collector, the
environment, and other libraries' logging.
"""

import gc

_is_ours = False


def own_this_process() -> None:
    """Declares that nothing but stagein runs here. Each entry point calls it first."""
    global _is_ours  # noqa: PLW0603
    _is_ours = True
    # Manifests and receipts make many objects and no cycles, so collections would find nothing.
    gc.set_threshold(50_000)


def owns_this_process() -> bool:
    return _is_ours
