"""What OUT holds already, and so under which name each part of a bundle is found or written."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime

from stagein.pack.bundle import Bundle
from stagein.pack.layout import MANIFEST
from stagein.pack.log import PackLog
from stagein.pack.manifest import PackManifest
from stagein.pack.spares import Spare
from stagein.pack.store import size_in


class Stock:
    """`tags` are those of all that OUT holds."""

    def __init__(
        self,
        tags: Mapping[str, str],
        previous: PackManifest,
        spares: Mapping[str, Spare],
        log: PackLog,
    ) -> None:
        self.tags, self._previous, self._log = tags, previous, log
        self.spares = {name: spare for name, spare in spares.items() if name in tags}
        known = {name: (spare.size, spare.sha256) for name, spare in self.spares.items()}
        known |= {
            name: (part.size or 0, part.sha256 or "") for name, part in previous.objects.items()
        }
        # A node may be reading these, so they are never written again.
        self._published = {*previous.objects, *(n for n, s in self.spares.items() if s.retired_at)}
        self._sizes = {known[name][0] for name in self._published}
        for entry in log.objects.values():
            if (name := entry.stored) == MANIFEST or not (tag := tags.get(name)):
                continue
            if name not in self._published and entry.tag in ("", tag):
                known[name] = size_in(tag), entry.sha256
                self.spares[name] = Spare(size_in(tag))
            elif entry.tag not in ("", tag) and known.get(name, (0, ""))[1] == entry.sha256:
                del known[name]  # it was written over since
        self.spares = {n: spare for n, spare in self.spares.items() if n not in previous.objects}
        self.hashes = {  # of the objects that are whole
            name: sha256
            for name, (size, sha256) in known.items()
            if sha256 and name in tags and size_in(tags[name]) == size
        }

    def may_have(self, bundle: Bundle) -> bool:
        """Whether it is worth hashing before it is written."""
        logged = self._log.objects
        return not self._sizes.isdisjoint(bundle.objects.values()) or any(
            name in logged and logged[name].stored in self.hashes for name in bundle.objects
        )

    def place(self, bundles: Sequence[Bundle]) -> tuple[dict[Bundle, list[str]], dict[str, int]]:
        """The names of each bundle's objects, and the sizes of those that must be written.

        A new path gets its own name. A changed one goes to a folder of this run.
        """
        by_hash = defaultdict(list)
        for name, sha256 in self.hashes.items():
            by_hash[sha256].append(name)
        found = {bundle: self._find(bundle, by_hash) for bundle in bundles}
        taken = self._published.union(*(filter(None, names) for names in found.values()))
        folders = {folder for name in taken for folder in _parents(name)}
        update = f"update-{datetime.now(UTC):%Y%m%d}-{secrets.token_hex(4)}"
        missing = {}
        for bundle, names in found.items():
            for index, (name, size) in enumerate(bundle.objects.items()):
                if not names[index]:
                    is_free = name not in folders and taken.isdisjoint([name, *_parents(name)])
                    is_new = bundle.path not in self._previous.items
                    names[index] = name if is_new and is_free else f"{update}/{name}"
                    missing[names[index]] = size
        return found, missing

    def _find(self, bundle: Bundle, by_hash: Mapping[str, list[str]]) -> list[str]:
        """For each part an object with its bytes, or "". A join may name an object only once."""
        if not bundle.hashes:
            return [""] * len(bundle.objects)
        item = self._previous.items.get(bundle.path)
        before = [part.name for part in item.objects] if item else []
        names = []
        for index, (name, sha256) in enumerate(
            zip(bundle.objects, bundle.hashes.parts, strict=True)
        ):
            own = before[index] if index < len(before) else name
            names.append(own if self.hashes.get(own) == sha256 else "")
        used = set(names)
        for index, sha256 in enumerate(bundle.hashes.parts if bundle.size else ()):
            if not names[index]:
                names[index] = next((n for n in by_hash.get(sha256, ()) if n not in used), "")
                used.add(names[index])
        return names


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name
