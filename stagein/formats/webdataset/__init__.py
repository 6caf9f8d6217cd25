"""WebDataset: tars in which the files of each sample are adjacent, and share a name up to a dot.

find:    tars whose first files form samples with the same fields
scan:    walk the headers to the end marker, and group the members into samples
indexes: shardindex.json for wids, and a sizes.json in each folder for open_clip
"""

import re
from collections.abc import Iterable
from contextlib import suppress

from stagein.formats.interface import Comparison, Files, Format, Index
from stagein.formats.shard import Scan, Scanned, Shard, StagedFile
from stagein.formats.webdataset.indexes import SIZES, TAR_ENDINGS, WIDS_INDEX, TarIndex, index_files
from stagein.formats.webdataset.tar_samples import list_samples, looks_like_shard
from stagein.runtime.processes import NotStarted, Processes
from stagein.runtime.threads import result_of

# A smaller tar is scanned in less time than a process takes to start.
_PROCESS_BYTES = 2 << 20
_ENDING = re.compile(rf"({'|'.join(map(re.escape, TAR_ENDINGS))})\Z")


class WebDataset(Format):
    name = "webdataset"
    endings = TAR_ENDINGS
    companion_endings = ("_stats.json",)  # img2dataset's
    index_names = (WIDS_INDEX, SIZES)

    def claims(self, file: StagedFile, shards_only: bool) -> bool:
        return shards_only or looks_like_shard(file.location, file.path)

    def companions(self, shard: Shard) -> list[str]:
        """img2dataset's 7.parquet describes the samples of 7.tar, which must not count twice."""
        return [_ENDING.sub(".parquet", shard.data.path)]

    def scan(self, shard: Shard, processes: Processes | None) -> Scan:
        from stagein.formats.webdataset.rows import as_scan

        tar = shard.data.location, shard.data.path, shard.spec.samples
        if processes and processes.is_of_use and shard.data.size >= _PROCESS_BYTES:
            with suppress(NotStarted):
                return as_scan(result_of(processes.submit(list_samples, *tar)))
        return as_scan(list_samples(*tar))

    def comparison(self) -> Comparison:
        from stagein.formats.webdataset.rows import KeyComparison

        return KeyComparison()

    def indexes(
        self, scanned: Scanned, files: Files, warnings: list[str], rebuilt: Iterable[str] = ()
    ) -> dict[str, bytes]:
        return index_files(scanned, warnings)

    def read_index(self, path: str, content: bytes) -> Index:
        return TarIndex(path, content)
