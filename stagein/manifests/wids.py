"""A wids shard index: WebDataset tars with their counts, in the order of their samples."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stagein.errors import ManifestError
from stagein.manifests import fields, url_list
from stagein.manifests.context import ReadContext
from stagein.model import Digests, Item, Manifest, ShardSpec
from stagein.sources import join_url
from stagein.sources.urls import LOCAL, WEB, protocol_of, url_parts


def recognises(document: dict[str, Any]) -> bool:
    return "wids_version" in document or "shardlist" in document


def read(document: dict[str, Any], context: ReadContext) -> Manifest:
    if fields.count(document.get("wids_version", 1), "wids_version") != 1:
        raise fields.invalid("wids_version", document["wids_version"], "1")
    shards = list(_shards(document))
    if not shards:
        raise ManifestError("the index has no shards")
    downloads = [_download(entry, base, where, context) for entry, base, where in shards]
    listed = url_list.as_manifest(downloads, context.base_url, context)
    fields.require_distinct(download.path for download in downloads)  # a URL list may repeat one
    items = tuple(
        _item(item, entry, where)
        for item, (entry, _, where) in zip(listed.items, shards, strict=True)
    )
    samples = sum(item.shard.samples or 0 for item in items if item.shard)
    is_beside = all(d.urls == (join_url(context.base_url, d.path),) for d in downloads)
    data_urls = context.data_urls if is_beside else listed.data_urls
    return Manifest("wids", context.host, context.created, items, data_urls, samples)


def _shards(document: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Each entry, with its `base` and its place. Like wids, it heeds only a data set's `base`."""
    lists = [(document.get("shardlist", []), "", "shardlist")]
    for number, value in enumerate(fields.sequence(document.get("datasets", []), "datasets")):
        where = f"datasets[{number}]"
        if "source_url" in fields.mapping(value, where):
            raise ManifestError(f"{where} refers to another index. Stage that one by itself")
        base = fields.text(value.get("base") or "", f"{where}.base")
        lists.append((value.get("shardlist"), base, f"{where}.shardlist"))
    for entries, base, where in lists:
        for number, entry in enumerate(fields.sequence(entries, where)):
            yield fields.mapping(entry, f"{where}[{number}]"), base, f"{where}[{number}]"


def _download(
    entry: dict[str, Any], base: str, where: str, context: ReadContext
) -> url_list.Download:
    """A relative URL keeps its folders. Any other is staged under its last name."""
    url = fields.text(entry.get("url"), f"{where}.url")
    digests: Digests = ()
    if entry.get("md5sum") is not None:
        digests = (("md5", fields.digest(entry["md5sum"], f"{where}.md5sum", "md5", 32)),)
    if url_list.recognises(url):
        url = _resolved(url, where, context)
        path = fields.path(url_list.file_name(url, where), f"{where}.url")
        return url_list.Download(where, path, (url,), digests)
    is_absolute = url_list.recognises(base)
    folder = _resolved(base, where, context) if is_absolute else context.base_url
    name, _, query = url.partition("?") if protocol_of(folder) in WEB else (url, "", "")
    path = fields.path(name if is_absolute or not name else f"{base or '.'}/{name}", f"{where}.url")
    url = join_url(folder, path)
    if query:  # its own signature, in place of the index's
        url = f"{url.partition('?')[0]}?{query}"
    return url_list.Download(where, path, (url,), digests)


def _resolved(url: str, where: str, context: ReadContext) -> str:
    """A path from the root lies on the index's own host."""
    if url.startswith("/") and protocol_of(context.base_url) != LOCAL:
        root, _, suffix = url_parts(context.base_url)
        url = join_url(root + suffix, url)
    return url_list.permitted(url, where, context.base_url)


def _item(item: Item, entry: dict[str, Any], where: str) -> Item:
    size = entry.get("filesize")
    size = None if size is None else fields.count(size, f"{where}.filesize")
    spec = ShardSpec("webdataset", fields.count(entry.get("nsamples"), f"{where}.nsamples"))
    return replace(item, objects=(replace(item.objects[0], size=size),), shard=spec)
