"""What OUT holds already, and so under which name each part of a bundle is found or written."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain, count, groupby
from operator import itemgetter
from os.path import dirname

from stagein.disk_dict import DiskDict
from stagein.pack.bundle import Bundle
from stagein.pack.bundles import Bundles
from stagein.pack.layout import MANIFEST
from stagein.pack.log import LogEntry, PackLog
from stagein.pack.manifest import PackManifest
from stagein.pack.spares import Spare
from stagein.pack.store import size_in
from stagein.spool import Keys, sorted_spool


class Stock:
    """`tags` are those of all that OUT holds."""

    def __init__(
        self,
        tags: DiskDict[str],
        previous: PackManifest,
        spares: Mapping[str, Spare],
        log: PackLog,
    ) -> None:
        self.tags, self._previous, self._log = tags, previous, log
        self.spares = DiskDict(
            (name, spare)
            for name, spare in spares.items()
            if name in tags and name not in previous.objects
        )
        self.hashes = DiskDict[str]()  # of the objects that are whole
        of_spares = ((name, (spare.size, spare.sha256)) for name, spare in self.spares.items())
        for name, (size, sha256) in chain(of_spares, previous.objects.items()):
            if sha256 and (tag := tags.get(name)) and size_in(tag) == size:
                self.hashes[name] = sha256
        for entry in log.objects.values():
            self._learn_from(entry)

    def may_have(self, bundle: Bundle) -> bool:
        """Whether it is worth hashing before it is written."""
        logged = filter(None, map(self._log.objects.get, bundle.objects))
        return any(str(size) in self._sizes for size in bundle.objects.values()) or any(
            entry.stored in self.hashes for entry in logged
        )

    def place(self, bundles: Iterable[Bundle]) -> Bundles:
        """Gives them the names of their objects, and says which of those must be written.

        A new path gets its own name. A changed one goes to a folder of this run.
        """
        placed, incomplete = Bundles(), Bundles()
        for bundle in bundles:
            bundle.names = self._find(bundle)
            (placed if all(bundle.names) else incomplete).add(bundle)
        if not any(incomplete):
            return placed
        found = (name for bundle in chain(placed, incomplete) for name in bundle.names if name)
        taken = Keys(chain((name for name, _ in self._published()), found))
        parents = (parent for parent, _ in groupby(map(dirname, taken)))
        folders = Keys(chain.from_iterable(_parents(f"{parent}/") for parent in parents))
        update = f"update-{datetime.now(UTC):%Y%m%d}-{secrets.token_hex(4)}"

        def name_for(bundle: Bundle, name: str) -> str:
            is_free = name not in folders and taken.isdisjoint([name, *_parents(name)])
            is_new = bundle.path not in self._previous.part_names
            return name if is_new and is_free else f"{update}/{name}"

        for bundle in incomplete:
            pairs = list(zip(bundle.names, bundle.objects, strict=True))
            bundle.names = [stored or name_for(bundle, name) for stored, name in pairs]
            bundle.missing = [n for n, (old, _) in zip(bundle.names, pairs, strict=True) if not old]
            placed.add(bundle)
        return placed

    def _learn_from(self, entry: LogEntry) -> None:
        if (name := entry.stored) == MANIFEST or not (tag := self.tags.get(name)):
            return
        if entry.tag not in ("", tag):
            if self.hashes.get(name) == entry.sha256:
                del self.hashes[name]  # it was written over since
        elif not (name in self._previous.objects or self.spares.get(name, Spare(0)).retired_at):
            self.spares[name] = Spare(size_in(tag))
            if entry.sha256:
                self.hashes[name] = entry.sha256
            else:
                self.hashes.pop(name, None)

    def _published(self) -> Iterator[tuple[str, int]]:
        """With their sizes. A node may be reading these, so they are never written again."""
        yield from ((name, size) for name, (size, _) in self._previous.objects.items())
        yield from ((name, spare.size) for name, spare in self.spares.items() if spare.retired_at)

    @cached_property
    def _sizes(self) -> Keys:
        return Keys(str(size) for _, size in self._published())

    @cached_property
    def _by_hash(self) -> DiskDict[str]:
        """The key has a number after the hash, since any number of objects may share that."""
        ordered = sorted_spool(self.hashes.items(), itemgetter(1))
        return DiskDict(
            (f"{sha256}:{number}", name)
            for sha256, alike in groupby(ordered, itemgetter(1))
            for number, (name, _) in enumerate(alike)
        )

    def _find(self, bundle: Bundle) -> list[str]:
        """For each part an object with its bytes, or "". A join may name an object only once."""
        if not bundle.hashes:
            return [""] * len(bundle.objects)
        before, names = self._previous.part_names.get(bundle.path, ()), []
        for index, (name, sha256) in enumerate(
            zip(bundle.objects, bundle.hashes.parts, strict=True)
        ):
            own = before[index] if index < len(before) else name
            names.append(own if self.hashes.get(own) == sha256 else "")
        used = set(names) - {""}
        for index, sha256 in enumerate(bundle.hashes.parts if bundle.size else ()):
            if not names[index]:
                alike = (self._by_hash.get(f"{sha256}:{number}", "") for number in count())
                names[index] = next(name for name in alike if name not in used)
                used.update(filter(None, [names[index]]))
        return names


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name
