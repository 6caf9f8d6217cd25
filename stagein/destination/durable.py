"""The system calls that make a change survive power loss, and the errors of the disk."""

import ctypes
import errno
import fcntl
import itertools
import os
import pwd
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from stagein.errors import DestinationError
from stagein.runtime.cancellation import detached
from stagein.tree import bottom_up, is_folder, lstat, walk

TEMPORARY_SUFFIX = ".stagein-tmp"
_LIBC = ctypes.CDLL(None, use_errno=True)
_START_WRITE_OUT = 2  # SYNC_FILE_RANGE_WRITE
MOST_SINGLE_FLUSHES = 48
_FREEING_THREADS = 32
FREED_IN_A_TURN = 128
_T = TypeVar("_T")
_ADVICE = {
    errno.ENOSPC: "Make room and run the same command: finished work is kept.",
    errno.EDQUOT: "Make room in your quota and run the same command: finished work is kept.",
    errno.ECHILD: "Check the node's disk and memory, then run the same command.",
    errno.EROFS: "Choose a destination on a writable file system.",
    errno.EXDEV: "A destination must lie on one file system, with nothing mounted inside it.",
    errno.ENOTDIR: "Move the file that is in the way, or choose another destination.",
    errno.EEXIST: "Move the file that is in the way, or choose another destination.",
}


class NoAccess(DestinationError):
    """This user may not write there, or nobody may."""


class ChildDied(DestinationError):
    """A child process was killed at its work, as by the OOM killer."""

    is_transient, max_wait = True, 60


_ERRORS: dict[int, type[DestinationError]] = {errno.ECHILD: ChildDied} | dict.fromkeys(
    (errno.EACCES, errno.EPERM, errno.EROFS), NoAccess
)


@contextmanager
def disk_errors(subject: object) -> Iterator[None]:
    """The boundary at which the destination's OSErrors become DestinationErrors."""
    try:
        yield
    except OSError as error:
        code = error.errno or 0
        advice = _ADVICE.get(code, "Check the disk, then run the same command.")
        if isinstance(error, PermissionError):
            advice = _access_advice(error.filename)
        where = f" ({error.filename})" if isinstance(error.filename, str) else ""
        kind = _ERRORS.get(code, DestinationError)
        raise kind(f"{subject}: {error.strerror or error}{where}. {advice}") from error


def _access_advice(filename: object) -> str:
    """Names the owner of the path, or of the nearest folder above it that can be seen."""
    path = Path(filename if isinstance(filename, str) else "")
    nearest = next(filter(os.path.lexists, (path, *path.parents)), path)
    if not path.is_absolute() or (uid := nearest.lstat().st_uid) == os.geteuid():
        return "Give this user access there, or choose another destination."
    owner = f"user {uid}"
    with suppress(KeyError):
        owner = pwd.getpwuid(uid).pw_name
    return (
        f"{nearest} belongs to {owner}. Have {owner} run this command, or share the destination "
        "with your group (`chmod -R g+rwX` on it, and `umask 002` before each sync), or choose "
        "another destination."
    )


@contextmanager
def opened(path: Path | str, flags: int = os.O_RDONLY, dir_fd: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666, dir_fd=dir_fd)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def try_flock(descriptor: int, mode: int) -> bool:
    """Takes the lock unless someone has it. A file system without flock refuses nobody."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        pass
    return True


def write_all(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)


def flush(path: Path | str) -> None:
    """Flushes one file or folder."""
    with opened(path) as descriptor:
        os.fsync(descriptor)


def flush_file_system(path: Path) -> None:
    """Flushes all of `path`'s file system: one call in place of an fsync for each file."""
    if not hasattr(_LIBC, "syncfs"):
        os.sync()
        return
    with opened(path) as descriptor:
        if _LIBC.syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))


def flush_all(paths: Iterable[Path | str], on: Path) -> None:
    """Flushes a few one by one, since syncfs also waits for other programs' writes."""
    first = list(itertools.islice(paths, MOST_SINGLE_FLUSHES + 1))
    if len(first) > MOST_SINGLE_FLUSHES:
        flush_file_system(on)
    else:
        for path in first:
            flush(path)


