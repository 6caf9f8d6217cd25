"""A WebDataset subset: tars with stated counts, from a copy or rebuilt from their repository."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple
from urllib.parse import quote

from stagein.errors import ManifestError
from stagein.manifests import fields
from stagein.manifests.context import ReadContext, names_at
from stagein.model import Copy, CutSamples, Item, Manifest, ShardSpec, SourceObject
from stagein.sources.base import Source

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class _Shard(NamedTuple):
    file: str
    pairs: int
    group: str | None
    source_file: str
    partial: bool
    source_pairs: int | None


def recognises(document: dict[str, Any]) -> bool:
    shards = document.get("shards")
    return "num_pairs" in document or (
        isinstance(shards, list)
        and any(
            isinstance(entry, dict) and {"pairs", "source_file"} & set(entry) for entry in shards
        )
    )


def read(document: dict[str, Any], context: ReadContext) -> Manifest:
    groups = fields.mapping(document.get("groups") or {}, "groups")
    listed = fields.sequence(document.get("shards"), "shards")
    if not listed:
        raise ManifestError("the manifest has no shards")
    shards = [_shard(entry, f"shards[{number}]", groups) for number, entry in enumerate(listed)]
    fields.require_distinct(shard.file for shard in shards)
    _check_totals(shards, document, "num_", "")
    for name, totals in groups.items():
        members = [shard for shard in shards if shard.group == name]
        _check_totals(members, fields.mapping(totals, f"groups.{name}"), "", f"groups.{name}.")
    _check_dropped(shards, document.get("dropped_source_shards") or [])

    repository, revision = _origin(document)
    urls, rebuilt = context.data_urls, set[str]()
    if context.open_source:
        present = _present(shards, context.open_source(urls))
        if not present and repository and not context.mirrors:
            urls = (f"hf://datasets/{repository}@{quote(revision or 'main', safe='')}",)
            present = {shard.source_file for shard in shards}
        rebuilt = {s.file for s in shards if s.file not in present and s.source_file in present}
    return Manifest(
        "webdataset",
        host=repository or context.host,
        created=revision or context.created,
        items=tuple(_item(shard, shard.file in rebuilt) for shard in shards),
        data_urls=urls,
        samples=sum(shard.pairs for shard in shards),
    )


def _shard(value: Any, where: str, groups: Collection[str]) -> _Shard:
    entry = fields.mapping(value, where)
    file = fields.path(entry.get("file"), f"{where}.file")
    pairs = fields.count(entry.get("pairs"), f"{file}: pairs")
    mode = entry.get("mode", "full")
    if mode not in ("full", "partial"):
        raise fields.invalid(f"{file}: mode", mode, "full or partial")
    whole = None
    if entry.get("source_pairs") is not None:
        whole = fields.count(entry["source_pairs"], f"{file}: source_pairs")
        if whole < pairs or (mode == "full" and whole != pairs):
            raise ManifestError(
                f"{file} is {mode} with {pairs:,} pairs, but its source has {whole:,}"
            )
    source_file = fields.path(entry.get("source_file", file), f"{file}: source_file")
    names = (file, file.rpartition("/")[2])
    matching = [group for group in groups if any(name.startswith(group) for name in names)]
    return _Shard(
        file, pairs, max(matching, key=len, default=None), source_file, mode == "partial", whole
    )


def _check_totals(shards: list[_Shard], stated: dict[str, Any], prefix: str, where: str) -> None:
    for noun, total in (("shards", len(shards)), ("pairs", sum(shard.pairs for shard in shards))):
        key = prefix + noun
        if key in stated and (number := fields.count(stated[key], where + key)) != total:
            raise ManifestError(f"{where}{key} is {number:,}, but its shards add up to {total:,}")


def _check_dropped(shards: list[_Shard], listed: Any) -> None:
    where = "dropped_source_shards"
    dropped = {fields.path(name, where) for name in fields.sequence(listed, where)}
    for shard in shards:
        if shard.source_file in dropped:
            raise ManifestError(f"{shard.file} comes from {shard.source_file}, which is in {where}")


def _origin(document: dict[str, Any]) -> tuple[str, str]:
    repository = fields.text(document.get("source_repo") or "", "source_repo").strip()
    if repository and not _REPOSITORY.fullmatch(repository):
        raise fields.invalid("source_repo", repository, "a Hub data set's name, like owner/name")
    revision = fields.text(document.get("source_revision") or "", "source_revision").strip()
    if not revision.isprintable():
        raise fields.invalid("source_revision", revision, "a commit, a branch or a tag")
    return repository, revision


def _present(shards: list[_Shard], source: Source) -> set[str]:
    """Enough of the names at the source to tell a copy from the upstream, and both from neither."""

    def stat(chosen: list[_Shard]) -> set[str]:
        names = (name for shard in chosen for name in (shard.file, shard.source_file))
        return names_at(source, list(dict.fromkeys(names)))

    renamed = [shard for shard in shards if shard.file != shard.source_file]
    return stat([shards[0], *renamed]) or stat(shards)


def _item(shard: _Shard, rebuilt: bool) -> Item:
    sink: Copy | CutSamples = Copy()
    if shard.partial and rebuilt:
        sink = CutSamples(shard.pairs, shard.source_pairs)
    elif shard.partial and shard.file == shard.source_file:
        sink = CutSamples(shard.pairs)  # the name does not tell whether it has been cut already
    stored = SourceObject(shard.source_file if rebuilt else shard.file)
    return Item(
        shard.file, (stored,), sink, shard=ShardSpec("webdataset", shard.pairs, shard.group)
    )
