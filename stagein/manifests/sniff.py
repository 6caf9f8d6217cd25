"""Tells a manifest, even a damaged one, from someone else's JSON file by its first bytes."""

import json
import re
from enum import Enum, auto

from stagein.manifests import kinds

HEAD_BYTES = 4096
_FIRST_VALUE = re.compile(r'\A\s*\[\s*[\[\]{"\d]|^[^\S\n]*\{', re.MULTILINE)
# What a manifest may begin with, before the keys that tell its kind.
_LEADING_KEYS = {"host", "shards", "source_repo", "groups", "dropped_source_shards", "num_shards"}


class Authorship(Enum):
    OURS = auto()
    FOREIGN = auto()
    UNCLEAR = auto()  # it is not JSON, or ends before anything tells


def authorship(head: bytes, size: int) -> Authorship:
    """Judges a file of `size` bytes that begins with `head`."""
    from pydantic_core import from_json

    text = head.decode(json.detect_encoding(head), "ignore").replace("\xa0", " ")
    if not (first := _FIRST_VALUE.search(text)):
        return Authorship.UNCLEAR
    text = text[first.start() :].lstrip()
    if text.startswith("["):
        return Authorship.FOREIGN
    try:
        is_ours = kinds.is_manifest(json.JSONDecoder().raw_decode(text)[0])
    except (ValueError, RecursionError):
        try:
            so_far = from_json(text, allow_partial=True)
        except ValueError:
            return Authorship.UNCLEAR
        is_ours = kinds.is_manifest(so_far) or not _LEADING_KEYS.isdisjoint(so_far)
        if not is_ours and size <= len(head):
            return Authorship.UNCLEAR
    return Authorship.OURS if is_ours else Authorship.FOREIGN
