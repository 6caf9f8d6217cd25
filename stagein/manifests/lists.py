"""Finds checksum lists, URL lists and wids indexes: in a given file, or in a folder."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from stagein.destination.receipt import Origin
from stagein.errors import SourceError, SourceUnavailable
from stagein.manifests import checksums, text, url_list, wids
from stagein.manifests.context import ReadContext
from stagein.manifests.found import Found, only_one, parsed, read_document
from stagein.model import STATE_FOLDER, Manifest, SourceObject
from stagein.runtime.threads import parallel_map
from stagein.shards.files import TAR_ENDINGS
from stagein.sources import Source
from stagein.sources.base import STAT_THREADS
from stagein.sources.failures import Denied
from stagein.units import counted

USUAL_NAMES = (*checksums.USUAL_NAMES, wids.USUAL_NAME)
_HEAD_BYTES = 64 << 10
_LINES_TRIED = 20  # so that a list under a title is told what is wrong with its line 1
_log = logging.getLogger(__name__)


def reader_for(content: bytes, name: str) -> Callable[[ReadContext], Manifest] | None:
    """Tells a list by its content, or else by its name. None for JSON, and for what is no list."""
    head = content[:_HEAD_BYTES].decode(json.detect_encoding(content), "ignore")
    if text.has_object(head):
        return None
    lines = (line for line in head.splitlines() if line.strip()[:1] not in ("", "#"))
    for line in islice(lines, _LINES_TRIED):
        if url_list.recognises(line):
            return partial(url_list.read, content, name)
        if checksums.recognises(line):
            break
    else:
        if not checksums.has_list_name(name):
            return None
    return partial(checksums.read, {name: checksums.parse(content, name)})


def with_usual_names(source: Source) -> list[SourceObject]:
    """Stands in for the listing of a folder that cannot be listed."""
    try:
        return list(source.stat(USUAL_NAMES).values())
    except Denied as denial:  # as many servers do for what is not there
        return list((denial.found or {}).values())
    except SourceUnavailable:
        raise
    except SourceError:
        return []


def in_folder(
    url: str, source: Source, listing: Sequence[SourceObject], indexes: dict[str, dict[str, Any]]
) -> Found | None:
    """The checksum lists of the whole folder, or its wids index, or the lists of single files."""
    if whole := _named(listing, checksums.FOLDER_LIST.fullmatch):
        return _checksum_lists(url, source, whole)
    if usual := _named(listing, wids.USUAL_NAME.__eq__):
        indexes = {wids.USUAL_NAME: read_document(source, usual[0])}
    if found := only_one(url, source, indexes):
        return _warning_of(found, _named(listing, lambda name: name.endswith(TAR_ENDINGS)))
    if not _named(listing, checksums.SIDECAR.fullmatch):
        return None
    listing = source.list(recursive=True) or listing
    found = _checksum_lists(url, source, _named(listing, checksums.SIDECAR.fullmatch))
    return _warning_of(found, _named(listing, lambda name: not checksums.has_list_name(name)))


def require_no_fallback(new: Origin, staged: Origin) -> None:
    """Refuses a list that shows only since the folder's manifest has gone, as during an upload."""
    is_lesser = new.kind in ("checksums", "wids") and staged.kind not in (new.kind, "wids")
    if is_lesser and new.source == staged.source and not staged.no_manifest:
        raise SourceError(
            f"No manifest is at {new.source} of the kind that was staged ({staged.kind}), only a "
            f"list ({new.kind}). Wait for the upload to end. To stage by that list from now on, "
            "give its own path or URL as SOURCE. Nothing was changed."
        )


def _checksum_lists(url: str, source: Source, files: Sequence[SourceObject]) -> Found:
    def parse(stored: SourceObject) -> list[checksums.Checksum]:
        return parsed(source, stored, lambda content: checksums.parse(content, stored.name))

    names = [stored.name for stored in files]
    entries = dict(zip(names, parallel_map(parse, files, STAT_THREADS), strict=True))
    return Found(url, source, "" if names[1:] else names[0], partial(checksums.read, entries))


def _warning_of(found: Found, files: Sequence[SourceObject]) -> Found:
    """Adds a warning of those of `files` that the manifest leaves out."""

    def read(context: ReadContext) -> Manifest:
        manifest = found.read(context)
        paths = {item.path for item in manifest.items}
        if unlisted := [stored.name for stored in files if stored.name not in paths]:
            _log.warning(
                "Not staged, as no list names them: %s, such as %s. --no-manifest stages all.",
                counted(len(unlisted), "file"),
                unlisted[0],
            )
        return manifest

    return replace(found, read=read)


def _named(listing: Iterable[SourceObject], accepts: Callable[[str], object]) -> list[SourceObject]:
    """Those whose last name it accepts, less hidden files and stagein's own."""
    return [
        stored
        for stored in listing
        if not (name := stored.name.rpartition("/")[2]).startswith(".") and accepts(name)
        if STATE_FOLDER not in stored.name.split("/")
    ]
