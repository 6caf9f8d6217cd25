"""Indexing the shards that a folder already holds."""

from collections.abc import Collection, Mapping
from pathlib import Path

from stagein.errors import DataError, bullets
from stagein.formats.registry import FORMATS, by_format
from stagein.formats.shard import Scanned, Shard
from stagein.hashing import sha256_of
from stagein.model import ShardSpec
from stagein.progress import Progress
from stagein.runtime.processes import Processes
from stagein.shards.catalog import write_catalog
from stagein.shards.discovery import find_shards
from stagein.shards.files import Indexed, StagedFiles
from stagein.shards.indexes import found_indexes, scan_found
from stagein.units import counted


class FolderIndexer:
    """Indexes the files that could hold samples, and hashes the shards that lack a sha256.

    The indexes that are to be `rebuilt` give an order, but no shard is damaged by their word.
    """

    def __init__(
        self,
        files: StagedFiles,
        processes: Processes,
        progress: Progress,
        rebuilt: Collection[str] = (),
    ) -> None:
        self.files, self._rebuilt = files, rebuilt
        self.damage: list[str] = []
        self._processes, self._on_bytes = processes, progress.advance
        self._scanned: Scanned = []
        self._warnings: list[str] = []

    def catalog(self, out: Path, first: Mapping[str, ShardSpec | None], shards_only: bool) -> None:
        """Checks every shard, and raises DataError with all that is damaged.

        `first` gives the order of some shards, and what a manifest says of them. Unless the folder
        holds `shards_only`, a file with a shard's name may be something else.
        """
        found = find_shards(self.files, shards_only, self._rebuilt)
        shards = {shard.data.path: shard for shard in found.shards}
        for path, spec in first.items():
            if spec and (file := self.files.get(path)):
                shards[path] = Shard(file, file, spec)
        ordered = [shards[path] for path in dict.fromkeys([*first, *shards]) if path in shards]
        self._warnings += found.warnings
        self.damage += found.missing
        sound = scan_found(
            ordered, self.files, self._processes, self.damage.append, self._hash_shard
        )
        self._scanned = write_catalog(sound, out, self._warnings)
        if self.damage:
            heading = f"Nothing was indexed, because of {counted(len(self.damage), 'fault')}:"
            raise DataError(heading + bullets(self.damage, len(self.damage)))
        stated = [(shard, scan) for shard, scan in self._scanned if first.get(shard.data.path)]
        for kind, own in by_format(stated):
            kind.first_indexes(own, self._warnings)  # it checks the manifest's totals

    def index_files(self, as_staged: bool) -> dict[str, bytes]:
        """What each loader's index should hold. `as_staged` gives a manifest's as `sync` does."""
        contents = found_indexes(self._scanned, self.files, self._warnings, self._rebuilt)
        for kind, own in by_format(self._scanned if as_staged else []):
            contents |= kind.stated_indexes(own, self.files)
        return contents

    @property
    def indexed(self) -> Indexed:
        return Indexed.of(self._scanned, self._warnings)

    def _hash(self, path: str) -> None:
        if (file := self.files.get(path)) and not file.sha256:
            self.files[path] = file._replace(sha256=sha256_of(file.location, self._on_bytes))

    def _hash_shard(self, shard: Shard) -> None:
        """Hashes a shard's files just before its scan, so that the disk is read once."""
        for path in (*FORMATS[shard.format].companions(shard), shard.data.path, shard.table.path):
            self._hash(path)
