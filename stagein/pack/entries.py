"""A list of tree entries that stays small in memory, since a folder may hold many millions."""

import marshal
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice

from stagein.pack.tree import TreeEntry

_BLOCK_ENTRIES = 500


class TreeEntries:
    def __init__(self, nodes: Iterable[TreeEntry]) -> None:
        self._blocks: list[bytes] = []
        self._count = 0
        rows = map(tuple, nodes)
        while block := list(islice(rows, _BLOCK_ENTRIES)):
            self._blocks.append(zlib.compress(marshal.dumps(block), 1))
            self._count += len(block)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[TreeEntry]:
        return self.within(range(self._count))

    def within(self, span: range) -> Iterator[TreeEntry]:
        first, skipped = divmod(span.start, _BLOCK_ENTRIES)
        blocks = (marshal.loads(zlib.decompress(block)) for block in self._blocks[first:])
        rows = (row for block in blocks for row in block)
        return map(TreeEntry._make, islice(rows, skipped, skipped + len(span)))
