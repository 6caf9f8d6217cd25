"""OUT's manifest: what the last pack left there, and the text of the next."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import chain
from typing import Self
from urllib.parse import quote, unquote

from stagein.destination.records import version_from
from stagein.disk_dict import DiskDict
from stagein.errors import DestinationError, ManifestError
from stagein.manifests import piece_list, text, transfer
from stagein.manifests.context import ReadContext
from stagein.manifests.version import version_keys
from stagein.model import Item, SourceObject, Untar
from stagein.packing.bundle import BundleHashes
from stagein.packing.bundles import Bundles
from stagein.packing.document import Document, StreamedFiles, encoded, require_readable
from stagein.packing.layout import EXTRAS, MANIFEST
from stagein.packing.spooled_bytes import SpooledBytes
from stagein.spool import Keys, Spool

FORMAT = 2  # of what lies under the key `pack`
_TIME = "%Y-%m-%d %H:%M:%S"
Part = tuple[int, str]  # an object's size, and its sha256 if that is stated


@dataclass(frozen=True)
class PackManifest:
    """It has no items if OUT has no manifest, or one that is no transfer manifest."""

    content: SpooledBytes | None = None
    document: Document = field(default_factory=dict)
    items: Sequence[Item] = ()  # by path
    piece_list: bytes = b""  # of one that is about to be published

    @classmethod
    def parse(cls, content: SpooledBytes | None) -> Self:
        with suppress(ManifestError):
            if content and transfer.recognises(document := text.read(content.chunks())):
                return cls(content, document, _items(document))
        return cls(content)

    @cached_property
    def is_packed(self) -> bool:
        """Whether `pack` wrote it. The first release is known by how it spelled its JSON."""
        match self.document.get("pack"):
            case {"format": int(number)} if number > FORMAT:
                raise DestinationError("OUT was packed by a newer stagein. Upgrade this one.")
            case {"format": int()}:
                return True
        return "part_bytes" in self.document and self.content == encoded(
            self.document, sort_keys=True
        )

    @cached_property
    def is_as_packed(self) -> bool:
        """Whether `pack` wrote it and nobody has edited its items, so that all are a pack's."""
        if not self.is_packed or "pack" not in self.document:
            return self.is_packed
        keys = version_keys(str(self.document.get("version")), self.items)
        return keys["version_check"] == self.document.get("version_check")

    @property
    def has_exclusions(self) -> bool | None:
        """Whether it was packed with --exclude. None for format 1, which did not say."""
        match self.document.get("pack"):
            case {"format": 1}:
                return None
            case {"has_exclusions": True}:
                return True
        return False

    def parts(self) -> Iterator[tuple[str, Part]]:
        """The objects that hold the data."""
        listed = self._stated_piece_list
        return (each for each in self.objects.items() if not (listed and each[0] == listed.name))

    @cached_property
    def objects(self) -> DiskDict[Part]:
        """All that it names."""
        parts = (part for item in self.items for part in item.objects)
        named = chain(parts, filter(None, [self._stated_piece_list]))
        return DiskDict((part.name, (part.size or 0, part.sha256 or "")) for part in named)

    @cached_property
    def part_names(self) -> DiskDict[list[str]]:
        """By the path of their item."""
        return DiskDict((item.path, [part.name for part in item.objects]) for item in self.items)

    @cached_property
    def tarballs(self) -> dict[str, Item]:
        return {item.path: item for item in self.items if isinstance(item.sink, Untar)}

    @cached_property
    def label(self) -> str:
        """Equal for two manifests that stage the same files from the same bytes."""
        return version_keys("", self.items)["version_check"]

    @property
    def part_bytes(self) -> int | None:
        stated = self.document.get("part_bytes")
        return stated if isinstance(stated, int) and stated > 0 else None

    @cached_property
    def cuts(self) -> dict[str, list[str]]:
        """By --tar folder."""
        folders: dict[str, list[str]] = {}
        for item in self.tarballs.values():
            if (folder := tarred_folder(item)) is not None:
                stated = self._tarball_entries.get(item.path, {}).get("cut")
                cut = unquote(stated, errors="surrogateescape") if isinstance(stated, str) else ""
                folders.setdefault(folder, []).append(cut)
        return folders

    def files_in(self, item: Item) -> int | None:
        """How many files and links a tarball has. The first release did not say."""
        stated = self._tarball_entries.get(item.path, {}).get("members")
        return stated if isinstance(stated, int) else None

    @cached_property
    def _tarball_entries(self) -> dict[str, Document]:
        sections = (self.document.get(key) or {} for key in ("files", "joins"))
        return {p: e for one in sections for p, e in one.items() if p in self.tarballs}

    @property
    def _stated_piece_list(self) -> SourceObject | None:
        listed = piece_list.stated_piece_list(self.document, ReadContext("", "", ""))
        return listed.stored if listed else None


