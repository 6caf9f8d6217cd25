"""Whether what a receipt lists is on disk, judged by metadata alone."""

import os
import re
import stat
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stagein.destination.activity import why_not_staged
from stagein.destination.durable import disk_errors
from stagein.destination.hidden import location
from stagein.destination.layout import DamagedState, Destination
from stagein.destination.part import Part
from stagein.destination.receipt import (
    Origin,
    Receipt,
    has_marks,
    read_marks,
    read_receipt,
    stream_records,
)
from stagein.destination.records import Record, Records
from stagein.destination.suspects import suspects_in
from stagein.destination.waiting import WaitingUpdate, waiting_update
from stagein.errors import NotReady, UsageError, bullets
from stagein.model import FileEntry
from stagein.paths import matches
from stagein.tree import stamp_of
from stagein.units import counted

MISSING = "missing"
MODIFIED = "modified since it was staged"  # as its mtime says, while its size is right
LEFT_OVER = "left over from another version or part"
_DRAINING = "an update goes first, once the jobs that hold it have ended"
_ADVICE = {
    LEFT_OVER: "`stagein sync` takes those out of the folder, and fetches nothing for that.",
    _DRAINING: "Give it a longer --wait.",
}
_SHORTEST_PREFIX = 4  # a version's first few digits are enough, as with a git commit
_FILES_WORTH_A_QUICK_PASS = 1000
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
    leftovers: list[str] = field(default_factory=list)  # that format 1 has left in the tree
    waiting: WaitingUpdate | None = None

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def version(self) -> str | None:
        return self.receipt.version if self.receipt else None

    @property
    def part(self) -> Part:
        """What is staged, which may be more than was asked for."""
        return self.receipt.origin.part if self.receipt else Part()

    @property
    def only(self) -> list[str]:
        return list(self.part.only)

    @property
    def exclude(self) -> list[str]:
        return list(self.part.exclude)

    @property
    def split(self) -> str | None:
        return str(self.part.split) if self.part.split else None

    @property
    def path(self) -> str:
        """The folder to give a loader. A first part has one of its own, with its indexes."""
        if not (self.receipt and self.receipt.origin.is_first):
            return str(self.dest)
        from stagein.destination.first_view import first_view

        return str(first_view(Destination(self.dest), self.receipt))

    @property
    def error(self) -> NotReady | None:
        return None if self.ok else self.as_error()

    def as_error(self) -> NotReady:
        kinds = {problem.problem for problem in self.problems}
        advice = _ADVICE.get(kinds.pop()) if len(kinds) == 1 else None
        said = f"{self.dest} is not ready. {advice or '`stagein sync` stages it.'}"
        listed = bullets(problem.text for problem in self.problems)
        error = NotReady(said + f" {self.waiting}" * bool(self.waiting) + listed)
        error.result = self
        return error

    def __bool__(self) -> bool:
        return self.ok


def is_version(given: str, version: str) -> bool:
    prefix = given.strip().lower()
    return len(prefix) >= _SHORTEST_PREFIX and version.startswith(prefix)


def require_version(given: object) -> None:
    """Raises for an --expect that no version could meet."""
    if not (isinstance(given, str) and re.fullmatch(r"\s*[0-9a-fA-F]{4,12}\s*", given)):
        raise UsageError(
            f"--expect {given!r} is not a version. Give its 12 hex digits, or the first 4 or more, "
            "as `stagein check` and `stagein plan` show them."
        )


def entry_problem(root: Path | str, entry: FileEntry) -> str | None:
    file = location(root, entry.path)
    try:
        found = os.lstat(file)
    except (FileNotFoundError, NotADirectoryError):
        return MISSING
    except OSError as error:
        return f"unreadable: {error.strerror}"
    if not _IS_KIND[entry.kind](found.st_mode):
        return f"no longer a {entry.kind}"
    if entry.kind == "link" and (target := os.readlink(file)) != entry.link_target:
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
    entries = record.entries()
    if record.header.files >= _FILES_WORTH_A_QUICK_PASS and os.path.isdir(record.root):
        suspects = suspects_in(Records(record.list_file, record.root), marks, record)
        entries = (entry for _, entry in suspects)
    for entry in entries:
        if problem := entry_problem(record.root, entry) or marks.get(entry.path):
            yield Problem(entry.path, problem)


def is_intact(record: Record, marks: Mapping[str, str], mutable: Sequence[str]) -> bool:
    return all(matches(found.path, mutable) for found in record_problems(record, marks))


