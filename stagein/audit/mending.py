"""The writes of a repair. Only verified bytes reach a final path, and never through a link."""

import os
import secrets
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from stagein.audit.disk import DiskFile, piece_buffer, piece_count
from stagein.audit.inspector import Damage, is_piece_of
from stagein.audit.refetch import Original
from stagein.destination.disk_space import DiskSpace
from stagein.destination.durable import TEMPORARY_SUFFIX, opened
from stagein.destination.layout import Destination
from stagein.model import PIECE_BYTES, FileEntry
from stagein.transfer.writer import FileWriter

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_NOFOLLOW | os.O_NONBLOCK


class Obstructed(Exception):
    """Only staging the item can mend this, or say what is in the way."""


class Mender:
    def __init__(
        self, destination: Destination, min_free: int, checkpoint: Callable[[], None]
    ) -> None:
        self._destination, self._checkpoint = destination, checkpoint
        self._space = DiskSpace(destination.state, min_free)

    def identity_of(self, entry: FileEntry) -> object:
        """Equal for hard links that should have the same content."""
        with suppress(OSError):
            found = os.lstat(self._destination.root / entry.path)
            return found.st_dev, found.st_ino, entry.sha256, entry.mtime_ns
        return entry.path

    def restore(self, damage: Damage) -> None:
        """A folder, a link or an mtime, which the receipt holds in full."""
        entry = damage.entry
        if entry.kind == "folder":
            with self._folder(entry.path):
                return
        with self._place_of(entry) as (folder, name):
            if entry.link_target is not None:
                with self._aside() as link:
                    link.symlink_to(entry.link_target)
                    _move(link, folder, name)
                return
            with _opened_in(folder, name, os.O_RDONLY) as descriptor:
                try:
                    _finish(descriptor, entry)
                except PermissionError:  # only its owner may set a file's time
                    raise Obstructed from None

    def rewrite(self, names: Sequence[Damage], original: Original) -> Sequence[int]:
        """`names` are the damaged hard links of one file. Returns the pieces that it wrote."""
        with self._place_of(names[0].entry) as (folder, name), ExitStack() as stack:
            descriptor = _open_to_patch(folder, name, names, stack)
            if descriptor is not None:
                self._patch(descriptor, names[0], original)
                return names[0].pieces
        with self._aside() as file:
            self._rebuild(file, names[0], original)
            for damage in names[1:]:
                with self._aside() as link, self._place_of(damage.entry) as place:
                    link.hardlink_to(file)
                    _move(link, *place)
            with self._place_of(names[0].entry) as place:
                _move(file, *place)
        return range(piece_count(names[0].entry.size))

    def _patch(self, descriptor: int, damage: Damage, original: Original) -> None:
        """In rising order, so that a file which was cut never has a gap."""
        with closing(original.pieces(damage.pieces)) as pieces:
            for number, data in zip(damage.pieces, pieces, strict=True):
                self._checkpoint()
                _write_all(descriptor, number * PIECE_BYTES, data)
        os.ftruncate(descriptor, damage.entry.size)
        _finish(descriptor, damage.entry)

    def _rebuild(self, file: Path, damage: Damage, original: Original) -> None:
        entry, bad = damage.entry, set(damage.pieces)
        present = self._destination.root / entry.path
        is_gone = damage.kind in ("missing", "replaced")
        mode = original.mode() if is_gone else present.lstat().st_mode & 0o777
        if mode is None:
            raise Obstructed
        os.close(os.open(file, os.O_CREAT | os.O_EXCL, mode | stat.S_IRUSR | stat.S_IWUSR))
        with (
            FileWriter(file, self._space, entry.size) as writer,
            closing(original.pieces(damage.pieces)) as fetched,
        ):
            for number in range(piece_count(entry.size)):
                data = next(fetched) if number in bad else _good_piece(present, number, original)
                self._checkpoint()
                writer.write(number * PIECE_BYTES, data)
            if not mode & stat.S_IWUSR:
                os.fchmod(writer.descriptor, file.stat().st_mode & ~stat.S_IWUSR)
            _finish(writer.descriptor, entry)

    @contextmanager
    def _aside(self) -> Iterator[Path]:
        file = self._destination.state / f".{secrets.token_hex(6)}{TEMPORARY_SUFFIX}"
        try:
            yield file
        finally:
            file.unlink(missing_ok=True)

    @contextmanager
    def _place_of(self, entry: FileEntry) -> Iterator[tuple[int, str]]:
        parent, _, name = entry.path.rpartition("/")
        with self._folder(parent) as folder:
            with suppress(FileNotFoundError):
                if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                    raise Obstructed
            yield folder, name

    @contextmanager
    def _folder(self, path: str) -> Iterator[int]:
        """Opened part by part, so that no link is followed. What is missing of it is made."""
        with ExitStack() as stack:
            folder = stack.enter_context(opened(self._destination.root, _FOLDER))
            for name in filter(None, path.split("/")):
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                    os.fsync(folder)
                if not stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                    raise Obstructed
                folder = stack.enter_context(_opened_in(folder, name, _FOLDER))
            yield folder


@contextmanager
def _opened_in(folder: int, name: str, flags: int) -> Iterator[int]:
    descriptor = os.open(name, flags | _FILE, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _open_to_patch(folder: int, name: str, names: Sequence[Damage], stack: ExitStack) -> int | None:
    """None if a new file must take its place: it is gone or in use, is another user's, or has a
    hard link elsewhere, which may be someone's own file."""
    if names[0].kind not in ("changed", "cut"):
        return None
    try:
        reading = stack.enter_context(_opened_in(folder, name, os.O_RDONLY))
        found = os.fstat(reading)
        if found.st_nlink != len(names) or os.geteuid() not in (0, found.st_uid):
            return None
        if found.st_mode & stat.S_IWUSR:
            return stack.enter_context(_opened_in(folder, name, os.O_WRONLY))
        os.fchmod(reading, found.st_mode | stat.S_IWUSR)
        try:
            return stack.enter_context(_opened_in(folder, name, os.O_WRONLY))
        finally:
            os.fchmod(reading, found.st_mode)
    except OSError:
        return None


def _good_piece(present: Path, number: int, original: Original) -> memoryview:
    with suppress(OSError), closing(DiskFile(str(present), original.entry.size)) as file:
        data = file.read_piece(number, piece_buffer())
        if is_piece_of(original.entry, number, data):
            return data
    return original.piece(number)


def _write_all(descriptor: int, offset: int, data: memoryview) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)


def _finish(descriptor: int, entry: FileEntry) -> None:
    """The bytes are safe before the mtime says that they are."""
    os.fsync(descriptor)
    os.utime(descriptor, ns=(entry.mtime_ns, entry.mtime_ns))
    os.fsync(descriptor)


def _move(file: Path, folder: int, name: str) -> None:
    os.rename(file, name, dst_dir_fd=folder)
    os.fsync(folder)
