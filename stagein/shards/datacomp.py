"""DataComp metadata: folders of Parquet files, whose rows are the samples."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stagein.errors import DataError
from stagein.shards.files import Misfit, Scan, Scanned, Shard, StagedFile, damaged, folder_of

KEY_COLUMN = "uid"
_BATCH_ROWS = 1 << 16


@contextmanager
def _opened(file: Path, path: str) -> Iterator[pq.ParquetFile]:
    with file.open("rb") as stream:
        try:
            yield pq.ParquetFile(
                stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the file's
                raise
            reason = ascii(str(error).strip().partition("\n")[0][:200])
            size = file.stat().st_size
            raise damaged(path, f"({size:,} bytes) cannot be read as Parquet: {reason}") from None


def has_keys(file: StagedFile) -> bool | None:
    """None for a file that cannot be read."""
    try:
        with _opened(file.location, file.path) as parquet:
            return KEY_COLUMN in parquet.schema_arrow.names
    except DataError:
        return None


def scan(file: Path, path: str) -> Scan:
    """Decodes every column, as a loader will."""
    with _opened(file, path) as parquet:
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
    findings = [f"{path}: {keyless:,} of {count:,} rows have no {KEY_COLUMN}"] if keyless else []
    return Scan(count, {"findings": findings})


def _as_text(keys: pa.Array, path: str) -> pa.Array:
    try:
        return keys.cast(pa.string())
    except pa.ArrowException:
        raise damaged(path, f"has a {KEY_COLUMN} of {keys.type}, not of text", Misfit) from None


def rows(shard: Shard) -> Iterator[pa.Table]:
    row = 0
    with _opened(shard.data.location, shard.data.path) as parquet:
        for batch in parquet.iter_batches(_BATCH_ROWS, columns=[KEY_COLUMN], use_threads=False):
            keys = batch[KEY_COLUMN].cast(pa.string())
            yield pa.table({"key": keys, "offset": np.arange(row, row + len(batch))})
            row += len(batch)


def first_indexes(scanned: Scanned, warnings: list[str]) -> list[int]:
    """The global index of each file's first row. Checks each folder's total."""
    firsts = []
    for folder, grouped in groupby(scanned, lambda pair: folder_of(pair[0].data.path)):
        shards, scans = zip(*grouped, strict=True)
        counts = [found.samples for found in scans]
        stated = json.loads(shards[0].spec.details)
        if len(shards) < stated["files"]:
            warnings.append(
                f"{folder}: {len(shards)} of its {stated['files']} files are catalogued, so their "
                "rows are numbered from the folder's start_index, not by their global index"
            )
        elif sum(counts) != stated["samples"]:
            cause = (
                f"has {sum(counts):,} rows in {len(shards)} Parquet files, "
                f"but the manifest says {stated['samples']:,}"
            )
            raise damaged(folder or "The manifest's folder", cause)
        firsts += np.cumsum([stated["start_index"], *counts[:-1]]).tolist()
    return firsts
