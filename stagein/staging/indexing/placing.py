"""Puts loaders' index files into a folder that is someone else's."""

import json
import logging
import os
from collections.abc import Container, Mapping
from typing import NamedTuple

from stagein.destination.displaced import displaced_path
from stagein.destination.durable import make_folders, write_atomically
from stagein.destination.layout import Destination
from stagein.destination.receipt import added_indexes, write_added_indexes
from stagein.destination.work import Attempt
from stagein.hashing import sha256_of
from stagein.runtime.processes import Processes

_KEPT = (
    "%s does not fit the shards that are here, so a loader may miss or delete some. "
    "It is kept, as %s."
)
_log = logging.getLogger(__name__)


class Indexing(NamedTuple):
    """What one run of `stagein index` works with."""

    destination: Destination
    attempt: Attempt
    processes: Processes
    overwrite: bool


def place_index_files(
    run: Indexing, contents: Mapping[str, bytes], staged: Container[str] = ()
) -> list[str]:
    """Writes those that differ, and returns their paths. A version's `staged` files stay."""
    destination, written = run.destination, []
    ours = added_indexes(destination)
    for path, content in contents.items():
        file = destination.root / path
        present = file.read_bytes() if file.is_file() else b""
        if _says_the_same(present, content):
            continue
        if path in staged:
            _log.warning(_KEPT, path, "the manifest gives it; correct it at the source")
            continue
        if os.path.lexists(file) and path not in ours:
            if not run.overwrite:
                _log.warning(_KEPT, path, "stagein did not write it; --overwrite replaces it")
                continue
            displaced = displaced_path(destination.root, path)
            make_folders((destination.root / displaced).parent)
            file.rename(destination.root / displaced)
            _log.warning("%s is moved to %s", path, displaced)
        write_atomically(file, content, run.attempt.folder)
        ours[path] = sha256_of(file)
        written.append(path)
    if written:
        write_added_indexes(destination, ours)
    return written


def _says_the_same(present: bytes, content: bytes) -> bool:
    try:
        return bool(json.loads(present) == json.loads(content))
    except (ValueError, RecursionError):
        return False
