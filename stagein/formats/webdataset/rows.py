"""The catalog's rows for a WebDataset shard, and what comparing them between shards shows."""

from collections import Counter

import numpy as np
import pyarrow as pa
import xxhash

from stagein.formats.interface import Comparison
from stagein.formats.shard import Scan, Shard
from stagein.formats.webdataset.tar_samples import TarSamples
from stagein.paths import printable
from stagein.units import counted

_MOST_KEYS_COMPARED = 2_000_000  # bounds the memory


def as_scan(samples: TarSamples) -> Scan:
    plain = not samples.compressed  # offsets in a compressed tar lead nowhere
    offsets = pa.array(samples.offsets if plain else [None] * len(samples.fields), pa.int64())
    parts = [_texts(samples.fields), offsets, pa.array(samples.sizes, pa.int64())]
    bounds = pa.array([*samples.first_members, len(samples.fields)], pa.int32())
    starts = np.array(samples.starts, np.int64)
    rows = {
        "key": _texts(samples.keys),
        "bytes": np.array(samples.ends, np.int64) - starts,
        "members": pa.ListArray.from_arrays(
            bounds, pa.StructArray.from_arrays(parts, names=["field", "offset", "bytes"])
        ),
    }
    facts = {"plain": plain, "fields": samples.usual_fields, "findings": samples.findings}
    return Scan(len(samples.keys), facts, pa.table(rows | {"offset": starts} if plain else rows))


def _texts(values: list[str]) -> pa.Array:
    try:
        return pa.array(values, pa.string())
    except UnicodeEncodeError:
        return pa.array(map(printable, values), pa.string())


class KeyComparison(Comparison):
    """Finds what no shard shows alone: keys that another shard has, and fields that it lacks."""

    def __init__(self) -> None:
        self._shards: list[tuple[str, list[str]]] = []
        self._keys: list[pa.ChunkedArray] = []
        self._key_count = 0

    def add(self, shard: Shard, scan: Scan) -> None:
        if scan.rows:
            self._shards.append((shard.data.path, scan.facts["fields"]))
            self._key_count += scan.samples
            if self._key_count <= _MOST_KEYS_COMPARED:
                self._keys.append(scan.rows["key"])

    def findings(self) -> list[str]:
        holders = Counter(name for _, fields in self._shards for name in fields)
        usual = [name for name, count in holders.items() if 2 * count > len(self._shards)]
        return self._shared_keys() + [
            printable(f"{path}: the field {name!r} is missing, which most shards have")
            for path, fields in self._shards
            for name in usual
            if name not in fields
        ]

    def _shared_keys(self) -> list[str]:
        if len(self._keys) < 2:
            return []
        hashed = [
            np.fromiter(
                map(xxhash.xxh3_64_intdigest, keys.cast(pa.binary()).to_pylist()), np.uint64
            )
            for keys in self._keys
        ]
        hashes = np.concatenate(hashed)
        order = np.argsort(hashes, kind="stable")
        bounds = np.cumsum([0, *map(len, hashed)])
        repeats = np.flatnonzero(hashes[order[1:]] == hashes[order[:-1]])
        later, earlier = order[repeats + 1], order[repeats]
        shard, other = (np.searchsorted(bounds, rows, "right") - 1 for rows in (later, earlier))
        across = np.flatnonzero(shard != other)
        numbers, firsts, counts = np.unique(shard[across], return_index=True, return_counts=True)
        return [
            f"{self._shards[number][0]}: {counted(count, 'duplicate key')} from earlier shards, "
            f"such as {self._keys[number][later[at] - bounds[number]].as_py()[:200]!r} "
            f"of {self._shards[other[at]][0]}"
            for number, at, count in zip(numbers, across[firsts], counts, strict=True)
        ]
