"""The folder that a loader is given while only a first part is staged.

It holds links to the part's files and to its indexes, under their true names. A search of the
destination would find those twice, so the view lies outside: beside it, where all nodes of a shared
file system see it, or else in the temporary folder. Each user makes their own on first need.
"""

import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from stagein.destination.durable import disk_errors
from stagein.destination.hidden import disguised, is_state
from stagein.destination.layout import Destination
from stagein.destination.receipt import Receipt, stream_records
from stagein.errors import DestinationError
from stagein.model import STATE_FOLDER
from stagein.paths import from_the_top
from stagein.tree import files_under, lstat


def first_view(destination: Destination, receipt: Receipt) -> Path:
    """The view of the first part that `receipt` describes."""
    if destination.former_first.is_dir():
        return destination.former_first
    name = f"{_prefix(destination)}{receipt.version}-{os.geteuid()}"
    for view in (place / name for place in _places(destination)):
        with suppress(OSError):
            view.mkdir()
        if (found := lstat(view)) and stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
            with disk_errors(f"Cannot make a view of the first part of {destination.root}"):
                _fill(view, destination, receipt)
            return view
    raise DestinationError(
        f"Only a first part of {destination.root} is staged, and there is no place for the folder "
        "of its indexes. Set TMPDIR to a folder that you can write."
    )


def drop_first_part(destination: Destination) -> None:
    """Deletes a first part's indexes, and those views that this user may. No job may hold them."""
    if destination.first.is_dir():
        for place in _places(destination):
            for view in place.glob(f"{_prefix(destination)}*"):
                shutil.rmtree(view, ignore_errors=True)
        shutil.rmtree(destination.first.parent, ignore_errors=True)


def _places(destination: Destination) -> Iterator[Path]:
    if not any((above / STATE_FOLDER).is_dir() for above in destination.root.parents):
        yield destination.root.parent  # or else a search of that destination would find it
    with suppress(FileNotFoundError):
        yield Path(tempfile.gettempdir())


def _prefix(destination: Destination) -> str:
    return f"{STATE_FOLDER}-{hashlib.sha256(os.fsencode(destination.root)).hexdigest()[:16]}-first-"


def _fill(view: Path, destination: Destination, receipt: Receipt) -> None:
    """Makes the links that are missing, as after a purge. Many ranks may do so at once."""

    def link(path: str, target: Path) -> None:
        with suppress(FileExistsError):
            (view / path).symlink_to(target)

    link(STATE_FOLDER, destination.first / STATE_FOLDER)
    folders: set[str] = set()  # those that the view has of its own, since they hold an index
    for hidden in files_under(destination.first):
        if not is_state(index := disguised(hidden)):
            (view / index).parent.mkdir(parents=True, exist_ok=True)
            link(index, destination.first / hidden)
            folders.update(from_the_top(os.path.dirname(index)))
    paths = (entry.path for entry in stream_records(destination, receipt).having("data").entries())
    tops = (next((p for p in from_the_top(path) if p not in folders), "") for path in paths)
    for top, _ in groupby(filter(None, tops)):
        link(top, destination.root / top)
