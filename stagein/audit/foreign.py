"""Files in a destination that stagein did not write."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from stagein.destination.ownership import Ownership
from stagein.destination.records import Record
from stagein.model import STATE_FOLDER
from stagein.runtime.cancellation import is_cancelled

_log = logging.getLogger(__name__)


def foreign_files(root: Path, published: Sequence[Record]) -> list[str]:
    with closing(Ownership(published)) as owners:
        return sorted(path for path in _files_and_links(root) if owners.of(path) is None)


def _files_and_links(root: Path) -> Iterator[str]:
    folders = [""]
    while folders and not is_cancelled():
        folder = folders.pop()
        try:
            with os.scandir(f"{root}/{folder}") as children:
                for child in children:
                    path = folder + child.name
                    if path == STATE_FOLDER:
                        continue
                    if child.is_dir(follow_symlinks=False):
                        folders.append(f"{path}/")
                    else:
                        yield path
        except OSError as error:
            _log.warning(
                "Cannot look for foreign files in %s/%s: %s.", root, folder, error.strerror
            )
