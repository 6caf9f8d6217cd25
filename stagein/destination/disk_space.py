"""Disk space: claimed before the first byte, and handed out as files are written."""

import fcntl
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from stagein.destination.durable import allocate, opened, try_flock
from stagein.destination.room import ask_for_room
from stagein.errors import DestinationError
from stagein.runtime.cancellation import poll
from stagein.tree import is_folder, lstat, walk
from stagein.units import format_size

_STEP_BYTES = 4 << 20
_SPARE_BYTES = 1 << 20  # so that a run that must stop can still write its records
_TURN_SECONDS = 5.0  # a lock that lasts longer is someone's own, as in `flock DEST stagein sync`


def free_bytes(path: Path) -> int:
    """The free space on the file system that holds `path`, or will."""
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    usage = os.statvfs(existing)
    return usage.f_bavail * usage.f_frsize


def bytes_freed_by(found: os.stat_result) -> int:
    """The disk that one name of a file stands for."""
    return found.st_blocks * 512 // max(found.st_nlink, 1)


def bytes_under(folder: Path) -> int:
    """The disk that a folder's files take. A run may be changing it meanwhile."""
    if not is_folder(folder):
        return 0
    children = walk(folder, guard=lambda _: suppress(OSError))
    files = (lstat(child.path) for _, child in children if child.is_file(follow_symlinks=False))
    return sum(map(bytes_freed_by, filter(None, files)))


class DiskSpace:
    """Writers call `take` before they use disk. A placeholder file holds what is not yet taken."""

    def __init__(self, folder: Path, min_free: int = 0) -> None:
        self._folder, self._min_free = folder, min_free
        self._placeholder = folder / "reserved"
        self._descriptor: int | None = None  # its name may be removed, and taken by another run
        self._reserved = 0
        self._granted = 0
        self._mutex = threading.Lock()
        self.make_room: Callable[[int], None] = ask_for_room  # is given the bytes that are missing

    def reserve(self, size: int, files: int) -> None:
        real = self._folder.resolve()
        mount = next(parent for parent in (real, *real.parents) if os.path.ismount(parent))
        with ExitStack() as stack:
            # In turns, since two runs at once could each get half. Jobs may hold that folder.
            with suppress(OSError):
                turn = stack.enter_context(opened(mount))
                for _ in poll(0.01, _TURN_SECONDS):
                    if try_flock(turn, fcntl.LOCK_EX) or try_flock(turn, fcntl.LOCK_SH):
                        break
            self._require(size, "Make room, stage a part with --only, or update with --replace.")
            usage = os.statvfs(self._folder)
            if usage.f_files and usage.f_favail < files:
                raise DestinationError(
                    f"Too few inodes on the destination's disk: {files:,} needed, "
                    f"{usage.f_favail:,} free. Remove files there, or choose another disk."
                )
            self.release()
            self._descriptor = os.open(self._placeholder, os.O_WRONLY | os.O_CREAT, 0o666)
            allocate(self._descriptor, size)
            self._reserved = os.fstat(self._descriptor).st_size

    def take(self, size: int) -> None:
        """Accounts for bytes about to be written. Raises rather than let the disk fill."""
        with self._mutex:
            if size > self._granted:
                missing = size - self._granted
                from_reserve = min(max(missing, _STEP_BYTES), self._reserved)
                if from_reserve and self._descriptor is not None:
                    self._reserved -= from_reserve
                    os.ftruncate(self._descriptor, self._reserved)
                if from_reserve < missing:
                    advice = "Make room and run the same command: finished work is kept."
                    beyond = self._require(missing, advice)
                    self._granted += missing + min(beyond // 2, _STEP_BYTES)
                else:
                    self._granted += from_reserve
            self._granted -= size

    def release(self) -> None:
        with self._mutex:
            descriptor, self._descriptor, self._reserved = self._descriptor, None, 0
            if descriptor is not None:
                with suppress(OSError):
                    if os.path.samestat(os.fstat(descriptor), self._placeholder.stat()):
                        self._placeholder.unlink()
                os.close(descriptor)

    def _require(self, size: int, advice: str) -> int:
        """Raises unless `size` fits. Returns how much would be left."""
        free = free_bytes(self._folder)
        left = free - self._min_free - _SPARE_BYTES - size
        if size and left < 0:
            self.make_room(-left)
            left += (now := free_bytes(self._folder)) - free
            free = now
        if size and left < 0:
            kept = f" plus {format_size(self._min_free)} for --min-free" if self._min_free else ""
            raise DestinationError(
                f"Too little room on the destination's disk: {format_size(size)} needed{kept}, "
                f"{format_size(free)} free. {advice}"
            )
        return left
