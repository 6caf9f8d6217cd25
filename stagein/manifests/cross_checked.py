"""Items that must pass further hashes than those by which receipts know them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

from stagein.model import Decompress, Digests, Item


@dataclass(frozen=True, kw_only=True)
class CrossChecked(Item):
    """Its identity does without the `further` digests, so a new list makes no node fetch again."""

    further: Digests

    @cached_property
    def identity(self) -> str:
        def own(digests: Digests) -> Digests:
            return tuple(pair for pair in digests if pair not in self.further)

        objects = tuple(replace(part, digests=own(part.digests)) for part in self.objects)
        sink = self.sink
        if isinstance(sink, Decompress):
            sink = replace(sink, digests=own(sink.digests))
        plain = Item(self.path, objects, sink, self.joined_sha256, executable=self.executable)
        return plain.identity


def cross_checked(item: Item, further: Digests) -> Item:
    """`item`, whose identity is to leave out these of its digests."""
    if not further:
        return item
    stated = {field.name: getattr(item, field.name) for field in fields(Item)}
    return CrossChecked(**stated, further=further_of([item]) + further)


def further_of(items: Sequence[Item]) -> Digests:
    return tuple(pair for item in items if isinstance(item, CrossChecked) for pair in item.further)
