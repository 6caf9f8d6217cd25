"""Reading one shard of any format."""

from contextlib import suppress
from pathlib import Path

from stagein.destination.durable import disk_errors
from stagein.errors import DataError, RotFound
from stagein.hashing import sha256_of
from stagein.model import ShardSpec
from stagein.runtime.processes import NotStarted, Processes
from stagein.runtime.threads import result_of
from stagein.shards import datacomp, mds, notes, tokens, webdataset
from stagein.shards.files import Scan, Shard
from stagein.shards.tar_samples import list_samples

# A smaller tar is scanned in less time than a process takes to start.
_PROCESS_BYTES = 2 << 20


def scan_file(file: Path, path: str, spec: ShardSpec, processes: Processes | None = None) -> Scan:
    with disk_errors(path):
        if spec.format == "mds":
            return mds.scan(file, path, spec)
        if spec.format == "datacomp":
            return datacomp.scan(file, path)
        if processes and processes.is_of_use and file.stat().st_size >= _PROCESS_BYTES:
            with suppress(NotStarted):
                listing = processes.submit(list_samples, file, path, spec.samples)
                return webdataset.as_scan(result_of(listing))
        return webdataset.as_scan(list_samples(file, path, spec.samples))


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
    if shard.spec is None:
        with disk_errors(file.path):
            return tokens.scan(shard)
    noted = file.notes and notes.load(file.notes, file.location, file.path, shard.spec)
    return noted or scan_file(file.location, file.path, shard.spec, processes)
