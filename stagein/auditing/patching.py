"""The writes of a repair. Only verified bytes reach a final path, and never through a link."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path

from stagein.auditing.disk import DiskFile, piece_count
from stagein.auditing.inspector import Damage
from stagein.auditing.refetch import PieceFetcher
from stagein.destination.disk_space import DiskSpace
from stagein.destination.displaced import displace_copy
from stagein.destination.durable import opened, temporary_in, write_all
from stagein.destination.layout import Destination
from stagein.hashing import is_piece_of
from stagein.model import PIECE_BYTES, FileEntry
from stagein.transfer.pieces import piece_buffer
from stagein.transfer.writer import FileWriter

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class NeedsRestage(Exception):
    """Only staging the item can repair this, or say what is in the way."""


class Patcher:
    def __init__(
        self, destination: Destination, min_free: int, checkpoint: Callable[[], None]
    ) -> None:
        self._root, self._state, self._checkpoint = destination.root, destination.state, checkpoint
        self._space = DiskSpace(destination.state, min_free)
        self.displaced: list[str] = []

    def identity_of(self, entry: FileEntry) -> object:
        """A key that is equal for hard links that should have the same content."""
        with suppress(OSError):
            found = os.lstat(self._root / entry.path)
            return found.st_dev, found.st_ino, entry.sha256, entry.mtime_ns
        return entry.path

    def restore(self, damage: Damage) -> None:
        """Restores a folder or a link, which the receipt holds in full."""
        entry = damage.entry
        if entry.kind == "folder":
            with self._folder(entry.path):
                return
        with self._place_of(entry) as place, temporary_in(self._state) as link:
            link.symlink_to(str(entry.link_target))
            self._put(link, damage, *place)

    def rewrite(self, names: Sequence[Damage], fetcher: PieceFetcher) -> Sequence[int]:
        """Repairs the one file whose hard links are `names`. Returns the pieces that it wrote."""
        with self._place_of(names[0].entry) as (folder, name), ExitStack() as stack:
            descriptor = _open_to_patch(folder, name, names, stack)
            if descriptor is not None:
                self._patch(descriptor, names[0], fetcher)
                return names[0].pieces
        with temporary_in(self._state) as file:
            self._rebuild(file, names[0], fetcher)
            for damage in names[1:]:
                with temporary_in(self._state) as link, self._place_of(damage.entry) as place:
                    link.hardlink_to(file)
                    self._put(link, damage, *place)
            with self._place_of(names[0].entry) as place:
                self._put(file, names[0], *place)
        return range(piece_count(names[0].entry.size))

    def _put(self, file: Path, damage: Damage, folder: int, name: str) -> None:
        """Renames the mended file into its place, once an edit that is there has been saved."""
        if damage.is_edit:
            displace_copy(self._root, damage.entry.path)
            self.displaced.append(damage.entry.path)
        os.rename(file, name, dst_dir_fd=folder)
        os.fsync(folder)

    def _patch(self, descriptor: int, damage: Damage, fetcher: PieceFetcher) -> None:
        """Writes the bad pieces of a file that has rotted, and leaves its mtime as it was."""
        with closing(fetcher.pieces(damage.pieces)) as pieces:
            for number, data in zip(damage.pieces, pieces, strict=True):
                self._checkpoint()
                write_all(descriptor, number * PIECE_BYTES, data)
        os.fsync(descriptor)  # the bytes are safe before the mtime says that they are right
        mtime_ns = damage.entry.mtime_ns
        os.utime(descriptor, ns=(mtime_ns, mtime_ns))
        os.fsync(descriptor)

    def _rebuild(self, file: Path, damage: Damage, fetcher: PieceFetcher) -> None:
        entry, bad = damage.entry, set(damage.pieces)
        present = self._root / entry.path
        is_gone = damage.kind in ("missing", "replaced")
        mode = fetcher.mode() if is_gone else present.lstat().st_mode & 0o777
        if mode is None:
            raise NeedsRestage
        os.close(os.open(file, os.O_CREAT | os.O_EXCL, mode | stat.S_IRUSR | stat.S_IWUSR))
        with (
            FileWriter(file, self._space, entry.size) as writer,
            closing(fetcher.pieces(damage.pieces)) as fetched,
        ):
            for number in range(piece_count(entry.size)):
                data = next(fetched) if number in bad else _good_piece(present, number, fetcher)
                self._checkpoint()
                writer.write(number * PIECE_BYTES, data)
            if not mode & stat.S_IWUSR:
                os.fchmod(writer.descriptor, file.stat().st_mode & ~stat.S_IWUSR)
            os.fsync(writer.descriptor)  # it keeps its new mtime, or a purge by age would take it

    @contextmanager
    def _place_of(self, entry: FileEntry) -> Iterator[tuple[int, str]]:
        parent, _, name = entry.path.rpartition("/")
        with self._folder(parent) as folder:
            with suppress(FileNotFoundError):
                if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                    raise NeedsRestage
            yield folder, name

    @contextmanager
    def _folder(self, path: str) -> Iterator[int]:
        """Opens a folder part by part, so that no link is followed, and makes what is missing."""
        with ExitStack() as stack:
            folder = stack.enter_context(opened(self._root, _FOLDER))
            for name in filter(None, path.split("/")):
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                    os.fsync(folder)
                if not stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                    raise NeedsRestage
                folder = stack.enter_context(_opened_in(folder, name, _FOLDER))
            yield folder


def _opened_in(folder: int, name: str, flags: int) -> AbstractContextManager[int]:
    return opened(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, folder)


def _open_to_patch(folder: int, name: str, names: Sequence[Damage], stack: ExitStack) -> int | None:
    """Opens the file to write. None if a new one must take its place: it is gone, in use or
    edited, is another user's, or has a hard link elsewhere, which may be someone's own file."""
    if names[0].kind != "changed" or names[0].is_edit:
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


def _good_piece(present: Path, number: int, fetcher: PieceFetcher) -> memoryview:
    with suppress(OSError), closing(DiskFile(str(present), fetcher.entry.size)) as file:
        data = file.read_piece(number, piece_buffer())
        if is_piece_of(fetcher.entry, number, data):
            return data
    return fetcher.piece(number)
