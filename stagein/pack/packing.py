"""The sequence of a pack: lay out, withdraw the old manifest, upload, write the manifest."""

import json
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from stagein.errors import DestinationError, ManifestError, SourceError, UsageError, bullets
from stagein.manifests.text import require_few_values, require_size
from stagein.pack.layout import MANIFEST, Bundle, lay_out
from stagein.pack.log import LogEntry, open_log
from stagein.pack.store import Store, open_store
from stagein.pack.tree import changed, top_names
from stagein.pack.upload import upload
from stagein.paths import printable
from stagein.progress import Progress
from stagein.sources import redact

DEFAULT_PART_BYTES = 4 << 30  # a stopped run loses the parts under way


@dataclass(frozen=True)
class PackResult:
    url: str
    host: str
    created: str
    objects: int
    size: int
    bytes_written: int


def pack(
    folder: str,
    out: str,
    progress: Progress,
    *,
    part_bytes: int = DEFAULT_PART_BYTES,
    tarred: Sequence[str] = (),
    overwrite: bool = False,
) -> PackResult:
    if part_bytes < 1:
        raise UsageError("--part-bytes must be at least 1. Write it like 500M or 4GiB.")
    store = open_store(out)
    root = _packed_folder(folder, store)
    progress.start("list")
    bundles = lay_out(root, tarred, part_bytes)
    if not top_names(root):
        raise UsageError(f"{printable(str(root))} is empty. Give the folder that holds the data.")
    with open_log(store.url) as log:
        sizes = {name: size for one in bundles for name, size in one.objects.items()}
        _require_within_limits(bundles, sizes, part_bytes)
        tags = store.tags()
        foreign = [name for name in (MANIFEST, *sizes) if name in tags and name not in log.objects]
        if foreign and not overwrite:
            raise DestinationError(
                f"{store.url} holds objects that were not packed from this machine. "
                f"Choose another OUT, or replace them with --overwrite:{bullets(foreign)}"
            )
        made_from = {name: one.made_from for one in bundles for name in one.objects}
        missing = {name for name in sizes if not log.has(name, made_from[name], tags.get(name))}
        log.add(map(LogEntry, [MANIFEST, *missing]))
        previous = _previous_manifest(store) if MANIFEST in tags else {}
        unneeded = [
            name
            for name, written in log.objects.items()
            if name not in sizes and written.tag == tags.get(name)
        ]
        if (missing or unneeded) and MANIFEST in tags:
            store.remove(MANIFEST)  # it must never describe objects that are being replaced
        for name in unneeded:
            store.remove(name)
        upload(root, bundles, missing, store, log, progress)

        progress.start("look for changes")
        _require_unchanged(root, bundles, lay_out(root, tarred, part_bytes))
        content = _describe(bundles, sizes, part_bytes, log.objects.__getitem__)
        manifest = _with_version(content, previous)
        if missing or unneeded or manifest != previous:
            store.publish(MANIFEST, _as_text(manifest).encode())
        log.keep_only([MANIFEST, *sizes])
    written = sum(sizes[name] for name in missing)
    host, created = manifest["host"], manifest["created"]
    return PackResult(store.url, host, created, len(sizes), sum(sizes.values()), written)


def _packed_folder(folder: str, store: Store) -> Path:
    root, shown = Path(os.path.realpath(folder)), printable(redact(folder))
    if not folder or not os.path.isdir(root):
        raise SourceError(f"{shown!r} is not a folder on this machine. Check the path.")
    if store.folder and (store.folder.is_relative_to(root) or root.is_relative_to(store.folder)):
        raise UsageError(f"{shown} and {store.url} overlap. Choose an OUT beside the data.")
    return root


def _require_within_limits(bundles: list[Bundle], sizes: dict[str, int], part_bytes: int) -> None:
    """Refuses, before the first byte, a pack whose manifest `sync` would refuse."""
    blank = LogEntry("", sha256="0" * 64, sha256_so_far="0" * 64)
    text = _as_text(_with_version(_describe(bundles, sizes, part_bytes, lambda _: blank), {}))
    try:
        require_size(len(text))
        require_few_values(text)
    except ManifestError as error:
        raise ManifestError(
            f"The manifest of {len(sizes):,} objects would be too large: {error}. "
            "Pack folders of small files with --tar."
        ) from None


def _as_text(manifest: dict[str, Any]) -> str:
    return f"{json.dumps(manifest, indent=1, sort_keys=True)}\n"


def _require_unchanged(root: Path, before: list[Bundle], after: list[Bundle]) -> None:
    """Raises if a file has changed after its turn, since the pack would mix two versions."""
    then, now = ({(one.origin, one.stamp) for one in bundles} for bundles in (before, after))
    if differences := then ^ now:
        raise changed(root, max(differences)[0])


def _previous_manifest(store: Store) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(store.read(MANIFEST)), dict):
            return document
    return {}


def _with_version(content: dict[str, Any], previous: dict[str, Any]) -> dict[str, Any]:
    """Adds `host` and `created`. The same data keeps them, so that nodes see nothing new."""
    kept = content | {key: previous.get(key) for key in ("host", "created")}
    if kept == previous:
        return kept
    created = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S")
    return content | {"host": socket.gethostname(), "created": created}


def _describe(
    bundles: list[Bundle], sizes: dict[str, int], part_bytes: int, logged: Callable[[str], LogEntry]
) -> dict[str, Any]:
    files: dict[str, dict[str, Any]] = {
        name: {"bytes": size, "sha256": logged(name).sha256} for name, size in sizes.items()
    }
    joins: dict[str, dict[str, Any]] = {}
    for bundle in bundles:
        if bundle.is_join:
            parts = list(bundle.objects)
            sha256 = logged(parts[-1]).sha256_so_far
            joins[bundle.path] = {"bytes": bundle.size, "parts": parts, "sha256": sha256}
        entry = (joins if bundle.is_join else files)[bundle.path]
        if bundle.is_executable:
            entry["executable"] = True
        if untar := bundle.untar:
            entry["extract_to"] = untar.extract_to or "."
            if untar.top:
                entry["top"] = untar.top
    return {"files": files, "joins": joins, "part_bytes": part_bytes}
