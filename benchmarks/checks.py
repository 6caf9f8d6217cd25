"""Judge what a command left behind. None of this is timed."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import xxhash

from benchmarks.measure import BenchmarkError
from tests.support.trees import sha256_of, tree_of

_sha256_by_xxh3: dict[str, str] = {}


def remembered_sha256(path: str) -> str:
    """Every turn leaves the same large files, and xxh3 recognises them several times faster."""
    if os.path.getsize(path) < 1 << 20:
        return sha256_of(path)
    with open(path, "rb") as file:
        xxh3 = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    if xxh3 not in _sha256_by_xxh3:
        _sha256_by_xxh3[xxh3] = sha256_of(path)
    return _sha256_by_xxh3[xxh3]


def check_tree(dest: Path, expected: Mapping[str, str], besides: Collection[str] = ()) -> None:
    """`dest` holds `expected` and nothing else, but for the files in `besides`."""
    found = tree_of(dest, remembered_sha256)
    wrong = sorted({name for name, _ in found.items() ^ expected.items()} - set(besides))
    if wrong:
        raise BenchmarkError(f"{len(wrong)} files are wrong, missing or extra: {wrong[:3]}")


def check_json(output: str, **expected: object) -> dict[str, Any]:
    result = json.loads(output)
    found = {key: result.get(key) for key in expected}
    if found != expected:
        raise BenchmarkError(f"it printed {found}, not {expected}")
    return result


def check_catalog(dest: Path, samples: int) -> None:
    import pyarrow.parquet as pq

    rows = pq.read_metadata(dest / ".stagein/catalog/samples.pq").num_rows
    if rows != samples:
        raise BenchmarkError(f"the catalog has {rows} samples, not {samples}")
