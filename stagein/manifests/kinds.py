"""Tells a manifest's kind from its content, and has that kind's reader read it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stagein.errors import ManifestError
from stagein.manifests import datacomp, fields, mds, transfer, webdataset
from stagein.manifests.context import ReadContext
from stagein.manifests.created import normalise
from stagein.model import Manifest

Reader = Callable[[dict[str, Any], ReadContext], Manifest]
_KINDS = (datacomp, webdataset, mds, transfer)


def reader_for(document: dict[str, Any]) -> Reader | None:
    return next((kind.read for kind in _KINDS if kind.recognises(document)), None)


def is_manifest(document: dict[str, Any]) -> bool:
    """Whether it is meant as one. Other programs too write a `files` or a `total_examples`."""
    files = document.get("files")
    entries = files.values() if isinstance(files, dict) else ()
    return reader_for(document) is not None and (
        files == {}
        or not {"host", "joins", "shards", "shards_info", "source_repo"}.isdisjoint(document)
        or any(isinstance(entry, dict) and {"bytes", "sha256"} & set(entry) for entry in entries)
    )


def read(document: dict[str, Any], context: ReadContext) -> Manifest:
    """Reads a manifest of any kind. With no `created` anywhere, its own digest serves as one."""
    reader = reader_for(document)
    if reader is None:
        raise ManifestError(
            "it is JSON, but has neither `files` (a transfer manifest), `shards` (MDS or "
            "WebDataset) nor `shards_info` (DataComp)"
        )
    host, created = _label(document, "host"), normalise(_label(document, "created"))
    fallback = created or context.created or _digest(document)
    manifest = reader(document, replace(context, host=host or context.host, created=fallback))
    fields.require_distinct(item.path for item in manifest.items)
    return replace(manifest, host=host or manifest.host, created=created or manifest.created)


def _label(document: dict[str, Any], key: str) -> str:
    value = document.get(key)
    if isinstance(value, dict | list):
        raise fields.invalid(key, value, "text")
    return "" if value is None else str(value).strip().encode(errors="replace").decode()


def _digest(document: dict[str, Any]) -> str:
    return (
        "sha256:" + hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]
    )
