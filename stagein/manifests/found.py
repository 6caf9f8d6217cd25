"""A manifest's file at its source: reading it, and naming it in errors."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

from stagein.errors import ManifestError, SourceChanged, bullets
from stagein.manifests import kinds, text
from stagein.manifests.context import ReadContext
from stagein.model import Manifest, SourceObject
from stagein.runtime.retry import retry
from stagein.sources import ObjectReader, Source, read_object

T = TypeVar("T")
FileDigest = tuple[int, str]  # a size and a sha256
CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class Found:
    folder_url: str
    source: Source
    name: str  # for errors
    read: Callable[[ReadContext], Manifest]
    file_digest: FileDigest | None = None  # if this one file was read, at the first place tried
    lists: Sequence[str] = ()  # the checksum lists that it is made of


def only_one(url: str, source: Source, documents: dict[str, dict[str, Any]]) -> Found | None:
    if len(documents) > 1:
        names = bullets(documents)
        raise ManifestError(f"{source.url} holds several manifests. Give the one to stage:{names}")
    found = (Found(url, source, name, partial(kinds.read, d)) for name, d in documents.items())
    return next(found, None)


def read_document(source: Source, stored: SourceObject) -> dict[str, Any]:
    return streamed(source, stored, text.read)[0]


def parsed(
    source: Source, stored: SourceObject, parse: Callable[[bytes], T], advice: str = ""
) -> T:
    """`streamed`, for a parser that needs all the bytes at once."""
    return streamed(source, stored, lambda chunks: parse(whole(chunks)), advice)[0]


def streamed(
    source: Source, stored: SourceObject, parse: Callable[[Iterator[bytes]], T], advice: str = ""
) -> tuple[T, FileDigest]:
    """Reads and parses it. A second try tells a damaged download from a damaged manifest."""
    chunk_bytes = CHUNK_BYTES

    def attempt() -> tuple[T, FileDigest]:
        text.require_room(stored.size or 0)
        digest = hashlib.sha256()

        def chunks(reader: ObjectReader) -> Iterator[bytes]:
            for offset in range(0, (stored.size or 0) or 1, chunk_bytes):
                chunk = bytearray(min(chunk_bytes, (stored.size or 0) - offset))
                reader.read_into(offset, memoryview(chunk))
                digest.update(chunk)
                yield cast("bytes", chunk)

        with closing(source.open(replace(stored, tag=None))) as reader:
            result = parse(rest := chunks(reader))
            deque(rest, maxlen=0)
        return result, (stored.size or 0, digest.hexdigest())

    def should_retry(error: Exception) -> bool:
        nonlocal stored, chunk_bytes
        if isinstance(error, SourceChanged):  # a balancer's tags may differ between requests
            chunk_bytes = text.MAX_MANIFEST_BYTES
        if may_clear := isinstance(error, ManifestError | SourceChanged):
            stored = source.stat([stored.name]).get(stored.name, stored)
        return may_clear

    with naming(source, stored.name, advice):
        return retry(attempt, [0], should_retry)


def whole(chunks: Iterable[bytes]) -> bytes:
    content = bytearray()
    for chunk in chunks:
        if len(content) + len(chunk) > text.MAX_MANIFEST_BYTES:
            raise ManifestError(f"it has over {text.MAX_MANIFEST_BYTES >> 20} MiB")
        content += chunk
    return bytes(content)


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
