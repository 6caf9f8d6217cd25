"""From SOURCE, a manifest or a folder that holds one, to the manifest."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from stagein.errors import ManifestError, SourceError, SourceUnavailable, bullets
from stagein.manifests import hub, kinds, text
from stagein.manifests.context import ReadContext
from stagein.model import Manifest, SourceObject
from stagein.runtime.retry import retry
from stagein.sources import ReadPolicy, Source, open_source, read_object, redact, split_url

USUAL_NAMES = ("manifest.json", "index.json", "merged_info.json")
MOST_CANDIDATES = 100


@dataclass(frozen=True)
class _Found:
    folder_url: str
    source: Source
    name: str = ""
    document: dict[str, Any] | None = None  # None for a Hub repository without a manifest


class Sources(ExitStack):
    """Opens each set of URLs once, and closes them all."""

    def __init__(self, policy: ReadPolicy) -> None:
        super().__init__()
        self._policy = policy
        self._opened: dict[tuple[str, ...], Source] = {}

    def open(self, urls: Sequence[str]) -> Source:
        if tuple(urls) not in self._opened:
            source = self._opened[tuple(urls)] = open_source(urls, self._policy)
            self.callback(source.close)
        return self._opened[tuple(urls)]


def load(
    url: str,
    policy: ReadPolicy,
    mirrors: Sequence[str] = (),
    keep_compressed: bool = False,
    alone: bool = False,
) -> Manifest:
    """Finds and reads the manifest. With `alone`, it looks at nothing that the manifest names."""
    with Sources(policy) as sources:
        found = _find(url, sources)
        revision = found.source.revision
        place = redact(found.folder_url).rstrip("/")
        context = ReadContext(
            base_url=found.source.pinned_url if revision else found.folder_url,
            host=place.rpartition("@")[0] if revision and "@" in place else place,
            created=revision or "",
            mirrors=tuple(mirrors),
            keep_compressed=keep_compressed,
            open_source=None if alone else sources.open,
        )
        with _naming(found.source, found.name):
            if found.document is None:
                return hub.read(found.source, context)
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


def _find(url: str, sources: Sources) -> _Found:
    parent, name = split_url(url)
    # Many servers answer 403 for what is not there, so a refusal counts only if all else fails.
    refusals: list[SourceError] = []
    looks_like_file = name.lower().endswith(".json")
    for as_file in (looks_like_file, not looks_like_file):
        if not as_file:
            found = _in_folder(url, sources, refusals)
        elif name and (stored := _stat(sources.open([parent]), name, refusals)):
            source = sources.open([parent])
            found = _Found(parent, source, name, _document(source, stored))
        else:
            found = None
        if found:
            return found
    if refusals:
        raise refusals[0]
    raise SourceError(
        f"No manifest is at {redact(url)}. Give the path or URL of a manifest, or of a folder that "
        f"holds {', '.join(USUAL_NAMES[:-1])} or {USUAL_NAMES[-1]}."
    )


def _in_folder(url: str, sources: Sources, refusals: list[SourceError]) -> _Found | None:
    source = sources.open([url])
    unknown = None
    for name in USUAL_NAMES:
        if stored := _stat(source, name, refusals):
            found = _Found(url, source, name, _document(source, stored))
            if found.document is not None and kinds.reader_for(found.document):
                return found
            unknown = unknown or found

    listing: Sequence[SourceObject] = ()
    with _noting_refusal(refusals):
        listing = source.list() or ()
    others = [stored for stored in listing if stored.name.lower().endswith(".json")]
    candidates = list(_manifests_among(url, source, others[:MOST_CANDIDATES]))
    if len(candidates) > 1:
        names = bullets(candidate.name for candidate in candidates)
        raise ManifestError(f"{source.url} holds several manifests. Give the one to stage:{names}")
    if candidates and len(others) <= MOST_CANDIDATES:
        return candidates[0]
    if not refusals and source.revision and source.list(recursive=True):
        return _Found(url, source)
    if unknown is None and len(others) == 1:  # for the error that says what is wrong with it
        return _Found(url, source, others[0].name, _document(source, others[0]))
    if unknown is None and others:
        raise ManifestError(f"No JSON file in {source.url} reads as a manifest. Give its own path.")
    return unknown


def _manifests_among(url: str, source: Source, others: Sequence[SourceObject]) -> Iterator[_Found]:
    for stored in others:
        with suppress(ManifestError):
            document = _document(source, stored)
            kinds.read(document, ReadContext(url, host="", created="probe"))
            yield _Found(url, source, stored.name, document)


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
        return text.parse(bytes(read_object(source, stored)))

    def should_retry(error: Exception) -> bool:
        nonlocal stored
        if is_unparsed := isinstance(error, ManifestError):
            stored = source.stat([stored.name]).get(stored.name, stored)
        return is_unparsed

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
