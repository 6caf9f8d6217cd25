"""Going back to the kept version: its files are linked into the work area, and published again."""

import os
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from stagein.destination import journal, work
from stagein.destination.activity import why_not_staged
from stagein.destination.content import as_read, with_proven_mtime
from stagein.destination.durable import disk_errors, flush_tree
from stagein.destination.hidden import location
from stagein.destination.history import abandoned_version, abandoning
from stagein.destination.layout import DamagedState, Destination
from stagein.destination.lock import Lease
from stagein.destination.ownership import Ownership
from stagein.destination.previous import previous_receipt
from stagein.destination.publish import Version, publish
from stagein.destination.readiness import Problem, entry_problem, is_intact
from stagein.destination.receipt import (
    Receipt,
    published_records,
    read_marks,
    read_receipt,
    stream_records,
)
from stagein.destination.records import Record, version_of
from stagein.destination.upgrade import writable
from stagein.destination.waiting import NO_WAIT, Wait
from stagein.errors import NotReady, bullets
from stagein.model import FileEntry
from stagein.paths import matches
from stagein.progress import current_progress
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.tree import has_no_link, is_folder, lstat


class NothingKept(NotReady):
    """There is no whole version to go back to."""


class Rollback(NamedTuple):
    version: str
    rolled_back_from: str
    displaced: list[str]


def roll_back(destination: Destination, wait: Wait = NO_WAIT, overwrite: bool = False) -> Rollback:
    """Raises NothingKept or Held, and then nothing has changed."""
    root = destination.root
    if not os.path.isdir(destination.state):
        raise NothingKept(f"{root} cannot be rolled back: {why_not_staged(destination)}.")
    with writable(destination) as lease, lease.guard(), disk_errors(f"Cannot roll {root} back"):
        was_cut_off = destination.journal.exists()
        journal.replay(destination)
        current, abandoned = read_receipt(destination), abandoned_version(destination)
        if not current:
            raise NothingKept(f"{root} has no receipt, so it cannot be rolled back. Sync it first.")
        if kept := previous_receipt(destination):
            return _publish_again(destination, lease, current, kept, wait, overwrite)
        if abandoned and was_cut_off:
            return Rollback(current.version, abandoned.version, [])
        if abandoned:
            raise NothingKept(
                f"{root} is rolled back already, from version {abandoned.version} to "
                f"{current.version}. No earlier one is kept."
            )
        raise NothingKept(
            f"{root} keeps no version before {current.version}. Only an update with "
            "--keep-previous keeps one, until the next update or until its room is needed. "
            "Stage the old manifest with `stagein sync --allow-older`."
        )


def _publish_again(
    destination: Destination,
    lease: Lease,
    current: Receipt,
    kept: Receipt,
    wait: Wait,
    overwrite: bool,
) -> Rollback:
    published = published_records(destination, current)
    unfinished = {path.name for path in destination.work.glob("*")}
    try:
        with closing(Ownership(published)) as owners:
            version = _KeptVersion(destination, kept, published, owners).assemble()
        left = abandoning(current, published)
        done = publish(
            destination, lease, version, overwrite=overwrite, prune=True, wait=wait, left=left
        )
    finally:
        if not destination.journal.exists():
            work.tidy(destination, unfinished)
            work.clear_if_empty(destination)
    return Rollback(kept.version, current.version, list(done.displaced))


