"""MDS, the format of MosaicML's StreamingDataset: shards that an index.json lists.

A shard is a count, the offsets of its samples, a description of its columns, and the samples. It
may be here raw, compressed or both, and a text shard has its offsets in a .meta file.

    find:    the shards that each index.json names, and then the .mds files that none names
    scan:    decompress; check the offsets against the size, and each sample against its columns
    indexes: each shard's own entry, or one rebuilt from the shard, fitted to the files on disk
"""

from collections.abc import Iterable

from stagein.formats.interface import Comparison, Files, Format, Index
from stagein.formats.mds import entries, finding, indexes
from stagein.formats.mds.names import MDS_CODECS, MDS_INDEX, forms_of, is_mds_file
from stagein.formats.names import name_of
from stagein.formats.search import Search
from stagein.formats.shard import Scan, Scanned, Shard, StagedFile
from stagein.model import ShardSpec
from stagein.runtime.processes import Processes


class Mds(Format):
    name = "mds"
    endings = (".mds", ".json", ".csv", ".tsv", ".xsv", ".meta", *(f".{c}" for c in MDS_CODECS))
    index_names = (MDS_INDEX,)

    def may_own(self, path: str) -> bool:
        return name_of(path) == MDS_INDEX or is_mds_file(path)

    def claims(self, file: StagedFile, shards_only: bool) -> bool:
        from stagein.formats.mds.scanning import looks_like_shard

        return (
            shards_only
            or finding.has_usual_name(file.path)
            or looks_like_shard(file.location, file.path)
        )

    def find(self, search: Search) -> Iterable[Shard]:
        return finding.find(search, self.claims)

    def stated_shard(
        self, file: StagedFile, spec: ShardSpec, files: Files, warnings: list[str]
    ) -> Shard | None:
        entry, role = entries.unpack(spec)
        if shard := entry and entries.shard_of(entry, files):
            return shard if role.endswith("data") else None
        warnings.append(f"{file.path} is not indexed, as its shard's other file is not selected")
        return None

    def companions(self, shard: Shard) -> list[str]:
        entry, _ = entries.unpack(shard.spec)
        return entries.paths_of(entry) if entry else forms_of(shard.data.path)

    def check_files(self, shard: Shard, files: Files) -> None:
        if entry := entries.unpack(shard.spec)[0]:
            entries.check_files(entry, files)

    def scan(self, shard: Shard, processes: Processes | None) -> Scan:
        from stagein.formats.mds.scanning import scan

        return scan(shard.table.location, shard.table.path, shard.spec)

    def comparison(self) -> Comparison:
        return entries.ColumnComparison()

    def indexes(
        self, scanned: Scanned, files: Files, warnings: list[str], rebuilt: Iterable[str] = ()
    ) -> dict[str, bytes]:
        return indexes.index_files(scanned, files, rebuilt)

    def stated_indexes(self, scanned: Scanned, files: Files) -> dict[str, bytes]:
        return {MDS_INDEX: entries.staged_index(scanned, files)}

    def read_index(self, path: str, content: bytes) -> Index:
        return indexes.MdsIndex(path, content)
