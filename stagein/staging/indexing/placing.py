"""Putting loaders' index files into a folder that is someone else's."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Container, Mapping

from stagein.destination.durable import flush, make_folders, write_atomically
from stagein.destination.loose_indexes import loose_indexes, remember_loose_indexes
from stagein.model import STATE_FOLDER
from stagein.staging.indexing.context import Indexing

_log = logging.getLogger(__name__)


def place_index_files(
    run: Indexing, contents: Mapping[str, bytes], staged: Container[str] = ()
) -> list[str]:
    """Returns the paths that it wrote. `staged` files are a part of a version, and always stay."""
    destination, scratch = run.destination, run.attempt.folder
    ours = loose_indexes(destination)
    written = []
    for path, content in contents.items():
        file = destination.root / path
        present = file.read_bytes() if file.is_file() else b""
        if _says_the_same(present, content):
            continue
        if path in staged:
            _log.warning(
                "%s does not fit the shards that are here, so a loader may miss or delete some. "
                "It is kept, as the manifest gives it; mend it at the source.",
                path,
            )
            continue
        if os.path.lexists(file) and path not in ours:
            if not run.overwrite:
                _log.warning(
                    "%s does not fit the shards that are here, so a loader may miss or delete "
                    "some. It is kept, as stagein did not write it; --overwrite replaces it.",
                    path,
                )
                continue
            shelved = f"{STATE_FOLDER}/displaced/{time.time_ns()}/{path}"
            make_folders((destination.root / shelved).parent)
            file.rename(destination.root / shelved)
            _log.warning("%s is moved to %s", path, shelved)
        write_atomically(scratch / file.name, content)
        os.replace(scratch / file.name, file)
        flush(file.parent)
        ours[path] = _sha256(content)
        written.append(path)
    if written:
        remember_loose_indexes(destination, ours)
    return written


def _says_the_same(present: bytes, content: bytes) -> bool:
    try:
        return bool(json.loads(present) == json.loads(content))
    except (ValueError, RecursionError):
        return False


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
