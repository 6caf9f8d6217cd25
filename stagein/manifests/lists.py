"""Finds checksum lists, URL lists, catalogs and wids indexes: in a given file, or in a folder."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, Literal

from stagein.destination.receipt import Origin
from stagein.errors import ManifestError, SourceError, SourceUnavailable
from stagein.manifests import checksums, indexed, kinds, text, url_list
from stagein.manifests.context import ReadContext
from stagein.manifests.found import Found, only_one, parsed, read_document, streamed, whole
from stagein.model import STATE_FOLDER, Manifest, SourceObject
from stagein.runtime.threads import parallel_map
from stagein.shards.files import LENGTHS_ENDING, TAR_ENDINGS, WIDS_INDEX
from stagein.sources import Source
from stagein.sources.base import STAT_THREADS
from stagein.sources.failures import Denied
from stagein.spool import Keys, Subset
from stagein.units import counted

USUAL_NAMES = (*checksums.USUAL_NAMES, WIDS_INDEX)
HEAD_BYTES = 64 << 10
_OTHER_SHARDS = (*TAR_ENDINGS, LENGTHS_ENDING, ".parquet")
_LINES_TRIED = 20  # so that a list under a title is told what is wrong with its line 1
_log = logging.getLogger(__name__)


def kind_of(content: bytes, name: str) -> Literal["urls", "checksums"] | None:
    """Tells a list by its head, or else by its name. None for JSON, and for what is no list."""
    head = content[:HEAD_BYTES].decode(json.detect_encoding(content), "ignore")
    if text.has_object(head):
        return None
    lines = (line for line in head.splitlines() if line.strip()[:1] not in ("", "#"))
    for line in islice(lines, _LINES_TRIED):
        if url_list.recognises(line):
            return "urls"
        if checksums.recognises(line):
            return "checksums"
    return "checksums" if checksums.has_list_name(name) else None


def reader_for(chunks: Iterator[bytes], name: str) -> Callable[[ReadContext], Manifest]:
    """Parses a file of any kind, which its first chunk tells."""
    head = next(chunks, b"")
    kind, chunks = kind_of(head, name), chain([head], chunks)
    if kind == "checksums":
        return partial(checksums.read, {name: checksums.parse(chunks, name)})
    if kind == "urls":
        return partial(url_list.read, whole(chunks), name)
    return partial(kinds.read, text.read(chunks))


def with_usual_names(source: Source) -> list[SourceObject]:
    """Stands in for the listing of a folder that cannot be listed."""
    return list(_present(source, USUAL_NAMES).values())


def warn_of_others(source: Source, index: str) -> None:
    """A folder's MDS index counts before any list, which may name or prove more than it does."""
    found = _present(source, ("SHA256SUMS", "MD5SUMS", WIDS_INDEX, *indexed.CATALOGS))
    for name in sorted(found.keys() - {WIDS_INDEX, *indexed.CATALOGS}):
        _log.warning(
            "%s is not checked, since the MDS %s beside it counts first. To stage and prove all "
            "that it lists, give %s as SOURCE.",
            name,
            index,
            source.subject(name),
        )
    others = [WIDS_INDEX] if WIDS_INDEX in found else []
    if not others and (catalog := next(filter(None, map(found.get, indexed.CATALOGS)), None)):
        with suppress(ManifestError):
            items = parsed(source, catalog, indexed.parse)
            others = [item.path for item in items if item.path.endswith(_OTHER_SHARDS)]
    if others:
        _log.warning(
            "Only the MDS shards of %s are staged, and the folder has others: see %s. "
            "--no-manifest stages all.",
            index,
            others[0],
        )


def _present(source: Source, names: Sequence[str]) -> dict[str, SourceObject]:
    try:
        return source.stat(names)
    except Denied as denial:  # as many servers do for what is not there
        return denial.found or {}
    except SourceUnavailable:
        raise
    except SourceError:
        return {}


def in_folder(
    url: str, source: Source, listing: Sequence[SourceObject], indexes: dict[str, dict[str, Any]]
) -> Found | None:
    """The lists of the whole folder, its catalog, its wids index, or the lists of single files."""
    if of_all := _named(listing, checksums.FOLDER_LIST.fullmatch):
        return _checksum_lists(url, source, of_all)
    catalogs = _present(source, indexed.CATALOGS)
    if catalog := next((catalogs[name] for name in indexed.CATALOGS if name in catalogs), None):
        read = partial(indexed.read, parsed(source, catalog, indexed.parse, indexed.ADVICE), source)
        files = _named(source.list(recursive=True) or (), bool)
        return _warning_of(Found(url, source, catalog.name, read), files)
    if usual := _named(listing, WIDS_INDEX.__eq__):
        indexes = {WIDS_INDEX: read_document(source, usual[0])}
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
    def parse(stored: SourceObject) -> Sequence[checksums.Checksum]:
        return streamed(source, stored, partial(checksums.parse, list_path=stored.name))[0]

    names = [stored.name for stored in files]
    entries = dict(zip(names, parallel_map(parse, files, STAT_THREADS), strict=True))
    return Found(url, source, "" if names[1:] else names[0], partial(checksums.read, entries))


def _warning_of(found: Found, files: Sequence[SourceObject]) -> Found:
    """Adds a warning of those of `files` that the manifest leaves out."""

    def read(context: ReadContext) -> Manifest:
        manifest = found.read(context)
        paths = Keys(item.path for item in manifest.items)
        if unlisted := Subset.where(files, lambda stored: stored.name not in paths):
            _log.warning(
                "Not staged, as no list names them: %s, such as %s. --no-manifest stages all.",
                counted(len(unlisted), "file"),
                unlisted[0].name,
            )
        return manifest

    return replace(found, read=read)


def _named(
    listing: Sequence[SourceObject], accepts: Callable[[str], object]
) -> Sequence[SourceObject]:
    """Those whose last name it accepts, less hidden files and stagein's own."""

    def counts(stored: SourceObject) -> object:
        *folders, name = stored.name.split("/")
        return not name.startswith(".") and accepts(name) and STATE_FOLDER not in folders

    return Subset.where(listing, counts)
