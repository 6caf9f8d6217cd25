"""What a running sync leaves on the disk for the process that shares its destination.

It announces the items that it will fetch, so that a request for one of them can wait. In a fleet it
also relays the latest pieces of the archives that it unpacks. A child can then unpack them at the
same time, at the origin's size, where it would otherwise wait for the last of their files.
"""

import json
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from stagein.destination.disk_space import free_bytes
from stagein.destination.layout import Destination
from stagein.destination.lock import HEARTBEAT_SECONDS
from stagein.hashing import piece_hash
from stagein.runtime.threads import repeating
from stagein.spool import json_list

SILENT_SECONDS = 12.0  # after which an announcement is a dead run's
RELAY_SECONDS = 120.0
RELAY_BYTES = 2 << 30
_SHARE_OF_SPARE_DISK = 4  # a relay takes at most one part in this many


class Announcement(NamedTuple):
    version: str
    identities: Collection[str]


def announcement_file(destination: Destination) -> Path:
    return destination.work / "fetching"


def relay_folder(destination: Destination) -> Path:
    """Not in the work area, since a child needs the last pieces after the publish."""
    return destination.state / "relay"


@contextmanager
def announcing(destination: Destination, announcement: Announcement) -> Iterator[None]:
    """Nothing of the run depends on it, so it is never flushed, and its errors are ignored."""
    file = announcement_file(destination)

    def renew() -> None:
        with suppress(OSError):
            try:
                os.utime(file)
            except FileNotFoundError:
                with file.open("w") as out:
                    out.write(f"[{json.dumps(announcement.version)}, ")
                    out.writelines(json_list(announcement.identities))
                    out.write("]")

    try:
        renew()
        with repeating(renew, HEARTBEAT_SECONDS):
            yield
    finally:
        with suppress(OSError):
            file.unlink()


class Relay:
    """Keeps the latest pieces, each in a file after its hash. The sharing process sweeps up."""

    def __init__(self, destination: Destination, min_free: int) -> None:
        self._folder = relay_folder(destination)
        shutil.rmtree(self._folder, ignore_errors=True)
        spare = free_bytes(destination.root) - min_free
        self._room = min(RELAY_BYTES, spare // _SHARE_OF_SPARE_DISK)
        self._kept: deque[tuple[Path, int]] = deque()
        self._mutex = threading.Lock()

    def add(self, identity: str, number: int, piece: memoryview) -> None:
        file = self._folder / f"{identity}.{number}"
        unfinished = file.with_name(f"{file.name}.{threading.get_ident()}")
        with suppress(OSError):
            with self._mutex:
                self._kept.append((file, len(piece)))
                self._room -= len(piece)
                while self._room < 0 and self._kept:
                    oldest, size = self._kept.popleft()
                    self._room += size
                    oldest.unlink(missing_ok=True)
                if not self._kept:
                    return
            self._folder.mkdir(exist_ok=True)
            with unfinished.open("wb") as out:
                out.writelines([piece_hash(piece).encode(), piece])
            os.rename(unfinished, file)


def sweep_relay(destination: Destination, older_than: float = RELAY_SECONDS) -> None:
    folder = relay_folder(destination)
    with suppress(OSError):
        for file in folder.iterdir():
            if time.time() - file.stat().st_mtime >= older_than:
                file.unlink()
        if not announcement_file(destination).exists():
            folder.rmdir()
