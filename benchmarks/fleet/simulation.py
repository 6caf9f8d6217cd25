"""When each node of a fleet has its data, piece by piece, under the real choice of parents.

Every upload has one rate, which a node's children share. A piece is passed on once it is whole.
Faults, disks and processors are left out.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stagein.fleet.parents import parent_rank
from stagein.model import PIECE_BYTES

HOP_SECONDS = 0.1  # from a piece's last byte until its node sends the first
WINDOW_PIECES = 6  # asked of the origin at once; they share its rate, and so end together


@dataclass(frozen=True)
class Simulated:
    seconds: float  # until the last node has its last byte
    origin_bytes: int
    most_children: int


def simulate(joined_at: Sequence[float], size: int, rate: float) -> Simulated:
    parents = [parent_rank(rank, size) for rank in range(len(joined_at))]
    children, count = Counter(parents), math.ceil(size / PIECE_BYTES)
    numbers, arrivals = np.arange(1, count + 1), list[np.ndarray]()
    for joined, parent in zip(sorted(joined_at), parents, strict=True):
        each = size / count / rate * children[parent]
        if parent is None:
            in_windows = np.ceil(numbers / WINDOW_PIECES) * WINDOW_PIECES
            arrivals.append(joined + each * np.minimum(in_windows, count))
        else:
            # A piece starts once the parent has it and the piece before it has arrived.
            offered = np.maximum(arrivals[parent] + HOP_SECONDS, joined)
            arrivals.append(each * numbers + np.maximum.accumulate(offered - each * (numbers - 1)))
    return Simulated(
        max(float(times[-1]) for times in arrivals),
        children.pop(None) * size,
        max(children.values(), default=0),
    )
