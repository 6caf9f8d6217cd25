"""DataComp's merged_info.json: folders of Parquet files, each with its range of global indexes."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stagein.errors import ManifestError, SourceError, bullets
from stagein.manifests import fields
from stagein.manifests.context import OpenSource, ReadContext
from stagein.model import Item, Manifest, ShardSpec, SourceObject
from stagein.sources import Source, join_url
from stagein.sources.failures import Unconfirmed
from stagein.units import counted


class _Folder(NamedTuple):
    start_index: int
    samples: int
    path: str


def recognises(document: dict[str, Any]) -> bool:
    return "shards_info" in document or "total_examples" in document


def read(document: dict[str, Any], context: ReadContext) -> Manifest:
    folders = _folders(document)
    total = sum(folder.samples for folder in folders)
    for key, found in (("num_shards", len(folders)), ("total_examples", total)):
        if key in document and (stated := fields.count(document[key], key)) != found:
            raise ManifestError(f"{key} is {stated:,}, but shards_info adds up to {found:,}")
    urls, items, files = context.data_urls, list[Item](), list[SourceObject]()
    if context.open_source:
        urls, listings = _locate(folders, urls, context.open_source)
        for folder, listing in zip(folders, listings, strict=True):
            items += _items(folder, listing)
            files += listing
    complete = context.open_source is not None
    return Manifest(
        *("datacomp", context.host, context.created, tuple(items), urls, total),
        complete=complete,
        listing=files,
    )


def _folders(document: dict[str, Any]) -> list[_Folder]:
    listed = fields.sequence(document.get("shards_info"), "shards_info")
    if not listed:
        raise ManifestError("the manifest has no shards")
    folders = sorted(
        _folder(entry, f"shards_info[{number}]") for number, entry in enumerate(listed)
    )
    following, seen = 0, set()
    for folder in folders:
        if folder.start_index != following:
            fault = "a gap" if folder.start_index > following else "an overlap"
            raise ManifestError(
                f"{folder.path}: start_index is {folder.start_index:,}, but the shards before it "
                f"lead up to {following:,}, which leaves {fault}"
            )
        if folder.path in seen:
            raise ManifestError(f"two entries are for the folder {folder.path!r}")
        seen.add(folder.path)
        following += folder.samples
    return folders


def _folder(value: Any, where: str) -> _Folder:
    entry = fields.mapping(value, where)
    path = fields.folder(entry.get("metadata_dir"), f"{where}.metadata_dir")
    samples = fields.count(entry.get("samples"), f"{path}: samples")
    start = fields.count(entry.get("start_index"), f"{path}: start_index")
    end = entry.get("end_index")
    end = -1 if end == -1 else fields.count(end, f"{path}: end_index")  # an empty first shard
    if end - start + 1 != samples:
        raise ManifestError(
            f"{path}: samples is {samples:,}, but the indexes from {start:,} to {end:,} "
            f"are {end - start + 1:,}"
        )
    return _Folder(start, samples, path)


def _locate(
    folders: list[_Folder], urls: tuple[str, ...], open_source: OpenSource
) -> tuple[tuple[str, ...], list[Sequence[SourceObject]]]:
    """Where the folders are, beside the manifest or one level up, and what is in each."""
    unconfirmed: dict[str, Unconfirmed] = {}

    def listing_of(folder: _Folder, source: Source) -> Sequence[SourceObject] | None:
        try:
            return source.list(folder.path)
        except Unconfirmed as error:
            unconfirmed[folder.path] = error
            return []

    source = open_source(urls)
    listings = [listing_of(folder, source) for folder in folders]
    if not any(listings) and (parents := tuple(join_url(url, "..") for url in urls)) != urls:
        above = open_source(parents)
        if any(found := [listing_of(folder, above) for folder in folders]):
            urls, source, listings = parents, above, found
    for folder, listing in zip(folders, listings, strict=True):
        if folder.samples and not listing and folder.path in unconfirmed:
            raise unconfirmed[folder.path]
    if None in listings:
        raise SourceError(
            f"{source.url} cannot be listed, and the manifest names only folders. "
            "A web server never can be. Allow listing in a bucket, or name a copy with --from."
        )
    missing = [
        f"{folder.path}: 0 rows, but the manifest says {folder.samples:,}"
        for folder, listing in zip(folders, listings, strict=True)
        if folder.samples and not any(map(_is_shard, listing or ()))
    ]
    if missing:
        raise SourceError(
            f"{source.url} has no Parquet files in {counted(len(missing), 'folder')}. "
            f"Put what is missing there, or give its place with --from:{bullets(missing)}"
        )
    return urls, [listing or () for listing in listings]


def _is_shard(stored: SourceObject) -> bool:
    name = stored.name.rpartition("/")[2]
    return name.endswith(".parquet") and not name.startswith(".")


def _items(folder: _Folder, listing: Sequence[SourceObject]) -> Iterator[Item]:
    shards = sorted(filter(_is_shard, listing), key=lambda stored: stored.name)
    details = {"start_index": folder.start_index, "samples": folder.samples, "files": len(shards)}
    spec = ShardSpec("datacomp", None, folder.path or None, json.dumps(details))
    for stored in shards:
        yield Item(fields.path(stored.name, folder.path), (stored,), shard=spec)
