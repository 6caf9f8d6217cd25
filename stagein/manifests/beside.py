"""What else a manifest's folder holds: checksum lists, and files that may be left out."""

import posixpath
import shlex
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from stagein.errors import HashMismatch, ManifestError, SourceError, SourceUnavailable
from stagein.formats.names import folder_of, name_of
from stagein.formats.webdataset.indexes import WIDS_INDEX
from stagein.hashing import Checksums
from stagein.manifest_kinds import traits_of
from stagein.manifests import checksums, fields, indexed, lists
from stagein.manifests.checksums import Checksum
from stagein.manifests.found import parsed, read_document, streamed
from stagein.manifests.source_indexes import read_indexes
from stagein.model import Copy, Item, Manifest, SourceObject
from stagein.runtime.threads import parallel_map
from stagein.sources import ReadPolicy, Source, open_source
from stagein.sources.base import STAT_THREADS
from stagein.spool import Keys, Spool, Subset

_MOST_SIDECAR_BYTES = 64 << 20


class Place(NamedTuple):
    """Where a manifest was found."""

    folder_url: str  # it may hold secrets
    names: Sequence[str]  # of its file, or of the checksum lists that it is made of
    is_source: bool  # SOURCE names that file, and not its folder


class Listed(NamedTuple):
    """A line of a checksum list that is not the manifest."""

    path: str
    algorithm: str
    digest: str
    list_path: str
    is_of_result: bool = False  # the list is an item, so its paths are those in DEST


class Beside(NamedTuple):
    files: Sequence[SourceObject] = ()  # those of the folder, as far as they can be known
    listed: Sequence[Listed] = ()
    is_listable: bool = True


def look_beside(
    manifest: Manifest,
    place: Place,
    policy: ReadPolicy,
    is_used: Callable[[str], bool],
    alone: bool,
) -> Beside:
    """Reads each list that `is_used`. With `alone`, none that the manifest names."""
    if not _looks_beside(manifest, place):
        return Beside()
    traits = traits_of(manifest.kind)
    own = _lists_among(manifest.items) if traits.hashes_every_file else ()
    done = Keys([*place.names, *(item.path for item in own)])
    with closing(open_source([place.folder_url], policy)) as source:
        files = _listing(manifest, place, source)
        is_listable = files is not None or traits.names_folders
        files = _usual_files(manifest, source) if files is None else files
        if manifest.listing and not traits.names_every_file:  # what its reader has come across
            files = Spool(chain(files, manifest.listing))
        due = Subset.where(files, lambda s: _is_list(s) and s.name not in done and is_used(s.name))
        listed = Spool[Listed]()
        for lines in parallel_map(partial(_read_list, source), due, STAT_THREADS):
            listed.extend(lines)
        if traits.states_shards:
            listed.extend(_catalogued(source, is_used))
        if not (traits.is_made_of_sums or manifest.stated_version):
            _require_own_hash(source, place, listed)
    if not alone and (own := [item for item in own if is_used(item.path)]):
        listed.extend(_read_items(own, manifest, policy))
    return Beside(files, listed, is_listable)


def _looks_beside(manifest: Manifest, place: Place) -> bool:
    return {
        "always": True,
        "unless named": not place.is_source,
        "if the data is there": manifest.data_urls == (place.folder_url,),
        "never": False,
    }[traits_of(manifest.kind).looks_beside]


def _listing(manifest: Manifest, place: Place, source: Source) -> Sequence[SourceObject] | None:
    """None if it cannot be had, or would be a long way to little."""
    if (traits := traits_of(manifest.kind)).names_every_file:
        return manifest.listing
    is_apart = place.is_source and manifest.data_urls != (place.folder_url,)
    if is_apart or not traits.lists_beside:
        return None
    for recursive in (True, False):  # a folder in it may be closed, as lost+found is
        try:
            return source.list(recursive=recursive)
        except SourceUnavailable:
            raise
        except SourceError:
            continue
    return None


