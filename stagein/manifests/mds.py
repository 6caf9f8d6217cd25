"""A MosaicML Streaming index.json: one item for each file of each shard, in the samples' order."""

from collections.abc import Iterator
from typing import Any

from stagein.errors import ManifestError
from stagein.formats.mds.entries import MAX_SHARD_BYTES, VERSION, Entry, infos_of, spec_for
from stagein.formats.mds.names import MDS_CODECS, MDS_INDEX
from stagein.hashing import ALGORITHMS, new_hasher
from stagein.manifests import fields
from stagein.manifests.context import ReadContext, names_at
from stagein.model import Copy, Decompress, Digests, Item, Manifest, SourceObject

# What describes each format's samples. The loader fails on any other key, so no other is kept.
_DESCRIPTIONS = {
    "mds": ("column_names", "column_encodings", "column_sizes"),
    "json": ("columns", "newline"),
    "csv": ("column_names", "column_encodings", "newline"),
    "tsv": ("column_names", "column_encodings", "newline"),
    "xsv": ("column_names", "column_encodings", "newline", "separator"),
}


def recognises(document: dict[str, Any]) -> bool:
    shards = document.get("shards")
    if not isinstance(shards, list):
        return False
    marks = ("raw_data", "zip_data", "column_names")
    marked = any(isinstance(entry, dict) and key in entry for entry in shards for key in marks)
    return marked or ("version" in document and not shards)


def read(document: dict[str, Any], context: ReadContext) -> Manifest:
    _require_version(document, "version")
    listed = fields.sequence(document.get("shards"), "shards")
    if not listed:
        raise ManifestError(
            "the index has no shards, as if its writer had stopped before the first"
        )
    entries = [checked_entry(written, f"shards[{n}]") for n, written in enumerate(listed)]
    only_raw = _only_raw(entries, context)
    items = tuple(
        item for entry in entries for item in _items(entry, only_raw, context.keep_compressed)
    )
    fields.require_distinct([MDS_INDEX, *(item.path for item in items)])
    samples = sum(entry["samples"] for entry in entries)
    return Manifest("mds", context.host, context.created, items, context.data_urls, samples)


def _require_version(written: dict[str, Any], where: str) -> None:
    if fields.count(written.get("version", VERSION), where) != VERSION:
        raise fields.invalid(where, written["version"], str(VERSION))


def checked_entry(value: Any, where: str) -> Entry:
    written = fields.mapping(value, where)
    _require_version(written, f"{where}.version")
    form = fields.text(written.get("format"), f"{where}.format")
    if form not in _DESCRIPTIONS:
        raise fields.invalid(f"{where}.format", form, f"one of {', '.join(_DESCRIPTIONS)}")
    limit = written.get("size_limit")
    entry: Entry = {
        "format": form,
        "version": VERSION,
        "samples": fields.count(written.get("samples"), f"{where}.samples"),
        "compression": _compression(written.get("compression"), f"{where}.compression"),
        "size_limit": limit if type(limit) in (int, str) else None,
    }
    for key in _DESCRIPTIONS[form]:
        entry[key] = _description(key, written.get(key), f"{where}.{key}")
    if len({len(entry[key]) for key in entry if key.startswith("column_")}) > 1:
        raise ManifestError(f"{where}: its lists of columns differ in length")
    for part in ("data",) if form == "mds" else ("data", "meta"):
        raw, packed = f"raw_{part}", f"zip_{part}"
        entry[raw] = _info(written.get(raw), f"{where}.{raw}")
        if entry[raw]["bytes"] > MAX_SHARD_BYTES:
            raise fields.invalid(f"{where}.{raw}.bytes", entry[raw]["bytes"], "under 4 GiB")
        entry[packed] = entry["compression"] and _info(written.get(packed), f"{where}.{packed}")
    return entry


def _description(key: str, value: Any, where: str) -> Any:
    if key == "columns":
        return {
            name: fields.text(kind, where) for name, kind in fields.mapping(value, where).items()
        }
    if key == "column_sizes":
        sizes = fields.sequence(value, where)
        return [None if size is None else fields.count(size, where) for size in sizes]
    if key.startswith("column_"):
        return [fields.text(name, where) for name in fields.sequence(value, where)]
    return fields.text(value, where)


def _compression(value: Any, where: str) -> str | None:
    if value is not None and fields.text(value, where).partition(":")[0] not in ("", *MDS_CODECS):
        raise fields.invalid(where, value, f"null or one of {', '.join(MDS_CODECS)}")
    return value if value and value[0] != ":" else None


def _info(value: Any, where: str) -> dict[str, Any]:
    written, hashes = fields.mapping(value, where), {}
    for algorithm, stated in fields.mapping(written.get("hashes") or {}, f"{where}.hashes").items():
        if algorithm not in ALGORITHMS:
            raise fields.invalid(
                f"A name in {where}.hashes", algorithm, "a hash that can be checked"
            )
        digits = len(new_hasher(algorithm).hexdigest())
        hashes[algorithm] = fields.digest(stated, f"{where}.hashes.{algorithm}", algorithm, digits)
    return {
        "basename": fields.path(written.get("basename"), f"{where}.basename"),
        "bytes": fields.count(written.get("bytes"), f"{where}.bytes"),
        "hashes": hashes,
    }


def _only_raw(entries: list[Entry], context: ReadContext) -> set[str]:
    """The compressed files that the source has only in raw form, as a loader's cache does."""
    raw_of = {
        info["basename"]: entry[role.replace("zip", "raw")]["basename"]
        for entry in entries
        for role, info in infos_of(entry).items()
        if role.startswith("zip")
    }
    if not raw_of or not context.open_source:
        return set()
    source, first = context.open_source(context.data_urls), next(iter(raw_of))
    if names_at(source, [first]):
        return set()
    present = names_at(source, [*raw_of, *raw_of.values()])
    return {packed for packed, raw in raw_of.items() if packed not in present and raw in present}


def _items(entry: Entry, only_raw: set[str], keep_compressed: bool) -> Iterator[Item]:
    parts = ["data", "meta"] if "raw_meta" in entry else ["data"]
    packed = entry["compression"] and only_raw.isdisjoint(
        entry[f"zip_{part}"]["basename"] for part in parts
    )
    for part in parts:
        fetched = entry[f"zip_{part}" if packed else f"raw_{part}"]
        role = f"zip_{part}" if packed and keep_compressed else f"raw_{part}"
        kept = entry[role]
        sink = Copy() if kept is fetched else decompression(entry, kept)
        stored = SourceObject(fetched["basename"], fetched["bytes"], _digests(fetched))
        yield Item(kept["basename"], (stored,), sink, shard=spec_for(entry, role))


def decompression(entry: Entry, raw: dict[str, Any]) -> Decompress:
    """The sink that makes one of the entry's raw files."""
    return Decompress(entry["compression"].partition(":")[0], raw["bytes"], _digests(raw))


def _digests(info: dict[str, Any]) -> Digests:
    return tuple(sorted(info["hashes"].items()))
