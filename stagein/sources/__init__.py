"""Where bytes come from: URLs, listings and ranged reads."""

from stagein.sources.base import ObjectReader, ReadPolicy, Source, read_object
from stagein.sources.failures import source_errors
from stagein.sources.opening import open_source, writable_filesystem
from stagein.sources.redaction import redact
from stagein.sources.urls import absolute_url, join_url, split_url

__all__ = [
    "ObjectReader",
    "ReadPolicy",
    "Source",
    "absolute_url",
    "join_url",
    "open_source",
    "read_object",
    "redact",
    "source_errors",
    "split_url",
    "writable_filesystem",
]
