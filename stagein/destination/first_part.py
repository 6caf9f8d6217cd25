"""The part that --first publishes, and when the rest may join it while jobs hold it.

The whole needs other indexes than the part, and no file may change under a job. So the part's
indexes and a copy of its catalogs lie in a hidden tree, until a publish that has waited for all
jobs. A loader gets them through a view; see first_view.py.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

from stagein.destination.hidden import is_state, location, spelled_in
from stagein.destination.layout import Destination
from stagein.destination.receipt import Origin, Receipt
from stagein.destination.records import Record
from stagein.tree import files_under


@contextmanager
def indexes_set_apart(tree: Path, origin: Origin) -> Iterator[None]:
    """For a first part, keeps the indexes in `tree` out of the version that is recorded inside."""
    if not origin.is_first:
        yield
        return
    staged = Destination(tree)
    apart = tree.with_name("first") / staged.first.name
    apart.mkdir(parents=True)
    for path in files_under(tree):
        if not is_state(path):  # `renames` removes the folders that become empty
            os.renames(tree / path, location(apart, spelled_in(tree, path)))
    tree.mkdir(exist_ok=True)
    yield
    shutil.copytree(staged.catalog, Destination(apart).catalog)
    os.rename(apart.parent, staged.first.parent)


def only_adds(last: Receipt | None, origin: Origin, outgoing: Iterable[Record]) -> bool:
    """Whether the next version is the rest of a first part, and changes none of its files."""
    same = attrgetter("manifest_digest", "part.split")
    if not (last and last.origin.is_first and same(last.origin) == same(origin)):
        return False
    return all(record.header.role == "derived" for record in outgoing)