def flush_tree(root: Path) -> None:
    below = (child.path for _, child in walk(root) if not child.is_symlink())
    flush_all(itertools.chain([root], below), on=root)


def free_each(free: Callable[[_T], object], values: Iterable[_T]) -> None:
    """Calls `free`, which deletes a file, for each value: in any order, and past a Cancel.

    A deletion waits for the disk's discard or for a server, so many are made side by side.
    """
    from stagein.runtime.threads import parallel_map  # `check` does not wait for these
    from stagein.spool import batched

    def turn(batch: list[_T]) -> None:
        for value in batch:
            free(value)

    batches = batched(values, FREED_IN_A_TURN)
    turn(next(batches, []))
    with detached():
        for _ in parallel_map(turn, batches, _FREEING_THREADS, ahead=2 * _FREEING_THREADS):
            pass


def remove_tree(root: Path, ignore_errors: bool = False) -> None:
    """`shutil.rmtree` for millions of files, which that would list in memory and free in turn."""

    def remove(found: tuple[str, bool]) -> None:
        with suppress(OSError):  # such as a folder that another thread has not emptied yet
            (os.rmdir if found[1] else os.unlink)(f"{root}/{found[0]}")

    with suppress(OSError):
        if is_folder(root):
            free_each(remove, bottom_up(root, guard=lambda _: suppress(OSError)))
    shutil.rmtree(root, ignore_errors)


def make_folders(folder: Path) -> None:
    """Like `mkdir -p`, with each new folder flushed into its parent."""
    if not folder.is_dir():
        make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        flush(folder.parent)


def make_folders_like(folder: Path, model: Path, top: Path) -> None:
    """Makes what is missing of `folder` with the modes of `model` and its parents below `top`.

    So a file that moves from `model` to `folder` stays as private as it was.
    """
    if not folder.is_dir():
        is_modelled = top in model.parents
        make_folders_like(folder.parent, model.parent if is_modelled else top, top)
        folder.mkdir(exist_ok=True)
        if is_modelled and (found := lstat(model)):
            folder.chmod(stat.S_IMODE(found.st_mode) | stat.S_IRWXU)


@contextmanager
def temporary_in(folder: Path) -> Iterator[Path]:
    """A free name, whose file is removed unless it has been renamed."""
    temporary = folder / f".{secrets.token_hex(6)}{TEMPORARY_SUFFIX}"
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def remove_temporaries(folder: Path) -> None:
    """Removes those that a killed run left. The caller holds the lock."""
    for temporary in folder.glob(f".*{TEMPORARY_SUFFIX}"):
        temporary.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yields a file to write in `scratch`, and then flushes it and renames it to `path`."""
    with temporary_in(scratch or path.parent) as temporary:
        yield temporary
        flush(temporary)
        os.rename(temporary, path)
    flush(path.parent)


def write_atomically(path: Path, content: bytes, scratch: Path | None = None) -> None:
    with replacing(path, scratch) as temporary:
        temporary.write_bytes(content)


def link_or_copy(file: Path, to: Path) -> None:
    """A second name for a file or link, or else a copy with its mode and mtime."""
    try:
        os.link(file, to, follow_symlinks=False)
    except OSError:
        shutil.copy2(file, to, follow_symlinks=False)


def allocate(descriptor: int, size: int) -> None:
    """Claims disk blocks where that is cheap; posix_fallocate would write zeros where it is not."""
    if not size or not hasattr(_LIBC, "fallocate"):
        return
    failed = _LIBC.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
    if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise OSError(code, os.strerror(code))


def start_write_out(descriptor: int) -> None:
    """Sends a file's dirty pages on their way without waiting for them."""
    if hasattr(_LIBC, "sync_file_range"):
        _LIBC.sync_file_range(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITE_OUT)


def drop_from_cache(descriptor: int) -> None:
    """Drops a file's flushed pages from the page cache."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
