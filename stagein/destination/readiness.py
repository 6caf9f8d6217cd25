"""Whether what a receipt lists is on disk, judged by metadata alone."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stagein.destination.activity import why_not_staged
from stagein.destination.durable import disk_errors
from stagein.destination.layout import DamagedState, Destination
from stagein.destination.receipt import Receipt, read_marks, read_receipt, stream_records
from stagein.destination.records import Record
from stagein.errors import NotReady, bullets
from stagein.model import FileEntry
from stagein.paths import matches, plain_glob

MODIFIED = "modified since it was staged"  # as its mtime says, while its size is right
_SHORTEST_PREFIX = 4  # a version's first few digits are enough, as with a git commit
_SECOND_NS = 10**9
_IS_KIND = {"file": stat.S_ISREG, "link": stat.S_ISLNK, "folder": stat.S_ISDIR}


class Problem(NamedTuple):
    path: str
    problem: str

    @property
    def text(self) -> str:
        return self.problem if self.path == "." else f"{self.path}: {self.problem}"


@dataclass(frozen=True)
class Readiness:
    """What `check` found. It is true if the data is ready."""

    dest: Path
    receipt: Receipt | None
    problems: list[Problem]
    changed_mutable: list[Problem] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def version(self) -> str | None:
        return self.receipt.version if self.receipt else None

    @property
    def error(self) -> NotReady | None:
        return None if self.ok else self.as_error()

    def as_error(self) -> NotReady:
        listed = (problem.text for problem in self.problems)
        error = NotReady(f"{self.dest} is not ready. `stagein sync` stages it.{bullets(listed)}")
        error.result = self
        return error

    def __bool__(self) -> bool:
        return self.ok


def entry_problem(root: object, entry: FileEntry) -> str | None:
    location = f"{root}/{entry.path}"
    try:
        found = os.lstat(location)
    except (FileNotFoundError, NotADirectoryError):
        return "missing"
    except OSError as error:
        return f"unreadable: {error.strerror}"
    if not _IS_KIND[entry.kind](found.st_mode):
        return f"no longer a {entry.kind}"
    if entry.kind == "link" and (target := os.readlink(location)) != entry.link_target:
        return f"links to {target}, not to {entry.link_target}"
    if entry.kind == "file":
        if found.st_size != entry.size:
            return f"{found.st_size:,} bytes, not {entry.size:,}"
        # A copy by tar, or onto a coarser file system, keeps only whole seconds.
        mtime = found.st_mtime_ns
        if mtime != entry.mtime_ns and mtime != entry.mtime_ns // _SECOND_NS * _SECOND_NS:
            return MODIFIED
    return None


def record_problems(record: Record, marks: Mapping[str, str]) -> Iterator[Problem]:
    for entry in record.entries():
        if problem := entry_problem(record.root, entry) or marks.get(entry.path):
            yield Problem(entry.path, problem)


def is_intact(record: Record, marks: Mapping[str, str], mutable: Sequence[str]) -> bool:
    return all(matches(found.path, mutable) for found in record_problems(record, marks))


def check(
    destination: Destination, only: Sequence[str] = (), expect: str | None = None
) -> Readiness:
    """Compares the disk with the receipt. It takes no lock, so it looks again after a publish."""
    with disk_errors(destination.root):
        while True:
            before = _publish_stamp(destination)
            try:
                readiness = _look(destination, only, expect)
            except DamagedState as error:
                readiness = Readiness(destination.root, None, [Problem(".", str(error))])
            if _publish_stamp(destination) == before:
                return readiness


def _publish_stamp(destination: Destination) -> tuple[bool, int]:
    publishing = destination.journal.exists()
    return publishing, destination.receipt.stat().st_mtime_ns if destination.receipt.exists() else 0


def _look(destination: Destination, only: Sequence[str], expect: str | None) -> Readiness:
    if destination.journal.exists():
        return Readiness(
            destination.root, None, [Problem(".", "an update is being published, or was cut off")]
        )
    receipt = read_receipt(destination)
    if receipt is None:
        return Readiness(destination.root, None, [Problem(".", why_not_staged(destination))])
    readiness = Readiness(destination.root, receipt, [])
    if receipt.origin.only and not (
        only and set(map(plain_glob, only)) <= set(receipt.origin.only)
    ):
        flags = " ".join(f"--only {glob!r}" for glob in receipt.origin.only)
        why = f"only a part is staged, with {flags}; give the same here to check that part"
        readiness.problems.append(Problem(".", why))
    prefix = receipt.version if expect is None else expect.strip().lower()
    if len(prefix) < _SHORTEST_PREFIX or not receipt.version.startswith(prefix):
        readiness.problems.append(Problem(".", f"holds version {receipt.version}, not {expect}"))
    marks = read_marks(destination)
    if "." in marks:
        readiness.problems.append(Problem(".", marks["."]))
    for record in stream_records(destination, receipt):
        for found in record_problems(record, marks) if record.header.role != "spare" else ():
            mutable = matches(found.path, receipt.origin.mutable)
            (readiness.changed_mutable if mutable else readiness.problems).append(found)
    return readiness
