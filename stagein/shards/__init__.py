"""Shards: checking their structure, and writing their indexes and catalogs.

An idle sync imports this package, so what needs pyarrow or numpy is imported when it is called.
"""

from collections.abc import Sequence
from pathlib import Path

from stagein.model import Manifest, ShardSpec
from stagein.runtime.processes import Processes
from stagein.shards.cut import cut_samples
from stagein.shards.files import Indexed, StagedFile, could_hold_samples

__all__ = [
    "Indexed",
    "StagedFile",
    "build_indexes",
    "check_shard",
    "could_hold_samples",
    "cut_samples",
]


def check_shard(
    file: Path, path: str, spec: ShardSpec, notes: Path, processes: Processes | None = None
) -> None:
    """Raise DataError unless `file` is as `spec` says. Keeps the scan under `notes`."""
    from stagein.shards import notes as saved
    from stagein.shards.scanning import scan_file

    saved.save(notes, file, path, spec, scan_file(file, path, spec, processes))


def build_indexes(manifest: Manifest, files: Sequence[StagedFile], out: Path) -> Indexed:
    """Write the loaders' indexes and the catalogs under `out`, which stands for the destination."""
    from stagein.shards.indexes import index_manifest

    return index_manifest(manifest, files, out)