class _KeptVersion:
    """Finds each of its files, among the kept ones or still in its place."""

    def __init__(
        self, destination: Destination, receipt: Receipt, published: list[Record], owners: Ownership
    ) -> None:
        self._destination, self._kept = destination, destination.kept
        self._receipt, self._owners = receipt, owners
        self._published = {_key(record): record for record in published}
        self._marks = {place.root: read_marks(place) for place in (destination, self._kept)}
        self._has_no_link = lru_cache(maxsize=1024)(has_no_link)
        self._problems: list[Problem] = []

    def assemble(self) -> Version:
        receipt = self._receipt
        try:
            old = list(stream_records(self._kept, receipt).having("data", "derived"))
        except DamagedState:
            raise self._not_whole([Problem(".", "its records are damaged or missing")]) from None
        unchanged = [self._unchanged(record) for record in old]
        changed = [record for record, same in zip(old, unchanged, strict=True) if not same]
        current_progress().start("verify", sum(record.header.size for record in changed))
        linked = self._tree_of([record for record in changed if record.header.role != "derived"])
        [indexes] = self._tree_of([record for record in changed if record.header.role == "derived"])
        if self._problems:
            raise self._not_whole(self._problems)
        others = iter(linked)
        pairs = zip(old, unchanged, strict=True)
        records = [same or next(others) for record, same in pairs if record.header.role == "data"]
        if version_of(records) == receipt.version:  # its indexes do not count
            indexes = indexes._replace(header=indexes.header._replace(digest="0"))
        if version_of([*records, indexes]) != receipt.version:
            raise self._not_whole([Problem(".", "its records are those of another version")])
        facts = receipt.shards, receipt.samples, receipt.warnings
        return Version(receipt.origin, records, indexes, *facts)

    def _unchanged(self, record: Record) -> Record | None:
        """The published record of the same files, which then stay where they are."""
        same = self._published.get(_key(record)) if record.header.role == "data" else None
        marks = self._marks[self._destination.root]
        return same if same and is_intact(same, marks, ()) else None

    def _tree_of(self, records: list[Record]) -> list[Record]:
        attempt = work.Attempt(self._destination.work)
        try:
            for record in records:
                self._link(record, attempt)
        finally:
            linked = attempt.seal()
        flush_tree(attempt.folder)
        return linked

    def _link(self, record: Record, attempt: work.Attempt) -> None:
        attempt.record_files(record.header, self._linked(record, attempt))

    def _linked(self, record: Record, attempt: work.Attempt) -> Iterator[FileEntry]:
        for entry in record.entries():
            raise_if_cancelled()
            if entry.kind == "folder":
                attempt.link_from(self._kept.root, entry)
                yield entry
                continue
            root, found, problem = self._find(entry)
            if problem and not matches(entry.path, self._receipt.origin.mutable):
                self._problems.append(Problem(entry.path, problem))
                continue
            if not problem or self._has(root, entry):  # a job's version stands
                attempt.link_from(root, entry)
            yield found

    def _find(self, entry: FileEntry) -> tuple[Path, FileEntry, str | None]:
        """Where it lies, its entry with that file's mtime, and what is wrong with the file."""
        root = self._kept.root
        if not self._has(root, entry):
            root, owner = self._destination.root, self._owners.of(entry.path)
            if not (owner and owner.has_content_of(entry) and self._has(root, entry)):
                return root, entry, "missing"
            entry = entry._replace(mtime_ns=owner.entry.mtime_ns)
        elif entry.kind == "file" and not as_read(root, entry):  # no audit reads the kept files
            return root, entry, entry_problem(root, entry) or "content changed"
        entry = with_proven_mtime(root, entry)
        return root, entry, entry_problem(root, entry) or self._marks[root].get(entry.path)

    def _has(self, root: Path, entry: FileEntry) -> bool:
        path = Path(location(root, entry.path))
        return self._has_no_link(path.parent) and bool(lstat(path)) and not is_folder(path)

    def _not_whole(self, problems: list[Problem]) -> NothingKept:
        return NothingKept(
            f"The kept version {self._receipt.version} is not whole, so {self._destination.root} "
            "stays as it is. `stagein audit --repair` mends files that both versions have; for "
            "others, stage the old manifest with `stagein sync --allow-older`."
            + bullets(problem.text for problem in problems)
        )


def _key(record: Record) -> tuple[str, str, str]:
    return record.header.item, record.header.identity, record.header.digest
