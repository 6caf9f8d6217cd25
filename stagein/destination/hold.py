"""Jobs hold a destination with shared flocks, which need no right to write.

Publishing needs the one on `.stagein/hold` exclusively, so no file changes under a job. A purge may
remove that file, so a job also locks the destination's folder. That lock alone would not do: on a
network file system, only a file's lock reaches other machines.
"""

import fcntl
import logging
import math
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial

from stagein.destination.durable import disk_errors, opened, try_flock
from stagein.destination.holders import holders_of, sign
from stagein.destination.last_use import make_use_recordable
from stagein.destination.layout import Destination
from stagein.destination.waiting import Wait, announced
from stagein.errors import Held, bullets
from stagein.runtime.cancellation import poll
from stagein.units import format_duration

# A job that finds the data not ready lets go within this time.
_PATIENCE_SECONDS = 1.0
_DESCRIPTORS_IN_A_MESSAGE = 250  # Linux takes 253
_log = logging.getLogger(__name__)


def make_holdable(destination: Destination) -> None:
    """Makes the file, which a job that can only read cannot, or renews its time against a purge."""
    with suppress(OSError):
        destination.hold.touch()
    make_use_recordable(destination)


def take_hold(*destinations: Destination) -> int | None:
    """A descriptor that holds them all until its last copy is closed; None if it cannot now."""
    with ExitStack() as stack:
        descriptors = []
        for destination in destinations:
            with disk_errors(f"Cannot hold {destination.root}"):
                if not (locks := _shared_locks(destination, stack)):
                    return None
                descriptors += locks + sign(destination, stack)
        with disk_errors("Cannot hold the data"):
            return _as_one(descriptors)


def _shared_locks(destination: Destination, stack: ExitStack) -> list[int]:
    if not destination.receipt.exists():
        return []
    make_holdable(destination)
    locks = []
    with suppress(OSError):  # the folder first, since a publisher looks at it last
        folder = stack.enter_context(opened(destination.root))
        if any(try_flock(folder, fcntl.LOCK_SH) for _ in poll(0.01, 0.1)):
            locks.append(folder)
    with suppress(FileNotFoundError):
        locks.append(stack.enter_context(opened(destination.hold)))
        if not any(try_flock(locks[-1], fcntl.LOCK_SH) for _ in poll(0.01, 0.1)):  # see `is_held`
            return []
    return locks


def is_held(destination: Destination) -> bool:
    """It asks by locking jobs out for an instant."""
    flags = os.O_RDWR if os.access(destination.hold, os.W_OK) else os.O_RDONLY
    with suppress(FileNotFoundError), opened(destination.hold, flags) as file:
        if not try_flock(file, fcntl.LOCK_EX):
            return True
    return _is_folder_held(destination)


def require_no_holder(destination: Destination, undone: str) -> None:
    """Raises Held. It needs neither the lock nor the right to write, and keeps no job out."""
    if all(is_held(destination) for _ in poll(0.02, _PATIENCE_SECONDS)):
        raise _held(destination, undone, None)


@contextmanager
def without_holders(
    destination: Destination, undone: str, wait: Wait | None = None, version: str | None = None
) -> Iterator[bool]:
    """Keeps new jobs out meanwhile, and yields whether it had to wait for some to end.

    `undone` says, for the error, what cannot be done. An update gives its `wait` and `version`.
    """
    with ExitStack() as stack:

        def within(seconds: float, interval: float) -> bool:
            return any(_lock_out(destination, stack) for _ in poll(interval, seconds))

        if must_wait := not _lock_out(destination, stack):
            seconds = wait.seconds if wait else 0
            with announced(destination, version, wait) if wait else nullcontext():
                if not within(_PATIENCE_SECONDS, 0.02):
                    if seconds:
                        _log.info("%s", _why_it_waits(destination, wait or Wait()))
                    if not within(seconds - _PATIENCE_SECONDS, 0.1):
                        raise _held(destination, undone, wait)
        yield must_wait


@contextmanager
def if_not_held(destination: Destination) -> Iterator[bool]:
    """Yields whether no job holds it, without waiting. If so, it keeps new jobs out meanwhile."""
    with ExitStack() as stack:
        yield not destination.hold.exists() or _lock_out(destination, stack)


def _lock_out(destination: Destination, keeper: ExitStack) -> bool:
    """One try. It opens the file anew, since a purge may remove it during a long wait."""
    with ExitStack() as stack:
        file = stack.enter_context(opened(destination.hold, os.O_RDWR | os.O_CREAT))
        if not try_flock(file, fcntl.LOCK_EX) or _is_folder_held(destination):
            return False
        keeper.push(stack.pop_all())
        return True


def _why_it_waits(destination: Destination, wait: Wait) -> str:
    limit = f" up to {format_duration(wait.seconds)}" if math.isfinite(wait.seconds) else ""
    drain = ", and new jobs wait meanwhile" * wait.drain
    return f"Waiting{limit} for the jobs that hold {destination.root}{drain}.{_named(destination)}"


def _held(destination: Destination, undone: str, wait: Wait | None) -> Held:
    advice = "Run the same command when the job has ended"
    if wait and not wait.drain:
        advice += ", or add --drain to keep new jobs out" if wait.seconds else ", or add --wait"
    return Held(f"A job holds {destination.root}, so {undone}. {advice}.{_named(destination)}")


def _named(destination: Destination) -> str:
    unseen = "a process on another machine or in another container, which left no name"
    return " Held by:" + bullets([*map(str, holders_of(destination))] or [unseen])


def _as_one(descriptors: list[int]) -> int:
    """A socket with the descriptors waiting in it, which keeps them open until it is closed."""
    sender, receiver = socket.socketpair()
    with sender, receiver:
        for at in range(0, len(descriptors), _DESCRIPTORS_IN_A_MESSAGE):
            socket.send_fds(sender, [b"hold"], descriptors[at : at + _DESCRIPTORS_IN_A_MESSAGE])
        return receiver.detach()


def _is_folder_held(destination: Destination) -> bool:
    """Whether it has a shared lock. An exclusive one is someone's `flock DEST stagein sync`."""
    with suppress(FileNotFoundError), opened(destination.root) as folder:
        return not try_flock(folder, fcntl.LOCK_EX) and try_flock(folder, fcntl.LOCK_SH)
    return False


def keep_while_this_process_lives(hold: int, at_its_end: Callable[[], object]) -> None:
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
            with suppress(ProcessLookupError):
                wait_for_job()
            at_its_end()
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
