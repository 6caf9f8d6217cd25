"""What one run of `stagein index` works with, and what it gives back."""

from typing import NamedTuple

from stagein.destination.layout import Destination
from stagein.destination.work import Attempt
from stagein.progress import Progress
from stagein.runtime.processes import Processes
from stagein.shards import Indexed


class Indexing(NamedTuple):
    destination: Destination
    attempt: Attempt
    processes: Processes
    progress: Progress
    overwrite: bool


class IndexResult(NamedTuple):
    indexed: Indexed
    written: list[str]  # the index files that are new or changed
