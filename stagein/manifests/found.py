"""A manifest's file at its source: reading it, and naming it in errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from stagein.errors import ManifestError, SourceChanged, bullets
from stagein.manifests import kinds, text
from stagein.manifests.context import ReadContext
from stagein.model import Manifest, SourceObject
from stagein.runtime.retry import retry
from stagein.sources import Source, read_object

T = TypeVar("T")


@dataclass(frozen=True)
class Found:
    folder_url: str
    source: Source
    name: str  # for errors
    read: Callable[[ReadContext], Manifest]


def only_one(url: str, source: Source, documents: dict[str, dict[str, Any]]) -> Found | None:
    if len(documents) > 1:
        names = bullets(documents)
        raise ManifestError(f"{source.url} holds several manifests. Give the one to stage:{names}")
    found = (Found(url, source, name, partial(kinds.read, d)) for name, d in documents.items())
    return next(found, None)


def read_document(source: Source, stored: SourceObject) -> dict[str, Any]:
    return parsed(source, stored, text.parse)


def parsed(
    source: Source, stored: SourceObject, parse: Callable[[bytes], T], advice: str = ""
) -> T:
    """Reads and parses it. A second try tells a damaged download from a damaged manifest."""

    def attempt() -> T:
        text.require_size(stored.size or 0)
        return parse(read_head(source, stored, text.MAX_MANIFEST_BYTES))

    def should_retry(error: Exception) -> bool:
        nonlocal stored
        if may_clear := isinstance(error, ManifestError | SourceChanged):
            stored = source.stat([stored.name]).get(stored.name, stored)
        return may_clear

    with naming(source, stored.name, advice):
        return retry(attempt, [0], should_retry)


def read_head(source: Source, stored: SourceObject, most: int) -> bytes:
    """Reads without the tag: one request gives one version, and a balancer's tags may differ."""
    return bytes(read_object(source, replace(stored, tag=None), most))


class _Unusable(ManifestError):
    """It names its manifest already."""


@contextmanager
def naming(source: Source, name: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except _Unusable:
        raise
    except ManifestError as error:
        place = source.subject(name).rstrip("/")
        raise _Unusable(
            f"Cannot use the manifest {place}: {str(error).rstrip('.')}. "
            f"Mend it, or get a fresh copy. Nothing was changed. {advice}".rstrip()
        ) from None
