"""Writes the objects of bundles in one pass, hashing each part and the whole on the way."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stagein.archive.cursor import Cursor
from stagein.errors import Cancelled
from stagein.hashing import Hasher
from stagein.model import Chunks
from stagein.pack.layout import Bundle
from stagein.pack.log import PackLog, Written
from stagein.pack.store import Store
from stagein.pack.tree import changed
from stagein.progress import Bar, Progress


class Uploader:
    def __init__(
        self,
        root: Path,
        store: Store,
        log: PackLog,
        part_bytes: int,
        progress: Progress,
        stop: threading.Event,
    ) -> None:
        self._root, self._store, self._log, self._part_bytes = root, store, log, part_bytes
        self._progress, self._stop = progress, stop
        self._errors: list[BaseException] = []

    def sizes(self, bundle: Bundle) -> dict[str, int]:
        """Of each of its objects."""
        return {
            name: min(self._part_bytes, bundle.size - index * self._part_bytes)
            for index, name in enumerate(bundle.objects)
        }

    def missing(self, bundle: Bundle, tags: dict[str, str]) -> Iterator[str]:
        """Its objects that no earlier run has left as they should be."""
        for name in bundle.objects:
            known = self._log.objects.get(name, Written(name))
            if (known.made_from, known.tag) != (self._made_from(bundle), tags.get(name)):
                yield name

    def upload(self, bundles: Sequence[Bundle], missing: set[str]) -> None:
        """The first failure stops them all."""
        self._progress.start("pack", sum(bundle.size for bundle in bundles))
        queue = iter(sorted(bundles, key=lambda bundle: -bundle.size))

        def work() -> None:
            try:
                for bundle in queue:
                    with self._progress.bar(bundle.path, bundle.size) as bar:
                        self._upload(bundle, missing, bar)
            except BaseException as error:
                self._errors.append(error)

        with ThreadPoolExecutor(self._store.writers) as pool:
            for _ in range(self._store.writers):
                pool.submit(work)
        if self._errors:
            raise self._errors[0]

    def _upload(self, bundle: Bundle, missing: set[str], bar: Bar) -> None:
        cursor, whole, offset = Cursor(bundle.chunks()), hashlib.sha256(), 0
        for name, size in self.sizes(bundle).items():
            self._check_stop()
            # The first part is a prefix of the whole, so it needs no hash of its own.
            own = hashlib.sha256() if offset and name in missing else None
            hashers = [whole, own] if own else [whole]
            chunks = self._part(bundle, cursor, offset, size, hashers, bar)
            if name in missing:
                tag = self._store.write(name, size, chunks)
                digests = (own or whole).hexdigest(), whole.hexdigest()
                self._log.add([Written(name, self._made_from(bundle), tag, *digests)])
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
            self._check_stop()
            for hasher in hashers:
                hasher.update(chunk)
            yield chunk
            self._progress.advance(len(chunk), bar)
        end = offset + size
        if not cursor.reaches(end) or (end == bundle.size and cursor.reaches(end + 1)):
            raise changed(self._root, bundle.origin)

    def _made_from(self, bundle: Bundle) -> str:
        return f"{bundle.stamp}:{min(bundle.size, self._part_bytes)}"

    def _check_stop(self) -> None:
        if self._stop.is_set() or self._errors:
            raise Cancelled
