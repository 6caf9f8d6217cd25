"""Shards: checking their structure, and writing their indexes and catalogs.

An idle sync imports this package, so what needs pyarrow or numpy is imported when it is called.
"""

from pathlib import Path

from stagein.errors import DataError
from stagein.model import ShardSpec
from stagein.runtime.processes import Processes
from stagein.shards.cut import cut_samples
from stagein.shards.files import Indexed, StagedFile, Tolerated, could_hold_samples

__all__ = ["Indexed", "StagedFile", "check_shard", "could_hold_samples", "cut_samples"]


def check_shard(
    file: Path, path: str, spec: ShardSpec, notes: Path, processes: Processes | None = None
) -> None:
    """Raises DataError unless `file` is as `spec` says. Keeps the scan under `notes`."""
    from stagein.shards import notes as saved
    from stagein.shards.scanning import scan_file

    try:
        saved.save(notes, file, path, spec, scan_file(file, path, spec, processes))
    except DataError:
        if not isinstance(spec, Tolerated):  # or else the catalog names it
            raise