def _usual_files(manifest: Manifest, source: Source) -> Sequence[SourceObject]:
    if traits_of(manifest.kind).is_made_of_sums:  # the other names were tried when it was found
        return list(lists.present(source, [WIDS_INDEX]).values())
    return lists.with_usual_names(source)


def _is_list(stored: SourceObject) -> bool:
    name = name_of(stored.name)
    if name.startswith(".") or not (name == WIDS_INDEX or checksums.has_list_name(name)):
        return False
    return (stored.size or 0) <= _MOST_SIDECAR_BYTES or bool(checksums.FOLDER_LIST.fullmatch(name))


def _read_list(source: Source, stored: SourceObject) -> Sequence[Listed]:
    with suppress(ManifestError):
        if name_of(stored.name) == WIDS_INDEX:
            return Spool(_md5sums(read_document(source, stored), stored.name))
        lines, _ = streamed(source, stored, partial(checksums.usable_lines, list_path=stored.name))
        return Spool(_as_listed(lines, stored.name))
    return ()


def _md5sums(index: Mapping[str, Any], path: str) -> Iterator[Listed]:
    for entry in fields.sequence(index.get("shardlist"), "shardlist"):
        match entry:
            case {"url": str(url), "md5sum": str(md5)}:
                tar = posixpath.normpath(posixpath.join(folder_of(path), url))
                yield Listed(tar, "md5", fields.digest(md5, "md5sum", "md5", 32), path)


def _lists_among(items: Sequence[Item]) -> Sequence[Item]:
    return Subset.where(
        items, lambda i: checksums.FOLDER_LIST.fullmatch(name_of(i.path)) and i.sink == Copy()
    )


def _read_items(items: Sequence[Item], manifest: Manifest, policy: ReadPolicy) -> Iterator[Listed]:
    """Each item has its hash already, so one that only a peer still has can do without these."""
    with suppress(SourceError), closing(open_source(manifest.data_urls, policy)) as source:
        for path, content in read_indexes(source, items).items():
            yield from _as_listed(checksums.usable_lines([content], path), path, is_of_result=True)


def _as_listed(
    lines: Sequence[Checksum], path: str, is_of_result: bool = False
) -> Iterator[Listed]:
    # `sha256sum * > SHA256SUMS` names the list itself, and perhaps an older one of another hash.
    named = (line for line in lines if not checksums.FOLDER_LIST.fullmatch(name_of(line.path)))
    return (Listed(*line[:3], path, is_of_result) for line in named)


def _catalogued(source: Source, is_used: Callable[[str], bool]) -> Iterator[Listed]:
    """The hashes that `stagein index` took."""
    if (catalog := lists.catalog_in(source)) and is_used(catalog.name):
        with suppress(ManifestError):
            for item in parsed(source, catalog, partial(indexed.parse, only_found=True)):
                if item.sha256:
                    yield Listed(item.path, "sha256", item.sha256, catalog.name)


def _require_own_hash(source: Source, place: Place, listed: Sequence[Listed]) -> None:
    """The manifest's own file may be in a list too."""
    lines = [line for line in listed if line.path in place.names]
    if not (stored := lines and source.stat([lines[0].path]).get(lines[0].path)):
        return

    def digests(chunks: Iterator[bytes]) -> dict[str, str]:
        hashes = Checksums({line.algorithm for line in lines})
        deque(hashes.tee(chunks), maxlen=0)
        return hashes.digests()

    found, _ = streamed(source, stored, digests)
    for line in lines:
        if found[line.algorithm] != line.digest:
            raise disagreement(line, f"{line.path} has {line.algorithm} {found[line.algorithm]}")


def disagreement(line: Listed, other: str) -> HashMismatch:
    return HashMismatch(
        f"{other}, but {line.list_path} says {line.digest}. Mend the source. If it is the list "
        f"that is out of date, add --exclude {shlex.quote(line.list_path)}. Nothing was changed."
    )
