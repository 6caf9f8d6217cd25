"""Why a folder has no receipt: a sync is under way, or it is not the folder that was meant."""

import difflib
import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stagein.destination.durable import opened, try_flock
from stagein.destination.layout import Destination
from stagein.destination.lock import EXPIRY_SECONDS, HEARTBEAT_SECONDS
from stagein.progress import Progress
from stagein.runtime.threads import repeating
from stagein.units import format_size

_PROGRESS = "progress"  # in the work area. Nothing depends on it, so it is never flushed


@contextmanager
def sharing_progress(destination: Destination, progress: Progress) -> Iterator[None]:
    """Lets `check` say how far this run has come."""
    file = destination.work / _PROGRESS

    def write() -> None:
        phase, _ = progress.snapshot()
        with suppress(OSError):
            file.write_text(f"{format_size(phase.done)} of {format_size(phase.total or 0)}")

    try:
        with repeating(write, HEARTBEAT_SECONDS):
            yield
    finally:
        with suppress(OSError):
            file.unlink()


def why_not_staged(destination: Destination) -> str:
    root = destination.root
    if writer := writer_of(destination):
        with suppress(OSError, ValueError):
            if reached := (destination.work / _PROGRESS).read_text():
                return f"{writer}: {reached}"
        return writer
    if os.path.exists(destination.records):
        return "its receipt is missing, as after a purge or a removal that was cut off"
    if os.path.isdir(destination.work):
        return "nothing is staged here yet: a sync was cut off or failed"
    if above := next((p for p in root.parents if os.path.isfile(Destination(p).receipt)), None):
        return f"it lies inside the staged folder {above}; give that one"
    if os.path.isdir(root):
        inside = _staged_in(root)
        return "nothing is staged here" + f", but in {', '.join(inside[:5])} below it" * bool(
            inside
        )
    similar = difflib.get_close_matches(root.name, _staged_in(root.parent), 1)
    return "there is no such folder" + "".join(
        f"; did you mean {root.parent / n}?" for n in similar
    )


def writer_of(destination: Destination) -> str | None:
    owner_file = destination.owner
    with suppress(OSError, ValueError, LookupError, TypeError):
        owner, age = json.loads(owner_file.read_bytes()), time.time() - owner_file.stat().st_mtime
        with opened(destination.lock) as lock:
            is_locked = not try_flock(lock, fcntl.LOCK_SH)
        if is_locked or (owner["host"] != socket.gethostname() and age < EXPIRY_SECONDS):
            return "process {pid} on {host} has been staging it since {since}".format(**owner)
    return None


def _staged_in(folder: os.PathLike[str]) -> list[str]:
    with suppress(OSError):
        names = sorted(os.listdir(folder))[:1000]
        return [n for n in names if os.path.isfile(Destination.at(os.path.join(folder, n)).receipt)]
    return []