def tarred_folder(item: Item) -> str | None:
    """The --tar folder that a tarball was made of."""
    if not isinstance(item.sink, Untar):
        return None
    folder = "/".join(filter(None, (item.sink.extract_to, item.sink.top)))
    return None if not folder and item.path.startswith(EXTRAS) else folder


def next_manifest(
    bundles: Bundles, part_bytes: int, has_exclusions: bool, previous: PackManifest
) -> PackManifest:
    """Raises if `sync` would refuse it. A bundle that is not hashed yet gets blank hashes."""
    document: Document = _describe(bundles) | {"part_bytes": part_bytes}
    items, total, pieces = _items(document), 0, dict[str, str]()
    for bundle in bundles:
        if hashes := bundle.hashes:
            total += hashes.digest
            pieces |= {bundle.path: hashes.pieces} if hashes.pieces else {}
    document["pack"] = {"format": FORMAT, "has_exclusions": has_exclusions}
    document |= version_keys(version_from(total), items)
    hashed = ((item, pieces[item.path]) for item in items if item.path in pieces) if pieces else ()
    if listed := piece_list.encode(hashed):
        document[piece_list.KEY] = piece_list.manifest_entry(MANIFEST, listed)
    kept = {key: previous.document.get(key) for key in ("host", "created")}
    # The same data keeps them, so that nodes see nothing new.
    is_same = items == previous.items and all(isinstance(v, str) for v in kept.values())
    document |= kept if is_same else {"host": socket.gethostname(), "created": _after(previous)}
    content = encoded(document, sort_keys=True)
    if content == previous.content:  # what was worked out for that one serves again
        return replace(previous, piece_list=listed) if listed else previous
    try:
        require_readable(document, content)
    except ManifestError as error:
        raise ManifestError(
            f"The manifest of {len(document['files']):,} objects would be too large: {error}. "
            "Pack folders of small files with --tar."
        ) from None
    return PackManifest(content, document, items, listed)


def _after(previous: PackManifest) -> str:
    """Now, but later than the last version whatever the clocks say, so that nodes accept it."""
    created = datetime.now(UTC)
    with suppress(ValueError, OverflowError):
        last = datetime.strptime(str(previous.document.get("created")), _TIME).replace(tzinfo=UTC)
        created = max(created, last + timedelta(seconds=1))
    return created.strftime(_TIME)


def _describe(bundles: Bundles) -> Document:
    files, joins = DiskDict[Document](), dict[str, Document]()
    shared = Keys(name for bundle in bundles for name in bundle.names if name != bundle.path)
    for bundle in bundles:
        own = list(bundle.names)
        hashes = bundle.hashes or BundleHashes(["0" * 64] * len(own), "0" * 64, 0)
        parts = zip(own, bundle.objects.values(), hashes.parts, strict=True)
        entries: dict[str, Document] = {n: {"bytes": size, "sha256": h} for n, size, h in parts}
        if is_join := own != [bundle.path] or bundle.path in shared:
            joins[bundle.path] = {"bytes": bundle.size, "parts": own, "sha256": hashes.whole}
        entry = (joins if is_join else entries)[bundle.path]
        if bundle.file and bundle.file.is_executable:
            entry["executable"] = True
        if untar := bundle.untar:
            entry |= {"extract_to": untar.extract_to or ".", "members": bundle.files}
            if untar.top:
                entry["top"] = untar.top
            if bundle.cut:
                entry["cut"] = quote(bundle.cut, errors="surrogateescape")
        files.update(entries)
    return {"files": StreamedFiles(Spool(files.sorted_items())), "joins": joins}


def _items(document: Document) -> Sequence[Item]:
    return transfer.read(document, ReadContext("", "", "")).items
