"""The system calls that make a change survive power loss, and the errors of the disk."""

import ctypes
import errno
import itertools
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stagein.errors import DestinationError

TEMPORARY_SUFFIX = ".stagein-tmp"
_LIBC = ctypes.CDLL(None, use_errno=True)
_START_WRITE_OUT = 2  # SYNC_FILE_RANGE_WRITE
_MOST_SINGLE_FLUSHES = 48
_ADVICE = {
    errno.ENOSPC: "Make room and run the same command: finished work is kept.",
    errno.EDQUOT: "Make room in your quota and run the same command: finished work is kept.",
    errno.ECHILD: "Check the node's disk and memory, then run the same command.",
    errno.EROFS: "Choose a destination on a writable file system.",
    errno.EACCES: "Give this user access there, or choose another destination.",
    errno.EPERM: "Give this user access there, or choose another destination.",
    errno.EXDEV: "A destination must lie on one file system, with nothing mounted inside it.",
    errno.ENOTDIR: "Move the file that is in the way, or choose another destination.",
    errno.EEXIST: "Move the file that is in the way, or choose another destination.",
}


@contextmanager
def disk_errors(subject: object) -> Iterator[None]:
    """The boundary at which the destination's OSErrors become DestinationErrors."""
    try:
        yield
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Check the disk, then run the same command.")
        where = f" ({os.fsdecode(error.filename)})" if isinstance(error.filename, str) else ""
        raise DestinationError(f"{subject}: {error.strerror or error}{where}. {advice}") from error


@contextmanager
def opened(path: Path | str, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path | str) -> None:
    """Flush one file or folder."""
    with opened(path) as descriptor:
        os.fsync(descriptor)


def flush_file_system(path: Path) -> None:
    """One call in place of an fsync for each of many files."""
    if not hasattr(_LIBC, "syncfs"):
        os.sync()
        return
    with opened(path) as descriptor:
        if _LIBC.syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))


def flush_all(paths: Iterable[Path | str], on: Path) -> None:
    """A few are flushed one by one, since syncfs also waits for other programs' writes."""
    first = list(itertools.islice(paths, _MOST_SINGLE_FLUSHES + 1))
    if len(first) > _MOST_SINGLE_FLUSHES:
        flush_file_system(on)
    else:
        for path in first:
            flush(path)


def flush_tree(root: Path) -> None:
    flush_all(_files_and_folders(str(root)), on=root)


def _files_and_folders(folder: str) -> Iterator[str]:
    yield folder
    with os.scandir(folder) as children:
        for child in children:
            if child.is_dir(follow_symlinks=False):
                yield from _files_and_folders(child.path)
            elif not child.is_symlink():
                yield child.path


def make_folders(folder: Path) -> None:
    """Like `mkdir -p`, with each new folder flushed into its parent."""
    if not folder.is_dir():
        make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        flush(folder.parent)


def write_atomically(path: Path, content: bytes) -> None:
    """Temporary file, flush, rename, flush the folder."""
    temporary = path.with_name(f".{secrets.token_hex(6)}{TEMPORARY_SUFFIX}")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.rename(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    flush(path.parent)


def allocate(descriptor: int, size: int) -> None:
    """Claim disk blocks where that is cheap; posix_fallocate would write zeros where it is not."""
    if not size or not hasattr(_LIBC, "fallocate"):
        return
    failed = _LIBC.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
    if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise OSError(code, os.strerror(code))


def start_write_out(descriptor: int) -> None:
    """Send a file's dirty pages on their way without waiting for them."""
    if hasattr(_LIBC, "sync_file_range"):
        _LIBC.sync_file_range(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITE_OUT)


def drop_from_cache(descriptor: int) -> None:
    """Only flushed pages are dropped."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
