"""What OUT holds already, and so under which name each part of a bundle is found or written."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain, count, groupby
from operator import itemgetter
from os.path import dirname

from stagein.disk_dict import DiskDict
from stagein.packing.bundle import Bundle
from stagein.packing.bundles import Bundles
from stagein.packing.layout import MANIFEST
from stagein.packing.log import PackLog
from stagein.packing.manifest import PackManifest, Part
from stagein.packing.ownership import BORROWED, Ownership
from stagein.packing.spares import Spare
from stagein.packing.store import is_telling, is_unfinished, size_in
from stagein.paths import from_the_top
from stagein.spool import Keys, Spool, sorted_spool


class Stock:
    """Each object that the manifest does not name is a spare, a stranger, or unknown to it."""

    def __init__(
        self,
        ownership: Ownership,
        previous: PackManifest,
        listed: Mapping[str, Spare],
        log: PackLog,
    ) -> None:
        self.tags, self._ownership, self._previous = ownership.tags, ownership, previous
        self._log = log
        self.spares = DiskDict[Spare]()  # that are still as a pack wrote them
        self.strangers = DiskDict[Spare]()  # under a name that a pack used, but not proven its own
        self.hashes = DiskDict[str]()  # of the objects that are whole
        self._sort_spares(self._claims(listed))
        self._sort_named()

    def may_have(self, bundle: Bundle) -> bool:
        """Whether it is worth hashing before it is written."""
        return any(str(size) in self._sizes for size in bundle.objects.values())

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
        taken = Keys(chain(self._published(), self.strangers, found))
        parents = (parent for parent, _ in groupby(map(dirname, taken)))
        folders = Keys(chain.from_iterable(map(from_the_top, filter(None, parents))))
        update = f"update-{datetime.now(UTC):%Y%m%d}-{secrets.token_hex(4)}"

        def name_for(bundle: Bundle, name: str) -> str:
            is_free = name not in folders and taken.isdisjoint(from_the_top(name))
            is_new = bundle.path not in self._previous.part_names
            return name if is_new and is_free else f"{update}/{name}"

        for bundle in incomplete:
            pairs = list(zip(bundle.names, bundle.objects, strict=True))
            bundle.names = [stored or name_for(bundle, name) for stored, name in pairs]
            bundle.missing = [n for n, (old, _) in zip(bundle.names, pairs, strict=True) if not old]
            placed.add(bundle)
        return placed

    def retire(self, planned: PackManifest, now: float) -> DiskDict[Spare]:
        """Settles whose the objects are once `planned` is published. Returns its own that go."""
        ownership, previous, retired = self._ownership, self._previous, DiskDict[Spare]()
        for name in Spool(name for name in self.strangers if name in planned.objects):
            ownership.record(name, self.tags[name])  # a stopped pack wrote the very same bytes
            del self.strangers[name]
        if planned.content == previous.content:
            return retired
        for name in () if previous.is_as_packed else previous.objects:
            if name not in ownership.recorded:
                ownership.record(name, BORROWED)
        dropped = Spool(
            (name, part)
            for name, part in previous.objects.items()
            if name not in planned.objects and name in self.tags
            if ownership.recorded.get(name) != BORROWED
        )
        ownership.prove((name, part) for name, part in dropped if name in self.hashes)
        for name, part in dropped:
            (retired if ownership.owns(name) else self.strangers)[name] = Spare(*part, now)
        return retired

    def _claims(self, listed: Mapping[str, Spare]) -> DiskDict[Spare]:
        """The objects outside the manifest that a pack wrote, or meant to write."""

        def is_outside(name: str) -> bool:
            return name in self.tags and name not in self._previous.objects and name != MANIFEST

        claims = DiskDict((name, spare) for name, spare in listed.items() if is_outside(name))
        for name in filter(is_outside, filter(is_unfinished, self.tags if listed else ())):
            claims[name] = Spare(size_in(self.tags[name]))
            self._ownership.record(name, self.tags[name])
        is_only_record = "seen" not in self._log.notes  # the first release kept no list in OUT
        for entry in self._log.objects.values() if claims or is_only_record else ():
            name, tag = entry.stored, self.tags.get(entry.stored, "")
            if is_only_record and is_outside(name) and name not in claims:
                claims[name] = Spare(size_in(tag))
            if (claim := claims.get(name)) and not claim.retired_at:
                if entry.tag == tag and is_telling(tag):
                    self._ownership.record(name, tag)
                if self._ownership.owns(name) or not claim.sha256:
                    claims[name] = claim._replace(sha256=entry.sha256)
        return claims

    def _sort_spares(self, claims: Mapping[str, Spare]) -> None:
        # A stopped pack may have hashed an object only as it wrote it. Its bytes can still serve.
        worth_reading = ((n, c) for n, c in claims.items() if c.sha256 or not c.retired_at)
        self.hashes.update(self._ownership.prove((n, (c.size, c.sha256)) for n, c in worth_reading))
        for name, claim in claims.items():
            is_own = self._ownership.owns(name)
            (self.spares if is_own else self.strangers)[name] = claim
            if is_own and claim.sha256:
                self.hashes[name] = claim.sha256

    def _sort_named(self) -> None:
        """One whose tag has changed is read back. One with no known tag goes by its size."""
        doubted = DiskDict[Part]()
        for name, (size, sha256) in self._previous.objects.items():
            if not (sha256 and (tag := self.tags.get(name)) and size_in(tag) == size):
                continue
            if (known := self._ownership.recorded.get(name)) is None:
                known = self._logged_tags.get(name, tag)
            # Earlier releases logged a local file's tag without its last field.
            if known in (tag, tag.rpartition(":")[0], BORROWED):
                self.hashes[name] = sha256
            else:
                doubted[name] = size, sha256
        self._ownership.prove(doubted.items())
        self.hashes.update((n, part[1]) for n, part in doubted.items() if self._ownership.owns(n))

    def _published(self) -> Iterator[str]:
        """A node may be reading these, so they are never written again."""
        yield from self._previous.objects
        yield from (name for name, spare in self.spares.items() if spare.retired_at)

    @cached_property
    def _logged_tags(self) -> DiskDict[str]:
        return DiskDict((one.stored, one.tag) for one in self._log.objects.values() if one.tag)

    @cached_property
    def _sizes(self) -> Keys:
        named = (size for size, _ in self._previous.objects.values())
        others = (spare.size for spare in chain(self.spares.values(), self.strangers.values()))
        return Keys(map(str, chain(named, others)))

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
