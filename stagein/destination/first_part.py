"""The part that --first publishes, and how the rest joins it while jobs hold it.

The whole needs other indexes than the part, and no file may change under a job. So the part's lie
in `.stagein/first/`, beside links to its files and a copy of its catalogs. That folder stays as it
is until a publish that no job is in the way of.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate
from operator import attrgetter
from pathlib import Path

from stagein.destination.layout import Destination
from stagein.destination.readiness import entry_problem
from stagein.destination.receipt import Origin, Receipt
from stagein.destination.records import EntryList, Record, read_records
from stagein.model import STATE_FOLDER, FileEntry
from stagein.paths import matches
from stagein.tree import files_under


@contextmanager
def indexes_set_apart(tree: Path, origin: Origin, records: Iterable[Record]) -> Iterator[None]:
    """For a first part, keeps the indexes in `tree` out of the version that is recorded inside.

    The index of a folder that is whole already stays where it is.
    """
    if not origin.is_first:
        yield
        return
    view, staged = tree.with_name("first"), Destination(tree)
    view.mkdir()
    folders: set[str] = set()  # those that have an index of their own in the view
    for path in files_under(tree):
        folder = os.path.dirname(path)
        if not (path.startswith(f"{STATE_FOLDER}/") or (folder and matches(folder, origin.only))):
            (view / folder).mkdir(parents=True, exist_ok=True)
            os.rename(tree / path, view / path)
            folders.update(_from_the_top(folder))
    yield
    shutil.copytree(staged.catalog, Destination(view).catalog)
    paths = (entry.path for record in records for entry in record.entries())
    for path in {next((p for p in _from_the_top(path) if p not in folders), "") for path in paths}:
        if not os.path.lexists(view / path):
            (view / path).symlink_to("../" * (2 + path.count("/")) + path)
    os.rename(view, staged.first)


def _from_the_top(path: str) -> Iterator[str]:
    return accumulate(path.split("/"), os.path.join)


def only_adds(
    last: Receipt | None,
    old: Sequence[Record],
    origin: Origin,
    kept: Collection[Record],
    derived: Record,
) -> bool:
    """Whether the next version is the rest of a first part, and changes none of its files."""
    if not (last and last.origin.is_first):
        return False
    same = attrgetter("manifest_digest", "part.split")
    if same(last.origin) != same(origin):
        return False
    offsets = {record.list_offset for record in kept}
    if any(r.header.role != "derived" and r.list_offset not in offsets for r in old):
        return False
    new = {entry.path: entry.sha256 for entry in derived.entries()}
    return all(
        new.get(entry.path) == entry.sha256 and not entry_problem(root, entry)
        for root, entry in _indexes(old)
    )


def with_published_indexes(old: Sequence[Record], derived: Record) -> tuple[Record, list[str]]:
    """`derived` with the published indexes in place of its equal ones, and their paths."""
    published = {entry.path: entry for _, entry in _indexes(old)}
    for path in published:
        (derived.root / path).unlink()
    entries = (published.get(entry.path, entry) for entry in derived.entries())
    file = derived.list_file.with_name("kept.jsonl")
    with closing(EntryList(file.parent, entries)) as listed, file.open("wb") as out:
        listed.write_record(derived.header, out)
    [record] = read_records(file, derived.root)
    # Their contents are the same, and so is what they add to the version.
    return record._replace(header=record.header._replace(digest=derived.header.digest)), [
        *published
    ]


def _indexes(records: Iterable[Record]) -> Iterator[tuple[Path, FileEntry]]:
    for record in records:
        for entry in record.entries() if record.header.role == "derived" else ():
            if not entry.path.startswith(f"{STATE_FOLDER}/"):
                yield record.root, entry
