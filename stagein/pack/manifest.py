"""OUT's manifest: what the last pack left there, and the text of the next."""

import json
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, Self
from urllib.parse import quote, unquote

from stagein.destination.records import version_from
from stagein.errors import DestinationError, ManifestError
from stagein.manifests import piece_list, text, transfer
from stagein.manifests.context import ReadContext
from stagein.manifests.version import version_keys
from stagein.model import Item, SourceObject, Untar
from stagein.pack.bundle import Bundle, BundleHashes
from stagein.pack.layout import EXTRAS, MANIFEST, Layout

FORMAT = 1  # of what lies under the key `pack`
_TIME = "%Y-%m-%d %H:%M:%S"
Document = dict[str, Any]
Names = Mapping[Bundle, Sequence[str]]  # of each bundle's objects in OUT


@dataclass(frozen=True)
class PackManifest:
    """It has no items if OUT has no manifest, or one that is no transfer manifest."""

    content: bytes | None = None
    document: Document = field(default_factory=dict)
    items: Mapping[str, Item] = field(default_factory=dict)  # by path
    piece_list: bytes = b""  # of one that is about to be published

    @classmethod
    def parse(cls, content: bytes | None) -> Self:
        with suppress(ManifestError):
            if content and transfer.recognises(document := text.parse(content)):
                return cls(content, document, {item.path: item for item in _items(document)})
        return cls(content)

    @cached_property
    def is_packed(self) -> bool:
        """Whether `pack` wrote it. The first release is known by how it spelled its JSON."""
        match self.document.get("pack"):
            case {"format": int(number)} if number > FORMAT:
                raise DestinationError("OUT was packed by a newer stagein. Upgrade this one.")
            case {"format": int()}:
                return True
        return "part_bytes" in self.document and self.content == _encode(self.document)

    @cached_property
    def parts(self) -> dict[str, SourceObject]:
        """The objects that hold the data."""
        return {part.name: part for item in self.items.values() for part in item.objects}

    @cached_property
    def objects(self) -> dict[str, SourceObject]:
        """All that it names."""
        listed = piece_list.stated_piece_list(self.document, ReadContext("", "", ""))
        return self.parts | {listed.stored.name: listed.stored} if listed else self.parts

    @cached_property
    def label(self) -> str:
        """Equal for two manifests that stage the same files from the same bytes."""
        return version_keys("", self.items.values())["version_check"]

    @property
    def part_bytes(self) -> int | None:
        stated = self.document.get("part_bytes")
        return stated if isinstance(stated, int) and stated > 0 else None

    @cached_property
    def cuts(self) -> dict[str, list[str]]:
        """By --tar folder."""
        folders: dict[str, list[str]] = {}
        for item in self.items.values():
            if (folder := tarred_folder(item)) is not None:
                stated = self._entry(item).get("cut")
                cut = unquote(stated, errors="surrogateescape") if isinstance(stated, str) else ""
                folders.setdefault(folder, []).append(cut)
        return folders

    def files_in(self, item: Item) -> int | None:
        """How many files and links a tarball has. The first release did not say."""
        stated = self._entry(item).get("members")
        return stated if isinstance(stated, int) else None

    def _entry(self, item: Item) -> Document:
        joins, files = (self.document.get(key) or {} for key in ("joins", "files"))
        return dict(joins.get(item.path) or files.get(item.path) or {})


def tarred_folder(item: Item) -> str | None:
    """The --tar folder that a tarball was made of."""
    if not isinstance(item.sink, Untar):
        return None
    folder = "/".join(filter(None, (item.sink.extract_to, item.sink.top)))
    return None if not folder and item.path.startswith(EXTRAS) else folder


def next_manifest(layout: Layout, names: Names, previous: PackManifest) -> PackManifest:
    """Raises if `sync` would refuse it. A bundle that is not hashed yet gets blank hashes."""
    document = _describe(layout, names)
    items = _items(document)
    total = sum(bundle.hashes.digest for bundle in layout.bundles if bundle.hashes)
    document |= {"pack": {"format": FORMAT}, **version_keys(version_from(total), items)}
    by_path = {item.path: item for item in items}
    hashed = ((by_path[one.path], one.hashes.pieces) for one in layout.bundles if one.hashes)
    if listed := piece_list.encode(hashed):
        document[piece_list.KEY] = piece_list.manifest_entry(MANIFEST, listed)
    kept = {key: previous.document.get(key) for key in ("host", "created")}
    # The same data keeps them, so that nodes see nothing new.
    is_same = by_path == previous.items and all(isinstance(v, str) for v in kept.values())
    document |= kept if is_same else {"host": socket.gethostname(), "created": _after(previous)}
    content = _encode(document)
    try:
        text.require_size(len(content))
        text.require_few_values(content.decode())
    except ManifestError as error:
        raise ManifestError(
            f"The manifest of {len(document['files']):,} objects would be too large: {error}. "
            "Pack folders of small files with --tar."
        ) from None
    return PackManifest(content, document, by_path, listed)


def _after(previous: PackManifest) -> str:
    """Now, but later than the last version whatever the clocks say, so that nodes accept it."""
    created = datetime.now(UTC)
    with suppress(ValueError, OverflowError):
        last = datetime.strptime(str(previous.document.get("created")), _TIME).replace(tzinfo=UTC)
        created = max(created, last + timedelta(seconds=1))
    return created.strftime(_TIME)


def _describe(layout: Layout, names: Names) -> Document:
    files: dict[str, Document] = {}
    joins: dict[str, Document] = {}
    shared = {name for bundle, own in names.items() for name in own if name != bundle.path}
    for bundle, own in names.items():
        hashes = bundle.hashes or BundleHashes(["0" * 64] * len(own), "0" * 64, 0)
        for name, size, sha256 in zip(own, bundle.objects.values(), hashes.parts, strict=True):
            files[name] = {"bytes": size, "sha256": sha256}
        if is_join := list(own) != [bundle.path] or bundle.path in shared:
            joins[bundle.path] = {"bytes": bundle.size, "parts": own, "sha256": hashes.whole}
        entry = (joins if is_join else files)[bundle.path]
        if bundle.file and bundle.file.is_executable:
            entry["executable"] = True
        if untar := bundle.untar:
            entry |= {"extract_to": untar.extract_to or ".", "members": bundle.files}
            if untar.top:
                entry["top"] = untar.top
            if bundle.cut:
                entry["cut"] = quote(bundle.cut, errors="surrogateescape")
    return {"files": files, "joins": joins, "part_bytes": layout.part_bytes}


def _items(document: Document) -> Sequence[Item]:
    return transfer.read(document, ReadContext("", "", "")).items


def _encode(document: Document) -> bytes:
    return f"{json.dumps(document, indent=1, sort_keys=True)}\n".encode()
