"""Files in a destination that stagein did not write."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import takewhile
from pathlib import Path

from stagein.destination.ownership import Ownership
from stagein.destination.records import Record
from stagein.model import STATE_FOLDER
from stagein.runtime.cancellation import is_cancelled
from stagein.tree import walk

_log = logging.getLogger(__name__)


def foreign_files(root: Path, published: Sequence[Record]) -> list[str]:
    found = walk(root, lambda folder: folder != STATE_FOLDER, guard=_warning_if_unlistable)
    with closing(Ownership(published)) as owners:
        return sorted(
            path
            for path, child in takewhile(lambda _: not is_cancelled(), found)
            if not (child.is_dir(follow_symlinks=False) or path == STATE_FOLDER or owners.of(path))
        )


@contextmanager
def _warning_if_unlistable(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _log.warning("Cannot look for foreign files in %s: %s.", folder, error.strerror)
