"""Writes the objects of bundles in one pass, hashing each part and the whole on the way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from stagein.archive.cursor import Cursor
from stagein.hashing import Checksums
from stagein.model import Chunks
from stagein.pack.layout import Bundle
from stagein.pack.log import LogEntry, PackLog
from stagein.pack.store import Store
from stagein.pack.tree import changed
from stagein.progress import Bar, Progress
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.threads import parallel_map


@dataclass
class Uploader:
    _root: Path
    _store: Store
    _log: PackLog
    _part_bytes: int
    _progress: Progress

    def sizes(self, bundle: Bundle) -> dict[str, int]:
        """The size of each of its objects."""
        return {
            name: min(self._part_bytes, bundle.size - index * self._part_bytes)
            for index, name in enumerate(bundle.objects)
        }

    def missing(self, bundle: Bundle, tags: dict[str, str]) -> Iterator[str]:
        """Its objects that no earlier run has left as they should be."""
        for name in bundle.objects:
            known = self._log.objects.get(name, LogEntry(name))
            if (known.made_from, known.tag) != (self._made_from(bundle), tags.get(name)):
                yield name

    def upload(self, bundles: Sequence[Bundle], missing: set[str]) -> None:
        """Writes the `missing` objects. The first failure stops them all."""
        self._progress.start("pack", sum(bundle.size for bundle in bundles))

        def upload_one(bundle: Bundle) -> None:
            with self._progress.bar(bundle.path, bundle.size) as bar:
                self._upload(bundle, missing, bar)

        largest_first = sorted(bundles, key=lambda bundle: -bundle.size)
        list(parallel_map(upload_one, largest_first, self._store.writers))

    def _upload(self, bundle: Bundle, missing: set[str], bar: Bar) -> None:
        cursor, whole = Cursor(bundle.chunks()), Checksums(["sha256"])

        def part(size: int) -> Chunks:
            end = whole.size + size
            for chunk in whole.tee(cursor.span(whole.size, size)):
                raise_if_cancelled()
                yield chunk
                self._progress.advance(len(chunk), bar)
            if not cursor.reaches(end) or (end == bundle.size and cursor.reaches(end + 1)):
                raise changed(self._root, bundle.origin)

        for name, size in self.sizes(bundle).items():
            raise_if_cancelled()
            if name in missing:
                # The first part is a prefix of the whole, so it needs no hash of its own.
                own = Checksums(["sha256"] if whole.size else [])
                tag = self._store.write(name, size, own.tee(part(size)))
                so_far = whole.digests()["sha256"]
                sha256 = own.digests().get("sha256", so_far)
                self._log.add([LogEntry(name, self._made_from(bundle), tag, sha256, so_far)])
            else:
                for _ in part(size):  # read again for the hash of the whole
                    pass

    def _made_from(self, bundle: Bundle) -> str:
        return f"{bundle.stamp}:{min(bundle.size, self._part_bytes)}"
