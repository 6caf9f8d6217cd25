"""Asks the source about the objects of items: are they all there, and which version is each?"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from stagein.errors import DataError, SourceError, bullets
from stagein.impostors import PEEK_BYTES, name_impostor
from stagein.model import Item, SourceObject
from stagein.sources import Source, read_object
from stagein.spool import Spool
from stagein.units import counted

_MOST_PEEKS = 20
_MOST_MISSING_SHOWN = 200


class Survey:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._found: dict[str, SourceObject] = {}
        self._missing: dict[str, str] = {}  # from a name to its line in the error
        self._missed = Spool[str]()  # the lines of those that are forgotten
        self._peeks = 0

    def forget(self) -> None:
        """Keeps only what `require_all` needs, so that a long list can be surveyed in batches."""
        self._missed.extend(self._missing.values())
        self._found, self._missing = {}, {}

    def look_at(self, items: Sequence[Item]) -> None:
        stated = {part.name: part for item in items for part in item.objects}
        self._found |= {name: part for name, part in stated.items() if part.is_listed}
        names = [name for name in stated if name not in self._found and name not in self._missing]
        if not names:
            return
        self._found |= self._source.stat(names)
        self._missing |= {
            part.name: _expectation(item, part)
            for item in items
            for part in item.objects
            if part.name not in self._found
        }
        # A server can give an empty answer once.
        if differing := [name for name in names if self._differs(stated[name])]:
            self._found |= self._source.stat(differing)
        for name in differing:
            while self._differs(stated[name]) and (copy := self._source.switch_copy(name)):
                self._found[name] = copy

    def require_all(self) -> None:
        if count := len(self._missed) + len(self._missing):
            raise SourceError(
                f"{counted(count, 'object')} of the manifest cannot be found at "
                f"{self._source.url}. Upload what is missing, or say where the data is with --from:"
                + bullets(chain(self._missed, self._missing.values()), _MOST_MISSING_SHOWN)
            )

    def complete(self, items: Sequence[Item]) -> list[Item]:
        """The items with their sizes, and those without a hash also with their tags."""

        def is_open(item: Item) -> bool:
            is_known = item.is_hashed and item.size is not None
            return not (is_known or all(part.is_listed for part in item.objects))

        self.look_at(list(filter(is_open, items)))
        return [self.completed(item) if is_open(item) else item for item in items]

    def completed(self, item: Item) -> Item:
        """The item, with the sizes, digests and tags that only the source knows."""
        parts = []
        for stated in item.objects:
            found = self._found.get(stated.name, stated)
            size = found.size if stated.size is None else stated.size
            digests = stated.digests or found.digests
            parts.append(replace(stated, size=size, digests=digests, tag=found.tag))
        return replace(item, objects=tuple(parts))

    def refusal(self, item: Item) -> DataError | None:
        """Why fetching the item would be in vain."""
        for stated in filter(self._differs, item.objects):
            found = self._found[stated.name]
            what = self._peek(found)
            cause = f"It is {what}." if what else "It is cut short, or of another version."
            return DataError(
                f"{stated.name} has {found.size:,} bytes at the source, but the manifest says "
                f"{stated.size:,}. {cause} Upload it again, or name another copy with --from."
            )
        return None

    def _differs(self, stated: SourceObject) -> bool:
        found = self._found.get(stated.name)
        return found is not None and stated.size not in (None, found.size)

    def _peek(self, found: SourceObject) -> str | None:
        self._peeks += 1
        if not found.size or self._peeks > _MOST_PEEKS:
            return None
        try:
            head = read_object(self._source, replace(found, tag=None), PEEK_BYTES)
            return name_impostor(memoryview(head))
        except SourceError:
            return None


def _expectation(item: Item, missing: SourceObject) -> str:
    figures = [] if missing.size is None else [counted(missing.size, "byte")]
    if item.shard and item.shard.samples is not None:
        figures.append(counted(item.shard.samples, "sample"))
    return f"{missing.name}: expected {' and '.join(figures) or 'a file'}, found nothing"
