"""From SOURCE, a manifest or a folder that holds one, to the manifest."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from stagein.errors import ManifestError, SourceError, SourceUnavailable
from stagein.manifest_kinds import traits_of
from stagein.manifests import checksums, fields, kinds, lists, patterns, text, url_list, wids
from stagein.manifests.beside import Place
from stagein.manifests.context import OpenSource, ReadContext, host_of, names_at
from stagein.manifests.found import (
    FileDigest,
    Found,
    naming,
    only_one,
    read_document,
    read_head,
    streamed,
)
from stagein.manifests.kinds import HEAD_BYTES, Authorship, authorship
from stagein.model import Item, Manifest, SourceObject
from stagein.sources import ReadPolicy, Source, open_source, redact, split_url
from stagein.sources.redaction import host_label
from stagein.sources.urls import WEB, protocol_of

USUAL_NAMES = ("manifest.json", "index.json", "merged_info.json")
MOST_CANDIDATES = 100


def load(
    url: str,
    policy: ReadPolicy,
    mirrors: Sequence[str] = (),
    keep_compressed: bool = False,
    alone: bool = False,
) -> Manifest:
    """Finds and reads the manifest. With `alone`, it looks at nothing that the manifest names."""
    return locate(url, policy, mirrors, keep_compressed, alone)[0]


def locate(
    url: str, policy: ReadPolicy, mirrors: Sequence[str], keep_compressed: bool, alone: bool
) -> tuple[Manifest, Place | None]:
    """`load`, which also tells where the manifest lies. A pattern lies nowhere."""
    with _opener(policy) as open_once:
        if _is_pattern(url, open_once):
            context = ReadContext(url, host_label(url), "", tuple(mirrors))
            return url_list.read_pattern(url, context), None
        found = _find(url, open_once)
        revision = found.source.revision
        context = ReadContext(
            base_url=found.source.pinned_url if revision else found.folder_url,
            host=host_of(found.folder_url, found.source),
            created=revision or "",
            mirrors=tuple(mirrors),
            keep_compressed=keep_compressed,
            open_source=None if alone else open_once,
        )
        with naming(found.source, found.name):
            manifest = found.read(context)
    is_first_place = (found.folder_url, found.name) == _first_place(url)
    traits = traits_of(manifest.kind)
    if is_first_place and traits.is_self_contained and not revision:
        manifest = replace(manifest, source_digest=found.file_digest)
    is_above = traits.names_folders and not mirrors  # its folders may lie one level up
    folder_url = manifest.data_urls[0] if is_above else context.base_url
    return manifest, Place(
        folder_url, found.lists or [found.name], is_source=found.folder_url != url
    )


def is_unchanged(url: str, policy: ReadPolicy, file_digest: FileDigest) -> bool:
    """Whether `load` would read the very bytes that gave a manifest this `source_digest`."""
    folder, name = _first_place(url)
    with closing(open_source([folder], policy)) as source, _noting_refusal([]):
        if (stored := source.stat([name]).get(name)) and stored.size == file_digest[0]:
            return streamed(source, stored, lambda chunks: None)[1] == file_digest
    return False


def _first_place(url: str) -> tuple[str, str]:
    """The folder and name that `_find` tries first, so that no other file can come before it."""
    parent, name = split_url(url)
    return (parent, name) if _has_manifest_name(name) else (url, USUAL_NAMES[0])


def names_a_pattern(url: str, policy: ReadPolicy) -> bool:
    with _opener(policy) as open_once:
        return _is_pattern(url, open_once)


@contextmanager
def _opener(policy: ReadPolicy) -> Iterator[OpenSource]:
    """Opens each source once, and closes them all at the end."""
    with ExitStack() as opened:
        yield cache(lambda urls: opened.enter_context(closing(open_source(urls, policy))))


def digest_of(manifest: Manifest) -> str:
    """A digest of what the manifest says of the data, whatever its spelling."""
    # Receipts store this digest, so the constant stays.
    digest = hashlib.sha256(json.dumps([manifest.samples, "{}"]).encode())
    for item in manifest.items:
        if item.is_hashed and not item.shard:  # the same text, sooner
            digest.update(f'["{item.identity}", null]'.encode())
            continue
        # The identity of an item with no hashes holds the source's tags, which a copy changes.
        content = (
            item.identity if item.is_hashed else [item.path, item.size, *vars(item.sink).values()]
        )
        digest.update(json.dumps([content, item.shard and [*vars(item.shard).values()]]).encode())
    if manifest.wants_indexes or manifest.fitted_indexes:
        digest.update(repr(manifest.fitted_indexes).encode())
    return digest.hexdigest()[:32]


def _listing_as_manifest(repository: Source, context: ReadContext) -> Manifest:
    """A Hub repository needs no manifest, since its listing has the hashes."""
    # Without its tag, a file can also come from a mirror of the repository.
    files = [replace(found, tag=None) for found in repository.list(recursive=True) or ()]
    items = tuple(Item(fields.path(file.name, "a file"), (file,)) for file in files)
    return Manifest("hub", context.host, context.created, items, context.data_urls)


def _find(url: str, open_once: OpenSource) -> Found:
    parent, name = split_url(url)
    # Many servers answer 403 for what is not there, so a refusal counts only if all else fails.
    refusals: list[SourceError] = []

    @cache
    def file() -> SourceObject | None:
        return _stat(open_once((parent,)), name, refusals) if name else None

    looks_like_file = _has_manifest_name(name)
    for as_file in (looks_like_file, not looks_like_file):
        if not as_file:
            if found := _in_folder(url, open_once((url,)), refusals, is_file=file):
                return found
        elif stored := file():
            return _given(parent, open_once((parent,)), stored)
    if refusals:
        raise refusals[0]
    raise SourceError(
        f"No manifest is at {redact(url)}. Give the path or URL of a manifest, or of a folder that "
        f"holds one, such as {', '.join(USUAL_NAMES)} or SHA256SUMS. {_without_manifest(url)}"
    )


def _has_manifest_name(name: str) -> bool:
    return name.lower().endswith((".json", ".txt")) or checksums.has_list_name(name)


def _without_manifest(url: str) -> str:
    """The way to stage a folder that has none."""
    if protocol_of(url) in WEB:
        return (
            "A web server cannot be listed, so --no-manifest is of no use there: name the files in "
            "a URL list, or by a pattern such as 'URL/train-{000..146}.tar'."
        )
    return "To stage the folder as it is, once nothing is writing to it, add --no-manifest."


def _is_pattern(url: str, open_once: OpenSource) -> bool:
    """Whether it has the form of one, and no file or folder is known to have that very name."""
    if not patterns.is_pattern(url):
        return False
    if not patterns.could_be_a_name(url):
        return True
    (parent, name), folder = split_url(url), open_once((url,))
    with _noting_refusal([]):
        if name and names_at(open_once((parent,)), [name]):
            return False
        listing = folder.list(recursive=True)
        return not (
            names_at(folder, USUAL_NAMES + lists.USUAL_NAMES) if listing is None else listing
        )
    return True


def _given(url: str, source: Source, stored: SourceObject) -> Found:
    """A file that SOURCE names, whose content tells its kind."""
    advice = (
        "" if _has_manifest_name(stored.name) else "If it is the data itself, add --no-manifest."
    )
    read, digest = streamed(source, stored, partial(lists.reader_for, name=stored.name), advice)
    return Found(url, source, stored.name, read, digest)


def _in_folder(
    url: str, source: Source, refusals: list[SourceError], is_file: Callable[[], object]
) -> Found | None:
    """A manifest comes before a repository's own listing, and that before any list."""
    passed_over = []
    documents: dict[str, dict[str, Any]] = {}
    for name in USUAL_NAMES:
        if stored := _stat(source, name, refusals):
            document, digest = _unless_foreign(source, stored)
            if document and not _is_wids(document):
                return Found(url, source, name, partial(kinds.read, document), digest)
            passed_over.append(stored)
            documents |= {name: document} if document else {}

    listing = None
    with _noting_refusal(refusals):
        listing = source.list()
    names = (s for s in listing or () if s.name.lower().endswith(".json"))
    others = [stored for stored in names if stored.name not in USUAL_NAMES]
    documents |= dict(_manifests_among(url, source, others[:MOST_CANDIDATES]))
    candidates = {name: document for name, document in documents.items() if not _is_wids(document)}
    if (found := only_one(url, source, candidates)) and len(others) <= MOST_CANDIDATES:
        return found
    if not refusals and source.revision and source.list(recursive=True):
        return Found(url, source, "", partial(_listing_as_manifest, source))

    if listing is None and not is_file():
        listing = lists.with_usual_names(source)
    indexes = {name: document for name, document in documents.items() if _is_wids(document)}
    if found := lists.in_folder(url, source, listing or (), indexes):
        return found
    if not passed_over and len(others) > 1:
        raise ManifestError(
            f"No JSON file in {source.url} reads as a manifest. Give its own path. "
            + _without_manifest(url)
        )
    if stored := next(iter(passed_over + others), None):
        return _last_resort(url, source, stored)
    return None


