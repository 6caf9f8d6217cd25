"""Jobs hold a destination with shared flocks, which need no right to write.

Publishing needs the one on `.stagein/hold` exclusively, so no file changes under a job. A purge may
remove that file, so a job also locks the destination's folder. That lock alone would not do: on a
network file system, only a file's lock reaches other machines.
"""

import fcntl
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from stagein.destination.durable import opened
from stagein.destination.layout import Destination
from stagein.destination.lock import try_flock
from stagein.errors import Held
from stagein.runtime.cancellation import poll

# A job that finds the data not ready lets go within this time.
_PATIENCE_SECONDS = 1.0


def make_holdable(destination: Destination) -> None:
    """Makes the file, which a job that can only read cannot, or renews its time against a purge."""
    with suppress(OSError):
        destination.hold.touch()


def take_hold(destination: Destination) -> int | None:
    """A descriptor that holds until its last copy is closed; None if nothing can be held now."""
    if not destination.receipt.exists():
        return None
    make_holdable(destination)
    with ExitStack() as stack:
        locks = []
        with suppress(OSError):  # the folder first, since a publisher looks at it last
            folder = stack.enter_context(opened(destination.root))
            if any(try_flock(folder, fcntl.LOCK_SH) for _ in poll(0.01, 0.1)):
                locks.append(folder)
        try:
            with suppress(FileNotFoundError):
                locks.append(stack.enter_context(opened(destination.hold)))
                fcntl.flock(locks[-1], fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return _as_one(locks) if locks else None


def is_held(destination: Destination) -> bool:
    with suppress(FileNotFoundError), opened(destination.hold, os.O_RDWR) as file:
        if not try_flock(file, fcntl.LOCK_EX):
            return True
    return _is_folder_held(destination)


@contextmanager
def without_holders(destination: Destination, waiting: str) -> Iterator[None]:
    """Keeps new jobs out meanwhile. `waiting` says, for the error, what cannot be done."""
    with opened(destination.hold, os.O_RDWR | os.O_CREAT) as file:
        tries = poll(0.02, _PATIENCE_SECONDS)
        if not any(
            try_flock(file, fcntl.LOCK_EX) and not _is_folder_held(destination) for _ in tries
        ):
            raise Held(
                f"A job holds {destination.root}, so {waiting}. "
                "Run the same command when the job has ended."
            )
        yield


def _as_one(descriptors: list[int]) -> int:
    """A socket with the descriptors waiting in it, which keeps them open until it is closed."""
    sender, receiver = socket.socketpair()
    with sender, receiver:
        socket.send_fds(sender, [b"hold"], descriptors)
        return receiver.detach()


def _is_folder_held(destination: Destination) -> bool:
    """Whether it has a shared lock. An exclusive one is someone's `flock DEST stagein sync`."""
    with suppress(FileNotFoundError), opened(destination.root) as folder:
        return not try_flock(folder, fcntl.LOCK_EX) and try_flock(folder, fcntl.LOCK_SH)
    return False


def keep_while_this_process_lives(hold: int) -> None:
    """Forks a process that keeps a copy of `hold`, since a job may close all its descriptors."""
    job = os.getpid()
    if first := os.fork():
        os.waitpid(first, 0)
        return
    try:
        os.setsid()
        os.chdir("/")
        os.closerange(0, hold)
        os.closerange(hold + 1, os.sysconf("SC_OPEN_MAX"))
        wait_for_job = _watch(job)
        if not os.fork():  # once more, so as not to be a child that the job would wait for
            wait_for_job()
    finally:
        os._exit(0)


def _watch(pid: int) -> Callable[[], object]:
    def until_gone() -> None:
        while True:
            os.kill(pid, 0)  # raises once it is gone
            time.sleep(0.5)

    try:
        return partial(select.select, [os.pidfd_open(pid)], [], [])
    except (AttributeError, OSError):
        return until_gone
