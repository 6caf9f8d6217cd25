"""Tells a manifest's kind from its content, and has that kind's reader read it."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto
from operator import itemgetter
from typing import Any

from stagein.decoding import decode_head
from stagein.errors import ManifestError
from stagein.manifests import datacomp, fields, mds, transfer, webdataset, wids
from stagein.manifests.context import ReadContext
from stagein.manifests.created import created_from, normalise
from stagein.model import Manifest
from stagein.spool import PAGE_VALUES, batched, sorted_spool

Reader = Callable[[dict[str, Any], ReadContext], Manifest]
_KINDS = (datacomp, webdataset, mds, transfer, wids)
HEAD_BYTES = 4096
_FIRST_VALUE = re.compile(r'\A\s*\[\s*[\[\]{"\d]|^[^\S\n]*\{', re.MULTILINE)
# What a manifest may begin with, before the keys that tell its kind.
_LEADING_KEYS = {"host", "shards", "source_repo", "groups", "dropped_source_shards", "num_shards"}


class Authorship(Enum):
    OURS = auto()
    FOREIGN = auto()
    UNCLEAR = auto()  # it is not JSON, or ends before anything tells


def reader_for(document: dict[str, Any]) -> Reader | None:
    return next((kind.read for kind in _KINDS if kind.recognises(document)), None)


def is_manifest(document: dict[str, Any]) -> bool:
    """Whether it is meant as one. Other programs too write a `files` or a `total_examples`."""
    files = document.get("files")
    entries = (entry for _, entry in files.items()) if isinstance(files, Mapping) else ()
    return reader_for(document) is not None and (
        (isinstance(files, Mapping) and not files)
        or reader_for(document) is wids.read
        or not {"host", "joins", "shards", "shards_info", "source_repo"}.isdisjoint(document)
        or any(isinstance(entry, dict) and {"bytes", "sha256"} & set(entry) for entry in entries)
    )


def authorship(head: bytes, size: int) -> Authorship:
    """Tells a manifest, even a damaged one, from another JSON file of `size` bytes by its head."""
    from pydantic_core import from_json

    text = decode_head(head).replace("\xa0", " ")
    if not (first := _FIRST_VALUE.search(text)):
        return Authorship.UNCLEAR
    text = text[first.start() :].lstrip()
    if text.startswith("["):
        return Authorship.FOREIGN
    try:
        is_ours = is_manifest(json.JSONDecoder().raw_decode(text)[0])
    except (ValueError, RecursionError):
        try:
            so_far = from_json(text, allow_partial=True)
        except ValueError:
            return Authorship.UNCLEAR
        is_ours = is_manifest(so_far) or not _LEADING_KEYS.isdisjoint(so_far)
        if not is_ours and size <= len(head):
            return Authorship.UNCLEAR
    return Authorship.OURS if is_ours else Authorship.FOREIGN


def read(document: dict[str, Any], context: ReadContext) -> Manifest:
    """Reads a manifest of any kind. With no `created` anywhere, its own digest serves as one."""
    reader = reader_for(document)
    if reader is None:
        raise ManifestError(
            "it is JSON, but has neither `files` (a transfer manifest), `shards` (MDS or "
            "WebDataset), `shardlist` (wids) nor `shards_info` (DataComp)"
        )
    host, created = _label(document, "host"), normalise(_label(document, "created"))
    if not (fallback := created or context.created):
        fallback = created_from(_canonical(document))
    manifest = reader(document, replace(context, host=host or context.host, created=fallback))
    fields.require_distinct(item.path for item in manifest.items)
    return replace(manifest, host=host or manifest.host, created=created or manifest.created)


def _canonical(document: dict[str, Any]) -> Iterator[str]:
    """`json.dumps(document, sort_keys=True)`, in pieces."""
    for number, (key, value) in enumerate(sorted(document.items())):
        yield f"{', ' if number else '{'}{json.dumps(key)}: "
        if key == "files" and isinstance(value, Mapping) and value:
            runs = batched(sorted_spool(value.items(), itemgetter(0)), PAGE_VALUES)
            for count, run in enumerate(runs):
                yield (", " if count else "{") + json.dumps(dict(run), sort_keys=True)[1:-1]
            yield "}"
        else:
            yield json.dumps(value, sort_keys=True)
    yield "}"


def _label(document: dict[str, Any], key: str) -> str:
    value = document.get(key)
    if isinstance(value, dict | list):
        raise fields.invalid(key, value, "text")
    return "" if value is None else str(value).strip().encode(errors="replace").decode()
