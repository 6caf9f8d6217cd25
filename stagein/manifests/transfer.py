"""Transfer manifests: `files` with their hashes, `joins` of parts, and tarballs to extract."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

from stagein.errors import ManifestError
from stagein.manifests import fields
from stagein.manifests.context import ReadContext
from stagein.manifests.cross_checked import cross_checked
from stagein.manifests.piece_list import stated_piece_list
from stagein.manifests.version import stated_version
from stagein.model import Copy, Digests, Item, Manifest, Sink, SourceObject, Untar
from stagein.spool import sorted_spool

_COPY = Copy()
_OTHER_DIGESTS = fields.DIGITS.keys() - {"sha256"}


def recognises(document: dict[str, Any]) -> bool:
    return isinstance(document.get("files"), Mapping) or "joins" in document


def read(document: dict[str, Any], context: ReadContext) -> Manifest:
    ordered = sorted_spool(map(Item.identified, _items(document)), attrgetter("path"))
    if not ordered:
        raise ManifestError("it names no files")
    place = context.host, context.created, ordered, context.data_urls
    wants_indexes, version = document.get("indexes") is True, stated_version(document)
    return Manifest(
        "transfer",
        *place,
        wants_indexes=wants_indexes,
        stated_version=version,
        piece_list=stated_piece_list(document, context),
    )


def _items(document: dict[str, Any]) -> Iterator[Item]:
    """Only the parts of joins are held in memory."""
    files, joins = document.get("files"), document.get("joins") or {}
    if not isinstance(files, Mapping):
        raise fields.invalid("files", files, "an object")
    parts, objects, tarballs = _part_names(joins), dict[str, SourceObject](), list[str]()
    for name, entry in files.items():
        where = f"files[{name!r}]"
        path = fields.path(name, where)
        stored = SourceObject(path, *_size_and_hash(entry, where))
        item = _item(path, (stored,), entry, where)
        if path not in parts:
            yield item
        elif objects.setdefault(path, stored) is not stored:
            raise ManifestError(f"two entries are for the path {path!r}")
        elif isinstance(item.sink, Untar):
            tarballs.append(path)

    stated = document.get("part_bytes")
    part_bytes = None if stated is None else fields.count(stated, "part_bytes")
    for name, entry in fields.mapping(joins, "joins").items():
        yield _join(name, entry, objects, part_bytes)
    if tarballs:
        raise ManifestError(
            f"files[{tarballs[0]!r}] is a part, so `extract_to` belongs on its join"
        )


def _part_names(joins: Any) -> set[str]:
    """As far as the joins are sound. `_join` says what is wrong with one, once `files` is read."""
    names: set[str] = set()
    with suppress(ManifestError):
        for entry in fields.mapping(joins, "").values():
            parts = fields.sequence(fields.mapping(entry, "").get("parts"), "")
            names.update(fields.path(part, "") for part in parts)
    return names


def _size_and_hash(entry: Any, where: str) -> tuple[int, Digests]:
    """The best of its digests comes first."""
    size = fields.count(fields.mapping(entry, where).get("bytes"), f"{where}.bytes")
    if _OTHER_DIGESTS.isdisjoint(entry):  # nearly every entry
        return size, (("sha256", fields.digest(entry.get("sha256"), f"{where}.sha256")),)
    best, *others = [name for name in fields.DIGITS if entry.get(name) is not None] or ["sha256"]
    return size, tuple(
        (name, fields.digest(entry.get(name), f"{where}.{name}", name, fields.DIGITS[name]))
        for name in (best, *(name for name in others if _is_hex(entry[name], name)))
    )


def _is_hex(value: Any, algorithm: str) -> bool:
    """Beside a better digest, the key may also hold something else, such as an ETag or base64."""
    with suppress(ManifestError):
        return bool(fields.digest(value, "", algorithm, fields.DIGITS[algorithm]))
    return False


def _item(
    path: str, parts: tuple[SourceObject, ...], entry: Any, where: str, joined: Digests = ()
) -> Item:
    """A file or a tarball. `joined` is the digest of the parts, end to end."""
    sink: Sink = _COPY
    top, executable = entry.get("top"), entry.get("executable") or False
    if entry.get("extract_to") is not None:
        extract_to = fields.folder(entry["extract_to"], f"{where}.extract_to")
        sink = Untar(
            extract_to, None if top is None else fields.folder(top, f"{where}.top") or None
        )
    elif top is not None:
        raise ManifestError(f"{where} has `top`, as a tarball does, but no `extract_to`")
    if not isinstance(executable, bool):
        raise fields.invalid(f"{where}.executable", executable, "true or false")
    sha256, runs = dict(joined).get("sha256"), executable and isinstance(sink, Copy)
    item = Item(path, parts, sink, sha256, None, runs, joined[1:] if sha256 else joined)
    if len(parts) == 1:
        return cross_checked(item, parts[0].digests[1:])
    return cross_checked(item, tuple(pair for part in parts for pair in part.digests[1:]))


def _join(name: str, entry: Any, objects: dict[str, SourceObject], part_bytes: int | None) -> Item:
    where = f"joins[{name!r}]"
    size, digests = _size_and_hash(entry, where)
    listed = fields.sequence(entry.get("parts"), f"{where}.parts")
    names = [fields.path(part, f"{where}.parts") for part in listed]
    if not names:
        raise ManifestError(f"{where} has no parts")
    for part in names:
        if part not in objects:
            raise ManifestError(f"{where} names the part {part!r}, which is not in `files`")
    if len(set(names)) < len(names):
        raise ManifestError(f"{where} names one part twice")
    parts = tuple(objects[part] for part in names)
    item = _item(fields.path(name, where), parts, entry, where, digests)
    if item.size != size:
        raise ManifestError(f"{where} has {size:,} bytes, but its parts add up to {item.size:,}")
    for stored in parts[:-1]:
        if part_bytes is not None and stored.size != part_bytes:
            raise ManifestError(
                f"{where}: the part {stored.name!r} has {stored.size:,} bytes, but `part_bytes` "
                f"is {part_bytes:,} and only the last part may differ"
            )
    return item
