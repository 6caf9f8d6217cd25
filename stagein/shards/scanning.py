"""Reading one shard of any format."""

from pathlib import Path

from stagein.destination.durable import disk_errors
from stagein.errors import DataError, RotFound
from stagein.formats.registry import FORMATS
from stagein.formats.shard import Scan, Shard, StagedFile
from stagein.hashing import sha256_of
from stagein.model import ShardSpec
from stagein.runtime.processes import Processes
from stagein.shards import notes


def scan_file(file: Path, path: str, spec: ShardSpec, processes: Processes | None = None) -> Scan:
    """Scans a file that has just arrived, as a shard by itself."""
    with disk_errors(path):
        arrived = StagedFile(path, file, file.stat().st_size, "", spec, None)
        return FORMATS[spec.format].scan(Shard(arrived, arrived, spec), processes)


def scan_shard(shard: Shard, processes: Processes) -> Scan:
    """Raises RotFound if the fault is this disk's, in a file that an earlier run has staged."""
    try:
        return _scan(shard, processes)
    except DataError:
        for file in (shard.data, shard.table):
            with disk_errors(file.path):
                if file.sha256 and not file.notes and sha256_of(file.location) != file.sha256:
                    raise RotFound(file.path) from None
        raise


def _scan(shard: Shard, processes: Processes) -> Scan:
    file = shard.table
    noted = file.notes and notes.load(file.notes, file.location, file.path, shard.spec)
    with disk_errors(file.path):
        return noted or FORMATS[shard.format].scan(shard, processes)
