"""Where bytes come from: URLs, listings and ranged reads.

The code for a protocol is imported only when a URL needs it.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stagein.errors import UsageError
from stagein.sources.base import ObjectReader, ReadPolicy, Source, read_object
from stagein.sources.failures import source_errors
from stagein.sources.listed import LISTED, ListedSource
from stagein.sources.local import LocalSource
from stagein.sources.meter import Meter
from stagein.sources.mirrors import Mirrors
from stagein.sources.redaction import redact, scrub
from stagein.sources.urls import (
    HUB,
    LOCAL,
    S3,
    WEB,
    absolute_url,
    join_url,
    parse_hub_url,
    protocol_of,
    split_url,
)

if TYPE_CHECKING:
    import fsspec

__all__ = [
    "ObjectReader",
    "ReadPolicy",
    "Source",
    "absolute_url",
    "join_url",
    "open_source",
    "read_object",
    "redact",
    "scrub",
    "source_errors",
    "split_url",
    "writable_filesystem",
]

# Directory buckets and ARNs have signatures of their own, which s3fs knows.
_SIGNED_ANOTHER_WAY = re.compile(r"\w+://(arn:|[^/]*--x-s3(/|$))")


def open_source(urls: Sequence[str], policy: ReadPolicy) -> Source:
    """The folder at a URL; several URLs are mirrors. Nothing is asked of it yet."""
    meter = Meter(policy)
    sources = [_open_one(url, meter) for url in urls]
    source = sources[0] if len(sources) == 1 else Mirrors(sources)
    source.allows_damage = policy.allow_damage
    return source


def writable_filesystem(url: str) -> "tuple[fsspec.AbstractFileSystem, str]":
    """An fsspec file system that caches nothing, and the path of `url` in it."""
    from stagein.sources.filesystem import uncached_filesystem

    url = absolute_url(url)
    protocol = protocol_of(url)
    if protocol in WEB:
        raise UsageError(f"{redact(url)} cannot be written to. Use a folder or an s3:// URL.")
    if protocol == LOCAL:
        return uncached_filesystem("file://", auto_mkdir=True)[0], url
    return uncached_filesystem(url)


def _open_one(url: str, meter: Meter) -> Source:
    if url.startswith(LISTED):
        return ListedSource(url, lambda root: _open_listed_root(root, meter))
    url = absolute_url(url)
    protocol = protocol_of(url)
    if protocol == LOCAL:
        return LocalSource(url, meter)
    if protocol in WEB:
        from stagein.sources.web import WebFolder

        return WebFolder(url, meter)
    if protocol == HUB and parse_hub_url(url).kind != "bucket":  # which has no commits
        from stagein.sources.hub import HubSource

        return HubSource(url, meter)
    if protocol in S3 and not _SIGNED_ANOTHER_WAY.match(url):
        from stagein.sources.s3 import S3Source

        return S3Source(url, meter)
    from stagein.sources.filesystem import FilesystemSource

    return FilesystemSource(url, meter)


def _open_listed_root(url: str, meter: Meter) -> Source:
    if protocol_of(url) not in WEB:
        return _open_one(url, meter)
    from stagein.sources.web import WebHost

    return WebHost(url, meter)
