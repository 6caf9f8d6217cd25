"""An update that waits for jobs: its note in the work area, and whom it keeps waiting in turn.

The run locks its note while it waits, so a run that is killed keeps nobody waiting.
"""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from stagein.destination.durable import opened, temporary_in, try_flock
from stagein.destination.holders import held_by_this_job, is_this_jobs
from stagein.destination.layout import Destination, encode_state, read_state
from stagein.errors import DestinationError

_GRACE_SECONDS = 1.0


class Wait(NamedTuple):
    """--wait and --drain."""

    seconds: float = 0
    drain: bool = False


NO_WAIT = Wait()


class WaitingUpdate(NamedTuple):
    version: str | None  # None if --replace waits, before anything is fetched
    since: int  # seconds since 1970
    host: str
    pid: int | None  # None once its run has given up
    drain: bool

    def __str__(self) -> str:
        since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.since))
        update = "An update" + f" to version {self.version}" * bool(self.version)
        if self.pid is None:
            return f"{update} is waiting: jobs held the data at {since}. Run `stagein sync` again."
        return (
            f"{update} has been waiting for jobs to end since {since}, in process {self.pid} "
            f"on {self.host}." + " New jobs wait for it." * self.drain
        )


@contextmanager
def announced(destination: Destination, version: str | None, wait: Wait) -> Iterator[None]:
    """Shows that this run waits. After an error the note stays, until the next sync."""
    now = time.time()
    update = WaitingUpdate(version, int(now), socket.gethostname(), os.getpid(), wait.drain)
    until = min(now + wait.seconds + _GRACE_SECONDS, 1e18)
    with temporary_in(destination.work) as file, opened(file, os.O_WRONLY | os.O_CREAT) as note:
        try_flock(note, fcntl.LOCK_EX)
        os.write(note, encode_state(update._asdict() | {"until": until}))
        os.rename(file, destination.waiting)
        yield
        destination.waiting.unlink(missing_ok=True)


def waiting_update(destination: Destination) -> WaitingUpdate | None:
    with (
        suppress(OSError, DestinationError, KeyError, TypeError),
        opened(destination.waiting) as note,
    ):
        stored = read_state(destination.waiting) or {}
        update = WaitingUpdate(*(stored[name] for name in WaitingUpdate._fields))
        # A run that stands still, as after Ctrl-Z, keeps its lock past its time.
        has_ended = try_flock(note, fcntl.LOCK_SH) or time.time() > stored["until"]
        return update._replace(pid=None, drain=False) if has_ended else update
    return None


def is_draining(destination: Destination) -> bool:
    return bool((update := waiting_update(destination)) and update.drain)


def must_wait_for_update(destination: Destination) -> bool:
    """Whether a new hold has to wait. A job that a drain waits for never does, or neither ends."""
    return (
        is_draining(destination)
        and not any(map(is_draining, held_by_this_job()))
        and not is_this_jobs(destination)
    )


def waits_for_this_job(destination: Destination) -> bool:
    return bool((update := waiting_update(destination)) and update.pid) and is_this_jobs(
        destination
    )
