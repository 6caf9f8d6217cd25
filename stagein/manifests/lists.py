"""Finds checksum lists, URL lists, catalogs and wids indexes: in a given file, or in a folder."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, Literal

from stagein.decoding import decode_head
from stagein.destination.receipt import Origin
from stagein.errors import SourceError, SourceUnavailable
from stagein.formats.webdataset.indexes import WIDS_INDEX
from stagein.manifest_kinds import traits_of
from stagein.manifests import checksums, indexed, kinds, text, url_list
from stagein.manifests.context import ReadContext
from stagein.manifests.found import Found, only_one, parsed, read_document, streamed, whole
from stagein.model import STATE_FOLDER, Kind, Manifest, SourceObject
from stagein.runtime.threads import parallel_map
from stagein.sources import Source
from stagein.sources.base import STAT_THREADS
from stagein.sources.failures import Denied
from stagein.spool import Subset

USUAL_NAMES = (*checksums.USUAL_NAMES, WIDS_INDEX)
HEAD_BYTES = 64 << 10
_LINES_TRIED = 20  # so that a list under a title is told what is wrong with its line 1


def kind_of(content: bytes, name: str) -> Literal["urls", "checksums"] | None:
    """Tells a list by its head, or else by its name. None for JSON, and for what is no list."""
    head = decode_head(content[:HEAD_BYTES])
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
    return list(present(source, USUAL_NAMES).values())


def catalog_in(source: Source) -> SourceObject | None:
    catalogs = present(source, indexed.CATALOGS)
    return next((catalogs[name] for name in indexed.CATALOGS if name in catalogs), None)


def present(source: Source, names: Sequence[str]) -> dict[str, SourceObject]:
    """Those of the names that are known to be there."""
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
    if catalog := catalog_in(source):
        read = partial(indexed.read, parsed(source, catalog, indexed.parse, indexed.ADVICE), source)
        return Found(url, source, catalog.name, read)
    if usual := _named(listing, WIDS_INDEX.__eq__):
        indexes = {WIDS_INDEX: read_document(source, usual[0])}
    if found := only_one(url, source, indexes):
        return found
    if not _named(listing, checksums.SIDECAR.fullmatch):
        return None
    listing = source.list(recursive=True) or listing
    return _checksum_lists(url, source, _named(listing, checksums.SIDECAR.fullmatch))


def is_fallback(kind: Kind, shown_source: str, staged: Origin) -> bool:
    is_lesser = traits_of(kind).rank < traits_of(staged.kind).rank
    return is_lesser and shown_source == staged.source and not staged.no_manifest


def require_no_fallback(new: Origin, staged: Origin) -> None:
    """Refuses a list that shows only since the folder's manifest has gone, as during an upload."""
    if is_fallback(new.kind, new.source, staged):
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
    read = partial(checksums.read, entries)
    return Found(url, source, "" if names[1:] else names[0], read, lists=names)


def _named(
    listing: Sequence[SourceObject], accepts: Callable[[str], object]
) -> Sequence[SourceObject]:
    """Those whose last name it accepts, less hidden files and stagein's own."""

    def counts(stored: SourceObject) -> object:
        *folders, name = stored.name.split("/")
        return not name.startswith(".") and accepts(name) and STATE_FOLDER not in folders

    return Subset.where(listing, counts)
