"""From SOURCE, a manifest or a folder that holds one, to the manifest."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from stagein.errors import ManifestError, SourceChanged, SourceError, SourceUnavailable, bullets
from stagein.manifests import fields, kinds, text
from stagein.manifests.context import OpenSource, ReadContext
from stagein.manifests.kinds import HEAD_BYTES, Authorship, authorship
from stagein.model import Item, Manifest, SourceObject
from stagein.runtime.retry import retry
from stagein.sources import ReadPolicy, Source, open_source, read_object, redact, split_url
from stagein.sources.redaction import host_label

USUAL_NAMES = ("manifest.json", "index.json", "merged_info.json")
MOST_CANDIDATES = 100


@dataclass(frozen=True)
class _Found:
    folder_url: str
    source: Source
    name: str = ""
    document: dict[str, Any] | None = None  # None for a Hub repository without a manifest


def load(
    url: str,
    policy: ReadPolicy,
    mirrors: Sequence[str] = (),
    keep_compressed: bool = False,
    alone: bool = False,
) -> Manifest:
    """Finds and reads the manifest. With `alone`, it looks at nothing that the manifest names."""
    with ExitStack() as opened:

        @cache
        def open_once(urls: tuple[str, ...]) -> Source:
            return opened.enter_context(closing(open_source(urls, policy)))

        found = _find(url, open_once)
        revision = found.source.revision
        place = host_label(found.folder_url)
        context = ReadContext(
            base_url=found.source.pinned_url if revision else found.folder_url,
            host=place.rpartition("@")[0] if revision and "@" in place else place,
            created=revision or "",
            mirrors=tuple(mirrors),
            keep_compressed=keep_compressed,
            open_source=None if alone else open_once,
        )
        with _naming(found.source, found.name):
            if found.document is None:
                return _listing_as_manifest(found.source, context)
            return kinds.read(found.document, context)


def digest_of(manifest: Manifest) -> str:
    """A digest of what the manifest says of the data, whatever its spelling."""
    # Receipts store this digest, so the constant stays.
    digest = hashlib.sha256(json.dumps([manifest.samples, "{}"]).encode())
    for item in manifest.items:
        # The identity of an item with no hashes holds the source's tags, which a copy changes.
        content = (
            item.identity if item.is_hashed else [item.path, item.size, *vars(item.sink).values()]
        )
        digest.update(json.dumps([content, item.shard and [*vars(item.shard).values()]]).encode())
    return digest.hexdigest()[:32]


def _listing_as_manifest(repository: Source, context: ReadContext) -> Manifest:
    """A Hub repository needs no manifest, since its listing has the hashes."""
    # Without its tag, a file can also come from a mirror of the repository.
    files = [replace(found, tag=None) for found in repository.list(recursive=True) or ()]
    items = tuple(Item(fields.path(file.name, "a file"), (file,)) for file in files)
    return Manifest("hub", context.host, context.created, items, context.data_urls)


def _find(url: str, open_once: OpenSource) -> _Found:
    parent, name = split_url(url)
    # Many servers answer 403 for what is not there, so a refusal counts only if all else fails.
    refusals: list[SourceError] = []
    looks_like_file = name.lower().endswith(".json")
    for as_file in (looks_like_file, not looks_like_file):
        if not as_file:
            if found := _in_folder(url, open_once((url,)), refusals):
                return found
        elif name and (stored := _stat(source := open_once((parent,)), name, refusals)):
            return _Found(parent, source, name, _document(source, stored))
    if refusals:
        raise refusals[0]
    raise SourceError(
        f"No manifest is at {redact(url)}. Give the path or URL of a manifest, or of a folder that "
        f"holds {', '.join(USUAL_NAMES[:-1])} or {USUAL_NAMES[-1]}."
    )


def _in_folder(url: str, source: Source, refusals: list[SourceError]) -> _Found | None:
    foreign = None
    for name in USUAL_NAMES:
        if stored := _stat(source, name, refusals):
            if document := _unless_foreign(source, stored):
                return _Found(url, source, name, document)
            foreign = foreign or stored

    listing: Sequence[SourceObject] = ()
    with _noting_refusal(refusals):
        listing = source.list() or ()
    others = [s for s in listing if s.name.lower().endswith(".json") and s.name not in USUAL_NAMES]
    candidates = list(_manifests_among(url, source, others[:MOST_CANDIDATES]))
    if len(candidates) > 1:
        names = bullets(candidate.name for candidate in candidates)
        raise ManifestError(f"{source.url} holds several manifests. Give the one to stage:{names}")
    if candidates and len(others) <= MOST_CANDIDATES:
        return candidates[0]
    if not refusals and source.revision and source.list(recursive=True):
        return _Found(url, source)
    if not foreign and len(others) > 1:
        raise ManifestError(f"No JSON file in {source.url} reads as a manifest. Give its own path.")
    if stored := foreign or next(iter(others), None):  # for the error that says what is wrong
        return _Found(url, source, stored.name, _document(source, stored))
    return None


def _unless_foreign(source: Source, stored: SourceObject) -> dict[str, Any] | None:
    """Reads a file with a manifest's name. It raises for one that may be ours, and is damaged."""
    # A repository needs no manifest, so there a large file of this name may well be data.
    if source.revision and _is_large(stored) and _sniff(source, stored) is Authorship.FOREIGN:
        return None
    try:
        document = _document(source, stored)
    except ManifestError:
        if _sniff(source, stored) is Authorship.FOREIGN:
            return None
        raise
    return document if kinds.is_manifest(document) else None


def _manifests_among(url: str, source: Source, others: Sequence[SourceObject]) -> Iterator[_Found]:
    for stored in others:
        if _is_large(stored) and _sniff(source, stored) is not Authorship.OURS:
            continue
        with suppress(ManifestError):
            document = _document(source, stored)
            kinds.read(document, ReadContext(url, host="", created="probe"))
            yield _Found(url, source, stored.name, document)


def _is_large(stored: SourceObject) -> bool:
    return (stored.size or 0) > HEAD_BYTES


def _sniff(source: Source, stored: SourceObject) -> Authorship:
    return authorship(_read(source, stored, HEAD_BYTES), stored.size or 0)


def _read(source: Source, stored: SourceObject, most: int) -> bytes:
    """Reads without the tag: one request gives one version, and a balancer's tags may differ."""
    return bytes(read_object(source, replace(stored, tag=None), most))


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


def _document(source: Source, stored: SourceObject) -> dict[str, Any]:
    """Reads and parses it. A second try tells a damaged download from a damaged manifest."""

    def parse() -> dict[str, Any]:
        text.require_size(stored.size or 0)
        return text.parse(_read(source, stored, text.MAX_MANIFEST_BYTES))

    def should_retry(error: Exception) -> bool:
        nonlocal stored
        if may_clear := isinstance(error, ManifestError | SourceChanged):
            stored = source.stat([stored.name]).get(stored.name, stored)
        return may_clear

    with _naming(source, stored.name):
        return retry(parse, [0], should_retry)


@contextmanager
def _naming(source: Source, name: str) -> Iterator[None]:
    try:
        yield
    except ManifestError as error:
        place = source.subject(name).rstrip("/")
        raise ManifestError(
            f"Cannot use the manifest {place}: {str(error).rstrip('.')}. "
            "Mend it, or get a fresh copy. Nothing was changed."
        ) from None
