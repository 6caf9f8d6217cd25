"""The sink that unpacks a tarball or a zip as it arrives."""

import errno
import logging
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

from stagein.archive.codecs import StreamCutShort, decompress, is_zip, peek, sniff
from stagein.archive.cursor import Cursor
from stagein.archive.sparse import Read
from stagein.archive.tar import Member, TarStream
from stagein.destination.disk_space import DiskSpace
from stagein.destination.records import EntryList
from stagein.errors import DataError, SourceChanged
from stagein.hashing import Checksums
from stagein.model import PIECE_BYTES, Chunks, Extract, FileEntry, Untar
from stagein.paths import clean_path, printable
from stagein.runtime.processes import Processes
from stagein.runtime.retry import retry
from stagein.spool import sorted_spool
from stagein.transfer.untar_batches import DISK_BLOCK, whole_blocks
from stagein.transfer.untar_index import open_index
from stagein.transfer.untar_log import Checkpoint, UnpackLog
from stagein.transfer.untar_reuse import Earlier
from stagein.transfer.untar_rules import check_link, check_outside_top, place
from stagein.transfer.untar_tree import RefusedLater, TreeWriter
from stagein.transfer.writer import FileWriter, write_file
from stagein.units import format_size

if TYPE_CHECKING:
    from stagein.archive.zip import Directory, ZipStream

MAX_HOLE_BYTES = 256 << 30  # in one tarball: holes take no disk, but they are hashed
SMALL_FILE_BYTES = 1 << 20
_MAX_TIME_NS = 2**63 - 1
_log = logging.getLogger(__name__)
_REFUSED = {"device": "a device", "fifo": "a named pipe", "other": "of an unknown type"}


class _DirectoryDiffers(DataError, SourceChanged):
    """Either read of a zip's directory may be the wrong one, so it is worth another pass."""


def extract(
    chunks: Chunks,
    name: str,
    sink: Untar,
    root: Path,
    space: DiskSpace,
    entries: EntryList,
    checkpoint: Callable[[], None] = lambda: None,
    processes: Processes | None = None,
    keep_mtimes: bool = False,
    ranges: tuple[Read, int] | None = None,
    log: UnpackLog | None = None,
    earlier: Earlier | None = None,
) -> None:
    """Unpacks under `root`, which stands for the destination, into an empty `entries`.

    The result is GNU tar's, less owners and special mode bits; the owner can always read it.
    Without `keep_mtimes` it is that of `tar -m`, since many sites purge old files from scratch.
    `root` is this tarball's alone, and the caller's to remove after a failure. `checkpoint` is
    called during long work that pulls no chunk, and may raise to stop it. A zip needs `ranges`:
    a way to read any part of the stream, and its size. With a `log`, `chunks` are the pieces from
    its `first_piece` on, and `root` has the members before its `start`.
    """
    start, codec = log.start if log else Checkpoint(), None
    chunks = log.tee(chunks) if log else chunks
    opened: AbstractContextManager[TarStream | ZipStream]
    if log and start.offset:
        first = log.first_piece * PIECE_BYTES
        opened = nullcontext(TarStream.resumed(chunks, name, first, start.offset, start.members))
    else:
        head, chunks = peek(chunks)
        codec, chunks = sniff(chunks)
        if ranges and is_zip(head):
            opened = _zip_stream(chunks, name, *ranges)
        else:
            tar = decompress(chunks, codec, name) if codec else chunks
            opened = nullcontext(TarStream(tar, name))
        if log and (codec or is_zip(head)):
            log.stop()
            log = None
    root = root.absolute()
    root.mkdir(parents=True, exist_ok=True)
    with (
        opened as stream,
        open_index(root, entries, log) as index,
        closing(TreeWriter(root, space, index, processes, earlier)) as tree,
    ):
        now_ns = None if keep_mtimes else time.time_ns()
        try:
            _Extraction(stream, not codec, tree, checkpoint, now_ns, log).run(sink, entries, start)
        except StreamCutShort:
            if codec and isinstance(sink, Extract):
                raise _incomplete(name, f"its {codec} stream ends early") from None
            raise
        if isinstance(sink, Extract) and not stream.saw_end:
            raise _incomplete(name, "the tarball has no end marker")
    if log:
        log.finish_flushing()


