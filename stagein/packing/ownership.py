"""Which objects in OUT are still the ones that `pack` wrote, and so may be replaced or removed.

A name proves nothing, since anyone may have written there since. The proof is the object's tag,
which is recorded in OUT, or failing that its sha256.
"""

import json
from collections.abc import Iterable, Iterator, Mapping

from stagein.disk_dict import DiskDict
from stagein.errors import DestinationError, SourceError
from stagein.hashing import Checksums
from stagein.packing.manifest import Part
from stagein.packing.spooled_bytes import SpooledBytes
from stagein.packing.state_file import FORMAT, StateFile
from stagein.packing.store import Store, is_telling, size_in
from stagein.progress import Progress
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.threads import parallel_map
from stagein.spool import Spool, batched

BORROWED = "borrowed"  # in place of a tag: a pack's manifest names it, but someone else wrote it
_TAGS_IN_A_LINE = 1000


class Ownership:
    """`tags` are those of all that OUT holds, and `recorded` those that its own objects had."""

    def __init__(self, store: Store, progress: Progress) -> None:
        self._store, self._progress = store, progress
        self._file = file = StateFile(store, "tags")
        self.tags, self.recorded = store.tags(), DiskDict[str]()
        self._is_changed = False
        if file.content:
            with file.parsing("Old objects are then read back before they are removed."):
                lines = map(json.loads, file.content.rewound())
                file.require_known(next(lines)["format"])
                for line in lines:
                    self.recorded.update(line)

    def owns(self, name: str) -> bool:
        return name in self.tags and self.recorded.get(name) == self.tags[name]

    def record(self, name: str, tag: str) -> None:
        self.recorded[name], self._is_changed = tag, True

    def prove(self, claims: Iterable[tuple[str, Part]]) -> Mapping[str, str]:
        """Reads back those that have the claimed size, and records each with the claimed sha256.

        Returns the sha256 of those whose claim has none.
        """
        due = Spool(
            (name, size, sha256)
            for name, (size, sha256) in claims
            if not self.owns(name) and size_in(self.tags[name]) == size
        )
        unclaimed = DiskDict[str]()
        if due:
            self._progress.start("read back", sum(size for _, size, _ in due))
            hashes = parallel_map(self._sha256, (n for n, _, _ in due), self._store.writers, 100)
            for found, (name, _, claimed) in zip(hashes, due, strict=True):
                if found and found == claimed:
                    self.record(name, self.tags[name])
                elif found and not claimed:
                    unclaimed[name] = found
        return unclaimed

    def save(self, names: Iterable[str]) -> None:
        """If it has learnt anything, replaces the record in OUT by what it knows of these."""

        def lines() -> Iterator[object]:
            yield {"format": FORMAT}
            known = ((n, tag) for n in names if is_telling(tag := self.recorded.get(n, "")))
            yield from map(dict, batched(known, _TAGS_IN_A_LINE))

        if self._is_changed:
            self._file.save(SpooledBytes(f"{json.dumps(line)}\n".encode() for line in lines()))

    def _sha256(self, name: str) -> str:
        """Empty if it cannot be read, as when it is private to someone else or archived."""
        checksums = Checksums(["sha256"])
        chunks = self._store.chunks(name) if size_in(self.tags[name]) else iter(())
        try:
            for chunk in checksums.tee(chunks):
                raise_if_cancelled()
                self._progress.advance(len(chunk))
        except (SourceError, DestinationError) as error:
            if error.is_transient:
                raise
            return ""
        return checksums.digest("sha256")
