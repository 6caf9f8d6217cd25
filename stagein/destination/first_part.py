"""The part that --first publishes, and when the rest may join it while jobs hold it.

The whole needs other indexes than the part, and no file may change under a job. So the part's lie
in `.stagein/first/`, beside links to its files and a copy of its catalogs. That folder stays as it
is until a publish that has waited for all jobs.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, groupby
from operator import attrgetter
from pathlib import Path

from stagein.destination.layout import Destination
from stagein.destination.receipt import Origin, Receipt
from stagein.destination.records import Record
from stagein.model import STATE_FOLDER
from stagein.tree import files_under


@contextmanager
def indexes_set_apart(tree: Path, origin: Origin, records: Iterable[Record]) -> Iterator[None]:
    """For a first part, keeps the indexes in `tree` out of the version that is recorded inside."""
    if not origin.is_first:
        yield
        return
    view, staged = tree.with_name("first"), Destination(tree)
    view.mkdir()
    folders: set[str] = set()  # those that the view has of its own, since they hold an index
    for path in files_under(tree):
        if not path.startswith(f"{STATE_FOLDER}/"):
            os.renames(tree / path, view / path)  # it removes the folders that become empty
            folders.update(_from_the_top(os.path.dirname(path)))
    tree.mkdir(exist_ok=True)
    yield
    shutil.copytree(staged.catalog, Destination(view).catalog)
    paths = (entry.path for record in records for entry in record.entries())
    tops = (next((p for p in _from_the_top(path) if p not in folders), "") for path in paths)
    for path, _ in groupby(tops):
        if not os.path.lexists(view / path):
            (view / path).symlink_to("../" * (2 + path.count("/")) + path)
    os.rename(view, staged.first)


def _from_the_top(path: str) -> Iterator[str]:
    return accumulate(path.split("/"), os.path.join)


def only_adds(last: Receipt | None, origin: Origin, outgoing: Iterable[Record]) -> bool:
    """Whether the next version is the rest of a first part, and changes none of its files."""
    same = attrgetter("manifest_digest", "part.split")
    if not (last and last.origin.is_first and same(last.origin) == same(origin)):
        return False
    return all(record.header.role == "derived" for record in outgoing)
