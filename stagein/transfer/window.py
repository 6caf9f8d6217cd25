"""How many pieces are in flight, and their buffers.

More ranges help while each takes no longer than before, as when a store caps a connection or
answers late. Once they slow each other down, the link or the processor is full. So the window
grows and shrinks by the time that a piece takes, as TCP Vegas does by round trips.
"""

import math
import threading

from stagein import machine
from stagein.model import PIECE_BYTES
from stagein.runtime.threads import ThreadPool
from stagein.transfer.pieces import piece_buffer

SMALLEST, _SMALLEST_SHARE = 10, 5
_LARGEST_ON_FEW_CORES = 48  # with more, a run on a slow link would pass 500 MB
_GROW_BELOW, _SHRINK_ABOVE = 2.0, 3.0  # times the quickest piece
# The quickest piece counts for this long, since it may have been luck, and a link can change.
_MEASURE_SECONDS = 10.0
_SMALLEST_WITH_PEERS, _MEASURE_PIECES_WITH_PEERS = 2, 128


class Window:
    def __init__(self, sharers: int = 1) -> None:
        """`sharers` is the number of processes that divide the run's window among them."""
        affordable = machine.memory_bytes() // 4 // PIECE_BYTES
        self.size = self._smallest = max(_SMALLEST_SHARE, SMALLEST // sharers)
        useful = max(_LARGEST_ON_FEW_CORES, 4 * machine.cores())
        self.largest = max(self.size, min(useful, affordable) // sharers)
        self.readers = ThreadPool(2 * self.largest)
        self._measure_pieces = self._pieces_since = 0
        self._mutex = threading.Lock()
        self._idle: list[memoryview] = []
        self._lent = 0
        self._quickest = math.inf
        self._quickest_age = 0.0
        self._starved = False

    def borrow(self, regardless: bool = False) -> memoryview | None:
        """A page-aligned buffer if the window has room. A stream with none gets one regardless."""
        with self._mutex:
            if self._lent >= self.size and not regardless:
                return None
            self._lent += 1
            return self._idle.pop() if self._idle else piece_buffer()

    def give_back(self, buffer: memoryview) -> None:
        with self._mutex:
            self._lent -= 1
            if self._lent + len(self._idle) < self.size:
                self._idle.append(buffer)

    def feed_peers(self) -> None:
        """Starts small, and is slow to take the pace of a full link for the quickest.

        Pieces that share a link all end late, and a peer gets none of them before.
        """
        with self._mutex:
            if not self._measure_pieces:
                self.size = self._smallest = _SMALLEST_WITH_PEERS
                self._measure_pieces = _MEASURE_PIECES_WITH_PEERS

    def note_demand(self, starved: bool) -> None:
        """Whether a sink had to wait for its next piece. If not, more ranges are of no use."""
        self._starved = starved

    def note_piece(self, seconds: float) -> None:
        with self._mutex:
            self._quickest_age += seconds / self.size  # that many pieces share the time
            self._pieces_since += 1
            is_old = (
                self._quickest_age > _MEASURE_SECONDS and self._pieces_since > self._measure_pieces
            )
            if seconds < self._quickest or is_old:
                self._quickest, self._quickest_age, self._pieces_since = seconds, 0.0, 0
            if seconds > _SHRINK_ABOVE * self._quickest:
                self.size = max(self._smallest, self.size - 1)
            elif seconds < _GROW_BELOW * self._quickest and self._starved:
                self.size = min(self.largest, self.size + 2)

    def close(self) -> None:
        self.readers.shutdown(wait=False, cancel_futures=True)
        self._idle.clear()
