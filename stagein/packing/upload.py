"""Hashes bundles, writes the objects that OUT lacks, and logs each as it is finished."""

from collections.abc import Container, Iterator, Mapping, MutableMapping
from dataclasses import dataclass

from stagein.archive.cursor import Cursor
from stagein.hashing import Checksums
from stagein.model import PIECE_BYTES, Chunks
from stagein.packing import tree
from stagein.packing.bundle import Bundle, BundleHashes
from stagein.packing.lease import PackLease
from stagein.packing.log import LogEntry, PackLog
from stagein.packing.store import Store
from stagein.progress import Progress
from stagein.runtime.cancellation import raise_if_cancelled


def recall_hashes(bundle: Bundle, log: PackLog) -> None:
    """Gives a bundle the hashes that it had in an earlier run, if it has not changed since."""
    entries = [log.objects.get(name, LogEntry(name)) for name in bundle.objects]
    last, made_from = entries[-1], bundle.made_from
    is_complete = last.digest and (last.pieces or bundle.size <= PIECE_BYTES)
    if is_complete and all(entry.made_from == made_from for entry in entries):
        parts = [entry.sha256 for entry in entries]
        bundle.hashes = BundleHashes(parts, last.sha256_so_far, int(last.digest, 16), last.pieces)


def log_entries(bundle: Bundle, tags: Mapping[str, str]) -> Iterator[LogEntry]:
    assert bundle.hashes is not None
    parts, whole, digest, pieces = bundle.hashes
    for index, (name, stored, sha256) in enumerate(
        zip(bundle.objects, bundle.names, parts, strict=True)
    ):
        entry = _entry(bundle, name, stored, tags[stored], sha256)
        if index == len(parts) - 1:
            entry = entry._replace(sha256_so_far=whole, digest=f"{digest:x}", pieces=pieces)
        yield entry


@dataclass
class Uploader:
    store: Store
    lease: PackLease
    log: PackLog
    progress: Progress
    tags: MutableMapping[str, str]  # of OUT's objects; it adds those that it writes

    def upload(self, bundle: Bundle) -> None:
        stored = dict(zip(bundle.objects, bundle.names, strict=True))
        if bundle.hashes:
            self._write_parts(bundle, stored, set(bundle.missing))
        else:
            bundle.read(
                self.progress,
                lambda name, chunks: self._write(stored[name], bundle.objects[name], chunks),
                lambda name, sha256: self._log(bundle, name, stored[name], sha256),
            )
        self.log.add([[*log_entries(bundle, self.tags)][-1]])

    def _write_parts(self, bundle: Bundle, stored: dict[str, str], missing: Container[str]) -> None:
        """Reads only the missing parts again. Each must have the hash that it had."""
        assert bundle.hashes is not None
        tarball, start = Cursor(bundle.chunks(lambda entry: None)), 0

        def part(size: int, sha256: str) -> Chunks:
            file, checksums = bundle.file, Checksums(["sha256"])
            chunks = (
                tree.read(bundle.root, file, start, size) if file else tarball.span(start, size)
            )
            for chunk in checksums.tee(chunks):
                raise_if_cancelled()
                yield chunk
                self.progress.advance(len(chunk), bar)
            if checksums.digests()["sha256"] != sha256:
                # Rot changes no stamp, so the next run must not believe the log.
                logged = filter(None, map(self.log.objects.get, bundle.objects))
                self.log.add(entry._replace(digest="") for entry in logged)
                raise tree.changed(bundle.root, bundle.origin)

        total = sum(size for name, size in bundle.objects.items() if stored[name] in missing)
        with bundle.bar(self.progress, total) as bar:
            for (name, size), sha256 in zip(
                bundle.objects.items(), bundle.hashes.parts, strict=True
            ):
                if stored[name] in missing:
                    self._write(stored[name], size, part(size, sha256))
                self._log(bundle, name, stored[name], sha256)
                start += size

    def _write(self, name: str, size: int, chunks: Chunks) -> None:
        def while_leased() -> Chunks:
            for chunk in chunks:
                self.lease.confirm()
                yield chunk
            self.lease.confirm()  # before the object appears

        raise_if_cancelled()
        self.lease.confirm()
        self.tags[name] = self.store.write(name, size, while_leased(), name not in self.tags)

    def _log(self, bundle: Bundle, name: str, stored: str, sha256: str) -> None:
        self.log.add([_entry(bundle, name, stored, self.tags[stored], sha256)])


def _entry(bundle: Bundle, name: str, stored: str, tag: str, sha256: str) -> LogEntry:
    return LogEntry(name, bundle.made_from, tag, sha256, "", "" if stored == name else stored)