def _last_resort(url: str, source: Source, stored: SourceObject) -> Found:
    """The folder's one JSON file, mostly for the error that says what is wrong with it."""
    advice = f"If it is no manifest, the folder has none. {_without_manifest(url)}"

    def read(context: ReadContext) -> Manifest:
        with naming(source, stored.name, advice):
            return kinds.read(streamed(source, stored, text.read, advice)[0], context)

    return Found(url, source, stored.name, read)


def _is_wids(document: dict[str, Any]) -> bool:
    return kinds.reader_for(document) is wids.read


def _unless_foreign(
    source: Source, stored: SourceObject
) -> tuple[dict[str, Any], FileDigest] | tuple[None, None]:
    """Reads a file with a manifest's name. It raises for one that may be ours, and is damaged."""
    # A repository needs no manifest, so there a large file of this name may well be data.
    if source.revision and _is_large(stored) and _sniff(source, stored) is Authorship.FOREIGN:
        return None, None
    try:
        document, digest = streamed(source, stored, text.read)
    except ManifestError:
        if _sniff(source, stored) is Authorship.FOREIGN:
            return None, None
        raise
    return (document, digest) if kinds.is_manifest(document) else (None, None)


def _manifests_among(
    url: str, source: Source, others: Sequence[SourceObject]
) -> Iterator[tuple[str, dict[str, Any]]]:
    for stored in others:
        if _is_large(stored) and _sniff(source, stored) is not Authorship.OURS:
            continue
        with suppress(ManifestError):
            document = read_document(source, stored)
            kinds.read(document, ReadContext(url, host="", created="probe"))
            yield stored.name, document


def _is_large(stored: SourceObject) -> bool:
    return (stored.size or 0) > HEAD_BYTES


def _sniff(source: Source, stored: SourceObject) -> Authorship:
    return authorship(read_head(source, stored, HEAD_BYTES), stored.size or 0)


def _stat(source: Source, name: str, refusals: list[SourceError]) -> SourceObject | None:
    with _noting_refusal(refusals):
        return source.stat([name]).get(name)
    return None


@contextmanager
def _noting_refusal(refusals: list[SourceError]) -> Iterator[None]:
    try:
        yield
    except SourceUnavailable:
        raise
    except SourceError as error:
        refusals.append(error)
