"""Jobs hold a destination with a shared flock, which needs no right to write. Publishing needs
that lock exclusively, so no file changes under a job."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from stagein.destination.durable import opened
from stagein.destination.layout import Destination
from stagein.destination.lock import try_flock
from stagein.errors import Held
from stagein.runtime.cancellation import poll

# A job that finds the data not ready lets go within this time.
_PATIENCE_SECONDS = 1.0


def make_holdable(destination: Destination) -> None:
    """A scratch purge may have taken the file, and a job that can only read cannot make it."""
    if not destination.hold.exists():
        destination.hold.touch()


def take_hold(destination: Destination) -> int | None:
    """A descriptor that holds until its last copy is closed; None if nothing can be held now."""
    if not destination.receipt.exists():
        return None
    make_holdable(destination)
    descriptor = os.open(destination.hold, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor


def is_held(destination: Destination) -> bool:
    try:
        with opened(destination.hold, os.O_RDWR) as descriptor:
            return not try_flock(descriptor, fcntl.LOCK_EX)
    except FileNotFoundError:
        return False


@contextmanager
def without_holders(destination: Destination, waiting: str) -> Iterator[None]:
    """Keeps new jobs out meanwhile. `waiting` says, for the error, what cannot be done."""
    with opened(destination.hold, os.O_RDWR | os.O_CREAT) as descriptor:
        if not any(try_flock(descriptor, fcntl.LOCK_EX) for _ in poll(0.02, _PATIENCE_SECONDS)):
            raise Held(
                f"A job holds {destination.root}, so {waiting}. "
                "Run the same command when the job has ended."
            )
        yield