def is_as_recorded(destination: Destination, receipt: Receipt) -> bool:
    """Whether nothing is marked, and every file of the version is as its record says.

    Mutable files do not count. It is as quick as `check`, and stops at the first problem. The
    caller holds the lock.
    """
    if has_marks(destination, receipt.origin.mutable):
        return False
    with closing(_differences(stream_records(destination, receipt), {})) as found:
        mutable = receipt.origin.mutable
        return all(each.problem != LEFT_OVER and matches(each.path, mutable) for each in found)


def leftovers_in(records: Iterable[Record]) -> Iterator[str]:
    """The files that stagein wrote for another version or part, and that are still there."""
    for record in records:
        for entry in record.entries() if record.header.role == "spare" else ():
            if _is_left_over(record.root, entry):
                yield entry.path


def _is_left_over(root: Path, spare: FileEntry) -> bool:
    return spare.kind != "folder" and os.path.lexists(f"{root}/{spare.path}")


def leftovers_note(paths: Sequence[str]) -> str:
    return f"{counted(len(paths), 'file')} {LEFT_OVER}. {_ADVICE[LEFT_OVER]}{bullets(paths)}"


def part_note(origin: Origin) -> str:
    which = "the first part of the manifest" if origin.is_first else "a part of the manifest"
    return f"Only {which} is staged: {origin.part.flags}."


def check(
    destination: Destination,
    only: str | Sequence[str] = (),
    expect: str | None = None,
    *,
    exclude: str | Sequence[str] = (),
    split: str | None = None,
    exact: bool = False,
) -> Readiness:
    """Compares the disk with the receipt. It takes no lock, so it looks again after a publish."""
    asked = Part.of(only, exclude, split)
    with disk_errors(destination.root):
        while True:
            before = _publish_stamp(destination)
            try:
                readiness = _look(destination, asked, expect)
            except DamagedState as error:
                readiness = Readiness(destination.root, None, [Problem(".", str(error))])
            if _publish_stamp(destination) == before:
                break
    if exact:
        readiness.problems.extend(Problem(path, LEFT_OVER) for path in readiness.leftovers)
    return readiness


def drained(destination: Destination) -> Readiness:
    """What a job is told while a drain keeps it waiting. The files are not looked at."""
    problems = [Problem(".", _DRAINING)]
    with disk_errors(destination.root):
        receipt = read_receipt(destination)
    return Readiness(destination.root, receipt, problems, waiting=waiting_update(destination))


def _publish_stamp(destination: Destination) -> tuple[object, ...]:
    files = destination.receipt, destination.records  # an upgrade changes their names
    return destination.journal.exists(), files, *map(stamp_of, files)


def _look(destination: Destination, asked: Part, expect: str | None) -> Readiness:
    if destination.journal.exists():
        return Readiness(
            destination.root, None, [Problem(".", "an update is being published, or was cut off")]
        )
    receipt = read_receipt(destination)
    if receipt is None:
        return Readiness(destination.root, None, [Problem(".", why_not_staged(destination))])
    readiness = Readiness(destination.root, receipt, [], waiting=waiting_update(destination))
    if not receipt.origin.part.covers(asked):
        readiness.problems.append(Problem(".", _why_not_covered(receipt.origin, asked)))
    if expect is not None and not is_version(expect, receipt.version):
        readiness.problems.append(Problem(".", f"holds version {receipt.version}, not {expect}"))
    marks = read_marks(destination)
    if "." in marks:
        readiness.problems.append(Problem(".", marks["."]))
    for found in _differences(stream_records(destination, receipt), marks):
        if found.problem == LEFT_OVER:
            readiness.leftovers.append(found.path)
        elif matches(found.path, receipt.origin.mutable):
            readiness.changed_mutable.append(found)
        else:
            readiness.problems.append(found)
    return readiness


def _differences(records: Records, marks: Mapping[str, str]) -> Generator[Problem, None, None]:
    """The problems and the leftovers, in the order of the records."""
    with closing(suspects_in(records, marks)) as suspects:
        for role, entry in suspects:
            if role != "spare":
                if problem := entry_problem(records.root, entry) or marks.get(entry.path):
                    yield Problem(entry.path, problem)
            elif _is_left_over(records.root, entry):
                yield Problem(entry.path, LEFT_OVER)


def _why_not_covered(origin: Origin, asked: Part) -> str:
    staged = origin.part
    if asked.split and asked.split != staged.split:
        held = f"share {staged.split}" if staged.split else "all shares"
        return f"holds {held}, not share {asked.split}"
    which = "only the first part is staged so far" if origin.is_first else "only a part is staged"
    return f"{which}, with {staged.flags}; give the same here to check that part"
