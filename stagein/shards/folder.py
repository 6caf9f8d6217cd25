"""Indexing the shards that a folder already holds."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from stagein.errors import DataError, bullets
from stagein.hashing import sha256_of
from stagein.model import ShardSpec
from stagein.progress import Progress
from stagein.runtime.processes import Processes
from stagein.runtime.threads import cpu_map
from stagein.shards import datacomp, mds_entries, webdataset
from stagein.shards.catalog import write_catalog
from stagein.shards.discovery import find_shards
from stagein.shards.files import MDS_INDEX, Indexed, Scanned, Shard, StagedFile, folder_of
from stagein.shards.indexes import scan_found
from stagein.units import counted


class FolderIndexer:
    """Indexes the files that could hold samples, and hashes those whose sha256 is empty."""

    def __init__(
        self, files: dict[str, StagedFile], processes: Processes, progress: Progress
    ) -> None:
        self.files = files
        self.damage: list[str] = []
        self._processes, self._on_bytes = processes, progress.advance
        self._scanned: Scanned = []
        self._warnings: list[str] = []

    def catalog(self, out: Path, first: Mapping[str, ShardSpec | None], shards_only: bool) -> None:
        """Checks every shard, and raises DataError with all that is damaged.

        `first` gives the order of some shards, and what a manifest says of them. Unless the folder
        holds `shards_only`, a tar may be something else.
        """
        found = find_shards(self.files, every_tar=shards_only)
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
        stated = [(s, scan) for s, scan in self._of("datacomp") if first.get(s.data.path)]
        datacomp.first_indexes(stated, self._warnings)
        list(cpu_map(self._hash, list(self.files)))

    def index_files(self, as_staged: bool) -> dict[str, bytes]:
        """What each loader's index should hold. `as_staged` gives an MDS index as `sync` does."""
        contents = webdataset.index_files(self._of("webdataset"), self._warnings)
        if as_staged and (mds := self._of("mds")):
            return contents | {MDS_INDEX: mds_entries.staged_index(mds, self.files)}
        return contents | self._mds_indexes()

    @property
    def indexed(self) -> Indexed:
        return Indexed.of(self._scanned, self._warnings)

    def _of(self, kind: str) -> Scanned:
        return [(shard, scan) for shard, scan in self._scanned if shard.format == kind]

    def _hash(self, path: str) -> None:
        if (file := self.files.get(path)) and not file.sha256:
            self.files[path] = file._replace(sha256=sha256_of(file.location, self._on_bytes))

    def _hash_shard(self, shard: Shard) -> None:
        """Hashes a shard's files just before its scan, so that the disk is read once."""
        entry = mds_entries.unpack(shard.spec)[0] if shard.format == "mds" else None
        for path in (*mds_entries.paths_of(entry or {}), shard.data.path, shard.table.path):
            self._hash(path)

    def _mds_indexes(self) -> dict[str, bytes]:
        """One at the top for all shards, and one for each folder with a shard that none names."""
        mds, indexes = self._of("mds"), defaultdict(list)
        lost = {folder_of(s.data.path) for s, _ in mds if not mds_entries.unpack(s.spec)[0]}
        for shard, scan in mds:
            entry = mds_entries.entry_on_disk(shard, scan, self.files)
            indexes[MDS_INDEX].append(entry)
            if (folder := folder_of(shard.data.path)) and folder in lost:
                indexes[f"{folder}/{MDS_INDEX}"].append(mds_entries.renamed(entry, "", folder))
        return {path: mds_entries.index_bytes(entries) for path, entries in indexes.items()}
