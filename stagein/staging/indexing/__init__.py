"""`stagein index`: indexes and catalogs for shards that are already here. No shard is changed."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager

from stagein.destination import journal, work
from stagein.destination.durable import disk_errors
from stagein.destination.inventory import Inventory
from stagein.destination.layout import Destination
from stagein.destination.lock import Lease
from stagein.destination.receipt import read_receipt
from stagein.destination.upgrade import writable
from stagein.errors import UsageError
from stagein.progress import current_progress
from stagein.runtime.processes import Processes
from stagein.shards import Indexed
from stagein.staging.indexing.placing import Indexing
from stagein.staging.indexing.plain import index_plain
from stagein.staging.indexing.staged import index_staged
from stagein.staging.job import SyncOptions
from stagein.staging.retry import RetryPolicy

_log = logging.getLogger(__name__)


def index(folder: str | os.PathLike[str], overwrite: bool = False) -> tuple[Indexed, list[str]]:
    """Returns the counts and the index files that it wrote. A damaged shard raises DataError."""
    destination = Destination.at(folder)
    if not os.path.isdir(destination.root):
        raise UsageError(f"{destination.root} is not a folder. Give the one that holds the shards.")
    retries = RetryPolicy(SyncOptions().retry_for, current_progress())
    with writable(destination) as lease:
        indexed, written = retries.call("index", lambda: _index(destination, lease, overwrite))
    for warning in indexed.warnings:
        _log.warning("%s", warning)
    return indexed, written


def _index(destination: Destination, lease: Lease, overwrite: bool) -> tuple[Indexed, list[str]]:
    with lease.guard(), disk_errors(f"Cannot index {destination.root}"):
        journal.replay(destination)
        if (receipt := read_receipt(destination)) and destination.records.exists():
            Inventory(destination, receipt.origin.mutable).published({})  # proves touched files
        with _work_folder(destination) as attempt, closing(Processes()) as processes:
            run = Indexing(destination, attempt, processes, overwrite)
            receipt = read_receipt(destination)
            return index_staged(run, receipt, lease) if receipt else index_plain(run)


@contextmanager
def _work_folder(destination: Destination) -> Iterator[work.Attempt]:
    """An attempt under a fixed name, so that the next run clears what a killed one left."""
    shutil.rmtree(work.partial_paths(destination, "index")[0].parent, ignore_errors=True)
    attempt = work.Attempt(destination.work, resumes="index")
    try:
        with closing(attempt):
            yield attempt
    finally:
        shutil.rmtree(attempt.folder, ignore_errors=True)
        work.clear_if_empty(destination)
