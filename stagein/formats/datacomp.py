"""DataComp metadata: folders of Parquet files with a uid column, whose rows are the samples.

find: in each folder where one file has that column, all that have it or cannot be read
scan: decode every column, as a loader will
rows: each row's uid and number, read again as a stream
"""

import json
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import accumulate, groupby
from typing import TYPE_CHECKING

from stagein.errors import DataError
from stagein.formats.interface import Format
from stagein.formats.names import folder_of, name_of, natural_order
from stagein.formats.search import Search
from stagein.formats.shard import Misfit, Scan, Scanned, Shard, StagedFile, damaged
from stagein.model import ShardSpec
from stagein.runtime.processes import Processes
from stagein.spool import Spool, sorted_spool

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

KEY_COLUMN = "uid"
_BATCH_ROWS = 1 << 16


class DataComp(Format):
    name = "datacomp"
    endings = (".parquet",)

    def is_divided(self, path: str, paths: Container[str]) -> bool:
        return bool(re.search(r"\d", name_of(path)))  # metadata.parquet describes the others

    def find(self, search: Search) -> Iterator[Shard]:
        """Folders in the order of their numbers, and the files of each by their names."""
        files, tables = search.files, Spool(file.path for file in search.named(self.may_own))
        keyed: set[str] = set()
        for path in tables:
            if folder_of(path) not in keyed and _has_keys(files[path]):
                keyed.add(folder_of(path))
        chosen = sorted_spool((path for path in tables if folder_of(path) in keyed), natural_order)
        ranks = {folder: rank for rank, folder in enumerate(dict.fromkeys(map(folder_of, chosen)))}
        for path in sorted_spool(chosen, lambda path: (ranks[folder_of(path)], path)):
            # One that cannot be read is taken for a damaged shard.
            if _has_keys(file := files[path]) is not False:
                yield Shard(file, file, ShardSpec(self.name, group=folder_of(path) or None))

    def scan(self, shard: Shard, processes: Processes | None) -> Scan:
        path = shard.data.path
        with _opened(shard.data) as parquet:
            if (names := parquet.schema_arrow.names).count(KEY_COLUMN) != 1:
                cause = f"needs one {KEY_COLUMN} column, but has {ascii(names)[:200]}"
                raise damaged(path, cause, Misfit if KEY_COLUMN in names else DataError)
            count = keyless = 0
            for batch in parquet.iter_batches(_BATCH_ROWS // 8, use_threads=False):
                count += len(batch)
                keys = _as_text(batch[KEY_COLUMN], path)
                keys.validate(full=True)
                keyless += keys.null_count
            if count != (stated := parquet.metadata.num_rows):
                raise damaged(path, f"has {count:,} rows, but its footer says {stated:,}")
        findings = (
            [f"{path}: {keyless:,} of {count:,} rows have no {KEY_COLUMN}"] if keyless else []
        )
        return Scan(count, {"findings": findings})

    def rows(self, shard: Shard, scan: Scan) -> Iterator["pa.Table"]:
        import numpy as np
        import pyarrow as pa

        row = 0
        with _opened(shard.data) as parquet:
            for batch in parquet.iter_batches(_BATCH_ROWS, columns=[KEY_COLUMN], use_threads=False):
                keys = batch[KEY_COLUMN].cast(pa.string())
                yield pa.table({"key": keys, "offset": np.arange(row, row + len(batch))})
                row += len(batch)

    def first_indexes(self, scanned: Scanned, warnings: list[str]) -> list[int]:
        """The global index of each file's first row. Checks each folder's total."""
        firsts: list[int] = []
        for folder, grouped in groupby(scanned, lambda pair: folder_of(pair[0].data.path)):
            shards, scans = zip(*grouped, strict=True)
            counts = [found.samples for found in scans]
            stated = json.loads(shards[0].spec.details)
            if len(shards) < stated["files"]:
                warnings.append(
                    f"{folder}: {len(shards)} of its {stated['files']} files are catalogued, so "
                    "their rows are numbered from the folder's start_index, not by their "
                    "global index"
                )
            elif sum(counts) != stated["samples"]:
                cause = (
                    f"has {sum(counts):,} rows in {len(shards)} Parquet files, "
                    f"but the manifest says {stated['samples']:,}"
                )
                raise damaged(folder or "The manifest's folder", cause)
            firsts += accumulate(counts[:-1], initial=stated["start_index"])
        return firsts


@contextmanager
def _opened(file: StagedFile) -> Iterator["pq.ParquetFile"]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with file.location.open("rb") as stream:
        try:
            yield pq.ParquetFile(
                stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the file's
                raise
            reason = ascii(str(error).strip().partition("\n")[0][:200])
            size = file.location.stat().st_size
            raise damaged(
                file.path, f"({size:,} bytes) cannot be read as Parquet: {reason}"
            ) from None


def _has_keys(file: StagedFile) -> bool | None:
    """None for a file that cannot be read."""
    try:
        with _opened(file) as parquet:
            return KEY_COLUMN in parquet.schema_arrow.names
    except DataError:
        return None


def _as_text(keys: "pa.Array", path: str) -> "pa.Array":
    import pyarrow as pa

    try:
        return keys.cast(pa.string())
    except pa.ArrowException:
        raise damaged(path, f"has a {KEY_COLUMN} of {keys.type}, not of text", Misfit) from None