def _incomplete(name: str, sign: str) -> DataError:
    return DataError(
        f"{name}: {sign}, so it is cut short, or its last piece is missing. Nothing of it was "
        "kept. Upload the rest to the source."
    )


@contextmanager
def _zip_stream(chunks: Chunks, name: str, read: Read, size: int) -> Iterator["ZipStream"]:
    """No hash covers a directory that is read by ranges, so the stream must end in the same."""
    from stagein.archive.zip import ZipStream, read_directory  # zipfile is slow to import

    def directory() -> "Directory":
        return retry(lambda: read_directory(read, size, name), [0], _is_data_error)

    differs = _DirectoryDiffers(
        f"{name}: the zip's central directory differed between two reads. It is being replaced, "
        "or is damaged on its way. Run the same command again."
    )
    stream = ZipStream(chunks, name, first := directory())
    try:
        yield stream
    except DataError:
        if directory().sha256 != first.sha256:
            raise differs from None
        raise
    if not stream.ends_in_its_directory():
        raise differs


def _is_data_error(error: Exception) -> bool:
    return isinstance(error, DataError)


@dataclass
class _Extraction:
    _stream: "TarStream | ZipStream"
    _is_plain: bool
    _tree: TreeWriter
    _checkpoint: Callable[[], None]
    _mtime_ns: int | None  # for every member, in place of its own
    _log: UnpackLog | None
    _holes: int = 0
    _has_sparse_files: bool = False
    _links_rely_on_folders: bool = False

    def run(self, sink: Untar, entries: EntryList, start: Checkpoint) -> None:
        subject, stream, log = sink.extract_to, self._stream, self._log
        self._links_rely_on_folders = start.links_rely_on_folders
        try:
            folder = place("", sink.extract_to)
            top = place(folder, sink.top or "")
            under_top = f"{top}/" if top != folder else ""
            self._tree.folder(folder)
            for count, member in enumerate(stream, start.members + 1):
                subject = member.name
                path = place(folder, subject) if folder else clean_path(subject)
                if not path.startswith(under_top):
                    check_outside_top(path, member.kind == "folder", top)
                self._write(member, path, folder)
                if log and member.end_offset >= log.due:
                    self._save(log, member.end_offset, count)
            self._tree.drain()
            self._tree.index.settle()
            if self._links_rely_on_folders:
                for entry in entries.entries():
                    if entry.link_target:
                        subject = entry.path
                        check_link(entry.path, entry.link_target, self._tree.index.has_folder)
        except (ValueError, RefusedLater) as reason:
            subject = reason.path if isinstance(reason, RefusedLater) else subject
            raise DataError(
                f"{self._stream.name}: its member {printable(subject[:300])!r} {reason}. "
                "Nothing of it was kept. Correct the archive or the manifest at the source."
            ) from None
        if self._has_sparse_files:
            self._hash_sparse_files(entries)
        self._tree.finish()

    def _save(self, log: UnpackLog, offset: int, members: int) -> None:
        if not isinstance(self._stream, TarStream) or self._stream.has_shared_records:
            log.stop()
        elif log.can_save(offset):
            self._tree.drain()
            self._tree.index.flush()
            log.save(offset, members, self._links_rely_on_folders)

    def _write(self, member: Member, path: str, folder: str) -> None:
        _, kind, size, mode, mtime_ns, _, _, data_offset, _, sparse = member
        if self._mtime_ns:
            mtime_ns = self._mtime_ns
        elif abs(mtime_ns) > _MAX_TIME_NS:
            mtime_ns = _MAX_TIME_NS if mtime_ns > 0 else 0
        if path == folder and kind != "folder":
            raise ValueError("has the name of a folder")
        if kind == "file":
            mode = mode & 0o777 | stat.S_IRUSR
            offset = data_offset if self._is_plain and data_offset else None
            if self._log and sparse is None:
                self._log.spans.append((path, data_offset, data_offset + size))
            elif self._log:
                self._log.stop()  # a sparse file is hashed only at the end
            if size <= SMALL_FILE_BYTES and sparse is None:
                self._tree.small_file((path, self._stream.content(), mode, mtime_ns, offset))
            else:
                fill = partial(self._fill, path=path, member=member, offset=offset)
                self._tree.large_file(path, fill, mode, mtime_ns)
        elif kind == "folder":
            self._tree.folder(path, mtime_ns, is_member=True)
            self._tree.index.describe_folder(path, mode & 0o777, mtime_ns)
        elif kind == "link":
            self._link(path, member.link_target or "", mtime_ns)
        elif kind == "hardlink":
            self._hard_link(path, folder, member.link_target or "")
        else:
            raise ValueError(f"is {_REFUSED[kind]}")

    def _fill(self, file: str, path: str, member: Member, offset: int | None) -> FileEntry:
        data = self._stream.data()
        if member.sparse is None:
            self._tree.space.take(whole_blocks(member.size) - member.size)
            return write_file(file, path, data, self._tree.space, member.size)._replace(
                offset=offset
            )
        self._holes += member.size - member.stored_size
        if self._holes > MAX_HOLE_BYTES:
            raise ValueError(f"takes its holes over the limit of {MAX_HOLE_BYTES >> 30} GiB")
        self._write_extents(file, member, Cursor(data))
        self._has_sparse_files = True
        return FileEntry(path, "file", member.size)

    def _write_extents(self, file: str, member: Member, stored: Cursor) -> None:
        taken = 0
        with FileWriter(file, self._tree.space, None) as writer:
            os.ftruncate(writer.descriptor, member.size)
            for offset, size in member.sparse or ():
                self._tree.space.take(whole_blocks(offset % DISK_BLOCK + size) - size)
                shift = offset - taken
                for chunk in stored.span(taken, size):
                    writer.write(shift + taken, chunk)
                    taken += len(chunk)

    def _hash_sparse_files(self, entries: EntryList) -> None:
        """Hashes them last, so that too many holes are refused before minutes of hashing."""
        if self._holes >> 30:
            _log.info("%s: hashing %s of holes.", self._stream.name, format_size(self._holes))
        unhashed = (e for e in entries.entries() if e.kind == "file" and not e.sha256)
        by_inode = sorted_spool((os.stat(self._tree.location(e.path)).st_ino, e) for e in unhashed)
        for _, names in groupby(by_inode, itemgetter(0)):  # hard links are hashed once
            checksums = None
            for _, entry in names:
                checksums = checksums or self._checksums_of(entry)
                self._tree.index.forget(entry.path)
                self._tree.index.add(checksums.entry(entry.path, entry.mtime_ns))

    def _checksums_of(self, entry: FileEntry) -> Checksums:
        checksums = Checksums()
        for chunk in _read_sparse(Path(self._tree.location(entry.path)), entry.size):
            self._checkpoint()
            checksums.update(chunk)
        return checksums

    def _link(self, path: str, target: str, mtime_ns: int) -> None:
        check_link(path, target, self._assume_folder)
        self._tree.link(path, target, mtime_ns)

    def _assume_folder(self, _path: str) -> bool:
        """Says yes: the folder may come later, so such links are checked again at the end."""
        self._links_rely_on_folders = True
        return True

    def _hard_link(self, path: str, folder: str, target: str) -> None:
        link = f"is a hard link to {printable(target[:300])}"
        try:
            original_path = place(folder, target)
        except ValueError as reason:
            raise ValueError(f"{link}, which {reason}") from None
        self._tree.drain()
        original = self._tree.index.find(original_path)
        if original is None or original.kind == "folder":
            raise ValueError(f"{link}, which is no earlier file of this archive")
        if original.link_target:  # the same target means another place from here
            self._link(path, original.link_target, original.mtime_ns)
        else:
            self._tree.hard_link(path, original)


def _read_sparse(file: Path, size: int) -> Chunks:
    """A file's content. Its holes are not read, which would fill the page cache with zeros."""
    zeros, position = memoryview(bytes(SMALL_FILE_BYTES)), 0
    with file.open("rb", buffering=0) as reader:
        while position < size:
            try:
                data = reader.seek(position, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                data = size
            chunk = zeros[: data - position] if data > position else reader.read(len(zeros))
            position += len(chunk)
            yield chunk
