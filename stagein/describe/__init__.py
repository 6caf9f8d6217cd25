"""`stagein manifest`: a transfer manifest for data where it lies. Nothing is copied."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from stagein.describe.digests import sha256_of_each
from stagein.describe.output import ManifestFile
from stagein.errors import ManifestError, UsageError
from stagein.manifests import text
from stagein.manifests.folder import read_folder, require_unchanged
from stagein.model import Item
from stagein.pack.log import open_log
from stagein.paths import matches, printable
from stagein.progress import Tally, current_progress
from stagein.sources import ReadPolicy, redact
from stagein.sources.urls import WEB, protocol_of


@dataclass(frozen=True)
class Description:
    url: str  # of the manifest
    data_url: str | None  # for --from, unless the data is beside the manifest
    host: str
    created: str
    files: int
    size: int
    bytes_read: int


def describe(
    source: str,
    output: str,
    policy: ReadPolicy,
    *,
    exclude: Sequence[str] = (),
    force: bool = False,
    overwrite: bool = False,
) -> Description:
    """Writes the manifest of the folder `source`, unless that changes meanwhile."""
    if protocol_of(source) in WEB:
        raise UsageError(
            f"{redact(source)} is on a web server, which cannot be listed. Run this on the "
            "server's own folder, or on a staged copy."
        )
    file, progress = ManifestFile(output), current_progress()
    previous = file.previous(policy, overwrite)
    progress.start("list")
    folder = read_folder(source, policy)
    [data_url] = folder.data_urls
    own_path = file.path_in(data_url)

    def is_wanted(path: str) -> bool:
        return path != own_path and not matches(path, exclude)

    items = [item for item in folder.items if is_wanted(item.objects[0].name)]
    _require_describable(items, source)
    tally = Tally(progress)
    with open_log(file.url, "manifest") as log:
        if force:
            log.keep_only([])
        hashes = sha256_of_each(items, data_url, policy, log, tally)
        progress.start("look for changes")
        require_unchanged(source, policy, folder, is_wanted)
        document = _document(items, hashes, folder.host, previous.get("created"))
        if document != previous:  # the same data keeps its `created`, so nodes see nothing new
            document["created"] = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S")
            file.write(_as_text(document))
        log.keep_only(hashes)
    size = sum(item.size or 0 for item in items)
    elsewhere = None if own_path == file.name else redact(data_url)
    return Description(
        file.url, elsewhere, folder.host, document["created"], len(items), size, tally.total
    )


def _require_describable(items: Sequence[Item], source: str) -> None:
    """Refuses, before the first byte, what would give a manifest that `sync` cannot use."""
    if not items:
        raise UsageError(f"No file of {redact(source)} is left to describe. Check --exclude.")
    for item in items:
        if (name := item.objects[0].name) != item.path:
            raise UsageError(
                f"A manifest cannot name the object {printable(name)!r}, which is no plain path. "
                "Rename it, or leave it out with --exclude."
            )
    blank = _as_text(_document(items, {item.path: "0" * 64 for item in items}, source, "0" * 19))
    try:
        text.require_size(len(blank))
        text.require_few_values(blank)
    except ManifestError as error:
        raise ManifestError(
            f"The manifest of {len(items):,} files would be too large: {error}. "
            "Describe its subfolders one by one, or use `stagein pack --tar`."
        ) from None


def _document(
    items: Sequence[Item], hashes: Mapping[str, str], host: str, created: object
) -> dict[str, Any]:
    files = {
        item.path: {"bytes": item.size, "sha256": hashes[item.path]}
        | ({"executable": True} if item.executable else {})
        for item in items
    }
    return {"host": host, "created": created, "indexes": True, "files": files}


def _as_text(document: dict[str, Any]) -> str:
    return f"{json.dumps(document, indent=1)}\n"
