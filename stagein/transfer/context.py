"""What all the streams of a run share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from stagein.destination.disk_space import DiskSpace
from stagein.model import SourceObject
from stagein.peers.offer import Relay
from stagein.peers.parents import Parents
from stagein.runtime.processes import Processes
from stagein.sources import ObjectReader, Source
from stagein.transfer.proof import Proofs
from stagein.transfer.untar_reuse import Earlier
from stagein.transfer.window import Window

Result = TypeVar("Result")
OnProgress = Callable[[int], None]  # a negative count takes bytes back
# A part of the work that can be pickled, and so be done by a child with a context of its own.
Work = Callable[["TransferContext", OnProgress], Result]


class NotDone(Exception):
    """A child could not do the work. The run's own try reports why, or changes the mirror."""


class Children(Protocol):
    @property
    def width(self) -> int:
        """How many there may be; 0 if the run does without."""

    def do(self, work: Work[Result], on_progress: OnProgress, room: int = 0) -> Result:
        """`room` is the disk that the work will take. Raises DataError, Cancelled or NotDone."""


@dataclass(frozen=True)
class TransferContext:
    source: Source
    window: Window
    space: DiskSpace
    checkpoint: Callable[[], None]  # raises if the run must not go on
    processes: Processes | None = None  # for work on bytes that are here
    keep_mtimes: bool = False
    parents: Parents | None = None
    relay: Relay | None = None
    proofs: Proofs = field(default_factory=Proofs)
    children: Children | None = None  # which read from the source themselves
    earlier: Earlier | None = None  # where an archive's members may lie unchanged

    def open(self, stored: SourceObject) -> ObjectReader:
        """Opens an object. Where a hash decides, any version of it is worth a try."""
        is_pinned = stored.tag and stored.digests
        return self.source.open(replace(stored, tag=None) if is_pinned else stored)
