"""Shards of any format: finding and checking them, and writing their indexes and catalogs.

    shards = those that the manifest states, or else those that each format finds (discovery.py)
    scan each one, or take the scan that was noted as it arrived (scanning.py, notes.py)
    write the catalogs of shards and of samples (catalog.py), and the loaders' indexes (indexes.py)

All that depends on a format is asked of `stagein.formats.registry`. An idle sync imports this
package, so what needs pyarrow or numpy is imported when it is called.
"""

from pathlib import Path

from stagein.errors import DataError
from stagein.model import ShardSpec
from stagein.runtime.processes import Processes
from stagein.shards.files import Indexed, Tolerated

__all__ = ["Indexed", "check_shard"]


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
