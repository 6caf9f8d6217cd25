"""Writes the objects of bundles in one pass, hashing each part and the whole on the way."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from stagein.archive.cursor import Cursor
from stagein.hashing import Hasher
from stagein.model import Chunks
from stagein.pack.layout import Bundle
from stagein.pack.log import LogEntry, PackLog
from stagein.pack.store import Store
from stagein.pack.tree import changed
from stagein.progress import Bar, Progress
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.threads import parallel_map


class Uploader:
    def __init__(
        self,
        root: Path,
        store: Store,
        log: PackLog,
        part_bytes: int,
        progress: Progress,
    ) -> None:
        self._root, self._store, self._log, self._part_bytes = root, store, log, part_bytes
        self._progress = progress

    def sizes(self, bundle: Bundle) -> dict[str, int]:
        """Of each of its objects."""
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
        """The first failure stops them all."""
        self._progress.start("pack", sum(bundle.size for bundle in bundles))

        def upload_one(bundle: Bundle) -> None:
            with self._progress.bar(bundle.path, bundle.size) as bar:
                self._upload(bundle, missing, bar)

        largest_first = sorted(bundles, key=lambda bundle: -bundle.size)
        list(parallel_map(upload_one, largest_first, self._store.writers))

    def _upload(self, bundle: Bundle, missing: set[str], bar: Bar) -> None:
        cursor, whole, offset = Cursor(bundle.chunks()), hashlib.sha256(), 0
        for name, size in self.sizes(bundle).items():
            raise_if_cancelled()
            # The first part is a prefix of the whole, so it needs no hash of its own.
            own = hashlib.sha256() if offset and name in missing else None
            hashers = [whole, own] if own else [whole]
            chunks = self._part(bundle, cursor, offset, size, hashers, bar)
            if name in missing:
                tag = self._store.write(name, size, chunks)
                digests = (own or whole).hexdigest(), whole.hexdigest()
                self._log.add([LogEntry(name, self._made_from(bundle), tag, *digests)])
            else:
                for _ in chunks:  # read again for the hash of the whole
                    pass
            offset += size

    def _part(
        self,
        bundle: Bundle,
        cursor: Cursor,
        offset: int,
        size: int,
        hashers: Sequence[Hasher],
        bar: Bar,
    ) -> Chunks:
        for chunk in cursor.span(offset, size):
            raise_if_cancelled()
            for hasher in hashers:
                hasher.update(chunk)
            yield chunk
            self._progress.advance(len(chunk), bar)
        end = offset + size
        if not cursor.reaches(end) or (end == bundle.size and cursor.reaches(end + 1)):
            raise changed(self._root, bundle.origin)

    def _made_from(self, bundle: Bundle) -> str:
        return f"{bundle.stamp}:{min(bundle.size, self._part_bytes)}"
