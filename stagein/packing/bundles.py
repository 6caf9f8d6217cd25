"""The bundles of a pack, of which there may be millions, and work on many of them at once."""

import heapq
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from stagein.model import SMALL_BYTES
from stagein.packing.bundle import Bundle
from stagein.runtime.threads import parallel_map
from stagein.spool import Spool, sorted_spool


class Bundles:
    """Their order means nothing. It gives copies, so a change counts only in a new list."""

    def __init__(self, bundles: Iterable[Bundle] = ()) -> None:
        self._files = Spool[Bundle]()
        self._tarballs: list[Bundle] = []  # they are few, and each refers to all entries
        self._mutex = threading.Lock()
        self.size = self.missing_bytes = self.unhashed = 0
        for bundle in bundles:
            self.add(bundle)

    def add(self, bundle: Bundle) -> None:
        with self._mutex:
            (self._files if bundle.file else self._tarballs).append(bundle)
            self.size += bundle.size
            self.missing_bytes += sum(bundle.missing_sizes.values()) if bundle.missing else 0
            self.unhashed += not bundle.hashes

    def divided(self, is_due: Callable[[Bundle], object]) -> tuple["Bundles", "Bundles"]:
        """Those that are due, and the rest. `is_due` may change the bundle that it is given."""
        due, rest = Bundles(), Bundles()
        for bundle in self:
            (due if is_due(bundle) else rest).add(bundle)
        return due, rest

    def move_to(self, done: "Bundles", action: Callable[[Bundle], object], width: int) -> None:
        """Adds each to `done` after its `action`. The first failure stops them all.

        The largest go first, and small ones in their order, which is the disk's and the indexes'.
        """

        def rank(bundle: Bundle) -> int:
            return -bundle.size if bundle.size > SMALL_BYTES else 0

        ranked = sorted_spool(self._files, rank), sorted(self._tarballs, key=rank)
        queue, turn = iter(heapq.merge(*ranked, key=rank)), threading.Lock()

        def following() -> Bundle | None:
            with turn:
                return next(queue, None)

        def take_queued(_: int) -> None:  # a future for each would fill the memory
            while bundle := following():
                action(bundle)
                done.add(bundle)

        list(parallel_map(take_queued, range(width), width))

    def __iter__(self) -> Iterator[Bundle]:
        return chain(self._files, self._tarballs)
