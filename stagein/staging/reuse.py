"""Finds pending bytes that need no download: in the staged version, or in another item."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from stagein.destination.readiness import entry_problem
from stagein.destination.receipt import read_marks
from stagein.hashing import Checksums, chunks_of
from stagein.model import Copy, Digests, FileEntry, Item
from stagein.progress import current_progress
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.threads import cpu_map
from stagein.staging.job import Job
from stagein.staging.plan import Pending, Plan
from stagein.transfer.reuse import LocalCopy, copies_in, offsets_of


class _Guess(NamedTuple):
    """A range of a staged file that may be an object of the new version."""

    copy: LocalCopy
    size: int
    algorithms: tuple[str, ...]


def with_reuse(job: Job, plan: Plan) -> Plan:
    """Returns the plan with what each pending item can take from this disk."""
    wanted = [todo.item for todo in plan.pending if _could_reuse(todo)]
    known = _Staged(job, plan, wanted) if wanted and not job.options.force else None
    first_with: dict[object, Item] = {}
    pending = []
    for todo in plan.pending:
        item = todo.item
        if _could_reuse(todo):
            copies = known.copies_for(item) if known else {}
            content = item.sha256 or tuple(part.digests for part in item.objects)
            first = first_with.setdefault(content, item)
            if first is not item and len(copies) < len(item.objects):
                todo = replace(todo, same_as=first)  # noqa: PLW2901
            elif copies:
                todo = replace(todo, local=copies)  # noqa: PLW2901
        pending.append(todo)
    return replace(plan, pending=pending)


def _could_reuse(todo: Pending) -> bool:
    item = todo.item
    is_provable = isinstance(item.sink, Copy) and all(part.digests for part in item.objects)
    return is_provable and bool(item.size) and not (todo.refusal or todo.adoptable)


class _Staged:
    """The staged files by their digests: from the records, or by reading likely ranges."""

    def __init__(self, job: Job, plan: Plan, wanted: Sequence[Item]) -> None:
        self._root = job.destination.root
        self._copies: dict[Digests, LocalCopy] = {}
        sizes = {part.size for item in wanted for part in item.objects}
        sizes.update(item.size for item in wanted)
        marks = read_marks(job.destination)
        entries = [
            entry
            for record in plan.published
            for entry in record.entries()
            if entry.kind == "file" and entry.size in sizes and entry.path not in marks
        ]
        needed = {part.sha256 for item in wanted for part in item.objects}
        needed.update(item.sha256 for item in wanted)
        for entry in entries:
            if entry.sha256 in needed and not entry_problem(self._root, entry):
                self._copies[(("sha256", str(entry.sha256)),)] = self._whole(entry.path)

        staged = {record.header.item for record in plan.published}
        named = {item.path for item in plan.manifest.items} | plan.unselected
        guesses = [
            *self._in_old_joins([item for item in wanted if item.path in staged]),
            *self._in_dropped_files([e for e in entries if e.path not in named], wanted),
        ]
        if guesses:
            current_progress().start("verify", sum(guess.size for guess in guesses))
            self._copies |= zip(
                cpu_map(_digests_of, guesses), (g.copy for g in guesses), strict=True
            )

    def copies_for(self, item: Item) -> dict[int, LocalCopy]:
        if whole := self._copies.get((("sha256", str(item.sha256)),)):
            return copies_in(whole.file, item)
        found = ((part, self._copies.get(each.digests)) for part, each in enumerate(item.objects))
        return {part: copy for part, copy in found if copy}

    def _whole(self, path: str) -> LocalCopy:
        return LocalCopy(f"{self._root}/{path}")

    def _in_old_joins(self, items: Sequence[Item]) -> Iterator[_Guess]:
        """A receipt has no hashes of parts, so each is looked for at its place in the old file."""
        for item in items:
            file = self._whole(item.path).file
            if item.objects[1:] and os.path.isfile(file) and not os.path.islink(file):
                found, old_size = self.copies_for(item), os.path.getsize(file)
                for part, offset in enumerate(offsets_of(item)):
                    size, digests = item.objects[part].size or 0, item.objects[part].digests
                    if part not in found and offset + size <= old_size:
                        yield _Guess(LocalCopy(file, offset), size, tuple(dict(digests)))

    def _in_dropped_files(
        self, dropped: Sequence[FileEntry], wanted: Sequence[Item]
    ) -> Iterator[_Guess]:
        """A file that may have been renamed, in a list whose hash the receipt does not keep."""
        objects = (part for item in wanted for part in item.objects if not part.sha256)
        algorithms = {part.size: tuple(dict(part.digests)) for part in objects}
        for entry in dropped:
            if entry.size in algorithms and not entry_problem(self._root, entry):
                yield _Guess(self._whole(entry.path), entry.size, algorithms[entry.size])


def _digests_of(guess: _Guess) -> Digests:
    checksums = Checksums(guess.algorithms, guess.size)
    with suppress(OSError):
        for chunk in chunks_of(guess.copy.file, guess.copy.offset, guess.size):
            raise_if_cancelled()
            checksums.update(chunk)
            current_progress().advance(len(chunk))
    return tuple(checksums.digests().items())
