"""Makes room on a node's disk: kept versions go first, and then on-demand data sets."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stagein.destination.activity import writer_of
from stagein.destination.disk_space import free_bytes
from stagein.destination.history import abandoned_version
from stagein.destination.hold import is_held
from stagein.destination.last_use import last_use
from stagein.destination.layout import Destination
from stagein.destination.previous import kept_bytes
from stagein.destination.removal import preview_removal, remove, remove_previous
from stagein.errors import DestinationError, Held
from stagein.fleet.config import Dataset
from stagein.tree import lstat
from stagein.units import format_size

log = logging.getLogger(__name__)


class _Candidate(NamedTuple):
    dataset: Dataset
    is_whole: bool  # or only its kept version, and the files that its last update dropped
    size: int


@dataclass
class Evictor:
    """Frees disk for the sync of one data set, at the cost of the others on its file system."""

    needy: Dataset
    datasets: Collection[Dataset]
    is_awaited: Callable[[str], bool] = lambda name: False
    on_evicted: Callable[[Dataset], object] = lambda dataset: None
    refusal: str | None = None  # why it could not, the last time

    def make_room(self, missing: int) -> None:
        """Frees that many bytes. If all that may go is less, it deletes nothing."""
        root = self.needy.job.destination.root
        wanted, tried = free_bytes(root) + missing, set[tuple[str, bool]]()
        while (missing := wanted - free_bytes(root)) > 0:
            untried = (c for c in self._candidates() if (c.dataset.name, c.is_whole) not in tried)
            if not (chosen := self._enough_of(untried, missing)):
                return
            for candidate in chosen:
                tried.add((candidate.dataset.name, candidate.is_whole))
                if not self._delete(candidate) or free_bytes(root) >= wanted:
                    break

    def _enough_of(self, candidates: Iterable[_Candidate], missing: int) -> list[_Candidate]:
        chosen, total, self.refusal = [], 0, None
        for candidate in candidates:
            chosen.append(candidate)
            if (total := total + candidate.size) >= missing:
                return chosen
        if on_demand := [one for one in self._neighbours() if one.on_demand]:
            busy = ", ".join(one.name for one in on_demand if self._is_in_use(one))
            back = ", ".join(one.name for one in on_demand if _is_rolled_back(one))
            self.refusal = (
                f"Eviction could free only {format_size(total)} of the {format_size(missing)} "
                "that are missing."
                + f" In use or waited for: {busy}." * bool(busy)
                + f" Rolled back, so kept until `stagein fleet remove`: {back}." * bool(back)
            )
        return []

    def _candidates(self) -> Iterator[_Candidate]:
        """In the order in which they go. Sizes are found only as far as the caller reads."""
        idle = [one for one in self._neighbours() if not writer_of(one.job.destination)]
        kept = {one.name: kept_bytes(one.job.destination) for one in idle}
        yield from (_Candidate(one, False, kept[one.name]) for one in idle if kept[one.name])
        for one in idle:
            if one.on_demand and not (self._is_in_use(one) or _is_rolled_back(one)):
                with suppress(DestinationError):  # what cannot be read cannot be removed either
                    size = preview_removal(one.job.destination).bytes_freed
                    yield _Candidate(one, True, size - kept[one.name])

    def _neighbours(self) -> list[Dataset]:
        """The others on the same file system, least recently held first."""
        device = _device_of(self.needy.job.destination.state)
        found = [
            one
            for one in self.datasets
            if one.name != self.needy.name and _device_of(one.job.destination.state) == device
        ]
        return sorted(found, key=lambda one: _recency(one.job.destination))

    def _is_in_use(self, dataset: Dataset) -> bool:
        with suppress(OSError):
            return self.is_awaited(dataset.name) or is_held(dataset.job.destination)
        return True

    def _delete(self, candidate: _Candidate) -> bool:
        """False if a job or a run has come for it meanwhile."""
        dataset, destination = candidate.dataset, candidate.dataset.job.destination
        try:
            if not candidate.is_whole:
                remove_previous(destination, if_free=True)
                log.warning("The kept files of %s made room for %s.", dataset.name, self.needy.name)
            elif self.is_awaited(dataset.name):
                return False
            else:
                remove(destination, if_free=True)
                self.on_evicted(dataset)
        except (Held, DestinationError) as error:
            log.warning("%s stays. %s", dataset.name, error)
            return False
        return True


def _is_rolled_back(dataset: Dataset) -> bool:
    """Such a one stays: staged again, it would be the version that the rollback left."""
    with suppress(DestinationError, OSError):
        return bool(abandoned_version(dataset.job.destination))
    return False


def _device_of(folder: Path) -> int | None:
    with suppress(OSError):
        return os.stat(folder).st_dev
    return None


def _recency(destination: Destination) -> tuple[bool, float, float]:
    """Unfinished ones are least, then those that no job has held, by when they came."""
    receipt = lstat(destination.receipt)
    return bool(receipt), last_use(destination) or 0, receipt.st_mtime if receipt else 0
