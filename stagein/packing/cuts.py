"""Cuts a --tar folder into runs of members, each of which becomes a tarball.

A cut is a path: the run has the members from there up to the next cut. The manifest keeps the
cuts, and later packs keep to them, so a member never moves because another came, went or grew.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from stagein.packing.contents import walk_order
from stagein.packing.tree import TreeEntry

LEAST_BYTES = 4 << 20
_USUAL_COUNT, _USUAL_MOST_BYTES, _MOST_COUNT = 32, 256 << 20, 1000


class MemberRun(NamedTuple):
    cut: str  # "" for the first
    span: range  # among the folder's entries


def target_bytes(total: int) -> int:
    """The size to aim for. A tarball is split when it changes and has over twice as much."""
    usual = min(total // _USUAL_COUNT, _USUAL_MOST_BYTES)
    return max(LEAST_BYTES, usual, total // _MOST_COUNT)


def at_cuts(nodes: Iterable[TreeEntry], start: int, cuts: Sequence[str]) -> Iterator[MemberRun]:
    """The runs that these cuts give, less those that have lost all their members."""
    ordered = sorted({"", *cuts}, key=walk_order)
    keys = list(map(walk_order, ordered))
    for number, members in groupby(nodes, lambda node: bisect_right(keys, walk_order(node.path))):
        stop = start + sum(1 for _ in members)
        yield MemberRun(ordered[number - 1], range(start, stop))
        start = stop


def split(
    run: MemberRun, sized: Iterable[tuple[TreeEntry, int]], target: int
) -> Iterator[MemberRun]:
    """Runs of at most `target` bytes. A larger member is alone in its own."""
    cut, start, filled, has_data = run.cut, run.span.start, 0, False
    for position, (node, size) in enumerate(sized, start):
        if has_data and filled + size > target:
            yield MemberRun(cut, range(start, position))
            cut, start, filled, has_data = node.path, position, 0, False
        filled += size
        has_data |= node.kind != "folder"
    yield MemberRun(cut, range(start, run.span.stop))
