"""Finds pending bytes that need no download: in the staged version, or in another item."""

import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from operator import attrgetter, itemgetter
from typing import NamedTuple

from stagein.destination.readiness import entry_problem
from stagein.destination.receipt import read_marks
from stagein.hashing import Checksums, chunks_of
from stagein.model import Copy, Digests, FileEntry, Item
from stagein.progress import current_progress
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.threads import cpu_map
from stagein.spool import Index, Keys, Mapped, Spool, Subset, batched
from stagein.staging.job import Job
from stagein.staging.plan import Pending, Plan
from stagein.transfer.reuse import LocalCopy, copies_in, offsets_of

_MOST_ALIKE = 1000  # items that share one download, and so one step


class _Guess(NamedTuple):
    """A range of a staged file that may be an object of the new version."""

    copy: LocalCopy
    size: int
    algorithms: tuple[str, ...]


def with_reuse(job: Job, plan: Plan) -> Plan:
    """Returns the plan with what each pending item can take from this disk."""
    pending, known = plan.pending, None
    if plan.published and not job.options.force and (some := Subset.where(pending, _could_reuse)):
        known = _Staged(job, plan, Mapped(attrgetter("item"), some))
    originals = _originals(pending)

    def changes() -> Iterator[tuple[int, Pending]]:
        for position, todo in enumerate(pending if known or originals else ()):
            copies = known.copies_for(todo.item) if known and _could_reuse(todo) else {}
            first = originals[position] if originals else position
            if first != position and len(copies) < len(todo.item.objects):
                yield position, replace(todo, same_as=pending[first].item)
            elif copies:
                yield position, replace(todo, local=copies)

    return replace(plan, pending=pending.patched(changes()))


def _originals(pending: Sequence[Pending]) -> Sequence[int]:
    """For each position, that of the first item with the same bytes. Empty if all differ."""
    contents = Keys(
        todo.item.sha256 or repr([part.digests for part in todo.item.objects])
        if _could_reuse(todo)
        else None
        for todo in pending
    )
    originals = array("I")
    for positions in contents.repeats():
        originals = originals or array("I", range(len(pending)))
        for alike in batched(positions, _MOST_ALIKE):
            for position in alike:
                originals[position] = alike[0]
    return originals


def _could_reuse(todo: Pending) -> bool:
    item = todo.item
    is_provable = isinstance(item.sink, Copy) and all(part.digests for part in item.objects)
    return is_provable and bool(item.size) and not (todo.refusal or todo.adoptable)


class _Staged:
    """The staged files by their digests: from the records, or by reading likely ranges."""

    def __init__(self, job: Job, plan: Plan, wanted: Sequence[Item]) -> None:
        self._root = job.destination.root
        marks = read_marks(job.destination)

        def files() -> Iterator[FileEntry]:
            entries = (entry for record in plan.published for entry in record.entries())
            return (entry for entry in entries if entry.kind == "file" and entry.path not in marks)

        hashes = ({item.sha256, *(part.sha256 for part in item.objects)} for item in wanted)
        needed = Keys(chain.from_iterable(hashes))
        copies = Spool(
            (_key((("sha256", str(entry.sha256)),)), self._whole(entry.path))
            for entry in (files() if needed else ())
            if entry.sha256 in needed and not entry_problem(self._root, entry)
        )
        self._copies = Index(copies, itemgetter(0))

        joins = Subset.where(wanted, lambda item: item.objects[1:])
        staged = Keys(record.header.item for record in (plan.published if joins else ()))
        guesses = Spool(self._in_old_joins(item for item in joins if item.path in staged))
        guesses.extend(self._in_dropped_files(files(), plan, wanted))
        if guesses:
            current_progress().start("verify", sum(guess.size for guess in guesses))
            found = map(_key, cpu_map(_digests_of, guesses))
            copies.extend(zip(found, (guess.copy for guess in guesses), strict=True))
            self._copies = Index(copies, itemgetter(0))

    def copies_for(self, item: Item) -> dict[int, LocalCopy]:
        if whole := self._copy_with((("sha256", str(item.sha256)),)):
            return copies_in(whole.file, item)
        found = ((part, self._copy_with(each.digests)) for part, each in enumerate(item.objects))
        return {part: copy for part, copy in found if copy}

    def _copy_with(self, digests: Digests) -> LocalCopy | None:
        return found[1] if (found := self._copies.get(_key(digests))) else None

    def _whole(self, path: str) -> LocalCopy:
        return LocalCopy(f"{self._root}/{path}")

    def _in_old_joins(self, items: Iterable[Item]) -> Iterator[_Guess]:
        """A receipt has no hashes of parts, so each is looked for at its place in the old file."""
        for item in items:
            file = self._whole(item.path).file
            if os.path.isfile(file) and not os.path.islink(file):
                found, old_size = self.copies_for(item), os.path.getsize(file)
                for part, offset in enumerate(offsets_of(item)):
                    size, digests = item.objects[part].size or 0, item.objects[part].digests
                    if part not in found and offset + size <= old_size:
                        yield _Guess(LocalCopy(file, offset), size, tuple(dict(digests)))

    def _in_dropped_files(
        self, files: Iterable[FileEntry], plan: Plan, wanted: Sequence[Item]
    ) -> Iterator[_Guess]:
        """A file that may have been renamed, in a list whose hash the receipt does not keep."""
        objects = (part for item in wanted for part in item.objects if not part.sha256)
        algorithms = {part.size: tuple(dict(part.digests)) for part in objects}
        for entry in files if algorithms else ():
            is_likely = entry.size in algorithms and plan.drops(entry.path)
            if is_likely and not entry_problem(self._root, entry):
                yield _Guess(self._whole(entry.path), entry.size, algorithms[entry.size])


def _key(digests: Digests) -> str:
    return " ".join(chain.from_iterable(digests))


def _digests_of(guess: _Guess) -> Digests:
    checksums = Checksums(guess.algorithms, guess.size)
    with suppress(OSError):
        for chunk in chunks_of(guess.copy.file, guess.copy.offset, guess.size):
            raise_if_cancelled()
            checksums.update(chunk)
            current_progress().advance(len(chunk))
    return tuple(checksums.digests().items())
