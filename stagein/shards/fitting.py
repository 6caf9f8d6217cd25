"""Indexes that a source has: which shards each lists, and how it is cut down to a part of them."""

import json
import posixpath
from collections.abc import Callable, Container
from contextlib import suppress
from itertools import compress
from typing import Any

from stagein.shards import mds_entries
from stagein.shards.files import MDS_INDEX, SIZES, WIDS_INDEX, folder_of, name_of


def listed_in(path: str, content: bytes) -> list[list[str]]:
    """The paths of each shard's files. A file that only has an index's name lists none."""
    if name_of(path) == MDS_INDEX:
        return list(map(mds_entries.paths_of, mds_entries.entries_in(path, content)))
    return [[tar] for tar, _ in tars_in(path, content)]


def tars_in(path: str, content: bytes) -> list[tuple[str, object]]:
    """The path of each tar in a wids index or a sizes.json, with its stated count of samples."""
    document: Any = None
    with suppress(ValueError, RecursionError):
        document = json.loads(content)
    tars: list[tuple[Any, object]] = []
    match document:
        case {"shardlist": list(shards)} if name_of(path) == WIDS_INDEX:
            entries = (shard if isinstance(shard, dict) else {} for shard in shards)
            tars = [(entry.get("url"), entry.get("nsamples")) for entry in entries]
        case dict() if name_of(path) == SIZES:
            tars = [(isinstance(count, int) and name, count) for name, count in document.items()]
    if not all(isinstance(name, str) for name, _ in tars):
        return []
    folder = folder_of(path)
    return [(posixpath.normpath(posixpath.join(folder, name)), count) for name, count in tars]


def fit(
    path: str, content: bytes, files: Container[str], is_due: Callable[[list[str]], bool]
) -> bytes | None:
    """The index of those of its shards that are among `files`; None if there is none.

    A shard that is not among them stays listed if it `is_due`, so that its absence is noticed.
    """
    listed = listed_in(path, content)
    if name_of(path) == MDS_INDEX:
        entries = mds_entries.entries_in(path, content)
        kept = [
            mds_entries.fitted(entry, files) if is_here else entry
            for entry, paths in zip(entries, listed, strict=True)
            if (is_here := mds_entries.whole_form(entry, files)) or is_due(paths)
        ]
        local = (mds_entries.renamed(entry, "", folder_of(path)) for entry in kept)
        return mds_entries.index_bytes(local) if kept else None
    stays = [paths[0] in files or is_due(paths) for paths in listed]
    if not any(stays):
        return None
    document = json.loads(content)
    if name_of(path) == SIZES:
        document = dict(compress(document.items(), stays))
    else:
        document["shardlist"] = list(compress(document["shardlist"], stays))
    return f"{json.dumps(document, indent=1)}\n".encode()
