"""Before the first byte: what would stop the publish, which files can be adopted, and the room."""

import logging
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

from stagein.destination.access import Access
from stagein.destination.collisions import Collisions, in_the_way
from stagein.destination.disk_space import DiskSpace, free_bytes
from stagein.destination.durable import disk_errors, opened
from stagein.destination.hold import without_holders
from stagein.destination.ownership import Ownership, unmodified
from stagein.destination.previous import kept_bytes, make_room
from stagein.destination.readiness import entry_problem
from stagein.destination.receipt import added_indexes, read_marks, write_marks
from stagein.destination.waiting import Wait
from stagein.errors import DestinationError, StageinError
from stagein.formats.names import folder_of
from stagein.hashing import PIECES, Checksums
from stagein.manifest_kinds import traits_of
from stagein.model import STATE_FOLDER, Copy, CutSamples, Decompress, FileEntry, Item, Untar
from stagein.paths import matches
from stagein.progress import current_progress
from stagein.runtime.threads import cpu_map
from stagein.spool import Keys, Spool, Subset, batched
from stagein.staging.in_place import is_its_own_source
from stagein.staging.job import Job
from stagein.staging.plan import Pending, Plan
from stagein.staging.proofs import is_proven_in_segments
from stagein.staging.selection import top_folder
from stagein.staging.versions import final_digests, is_unconfirmed
from stagein.tree import is_folder, lstat, walk
from stagein.units import format_size

_INODES_FOR_AN_ITEM = 2
_JUDGED_AT_ONCE = 10_000
_log = logging.getLogger(__name__)


def preflight(job: Job, plan: Plan, reads_files: bool = True) -> Plan:
    """Returns the plan with what was found out about each pending item.

    Without `reads_files`, a file that has an item's place and size is taken to be adoptable.
    """
    kept = Subset.where(plan.present, lambda record: record.root == job.destination.root)
    with closing(Ownership(plan.published, kept)) as owners:
        return replace(plan, pending=_Preflight(job, plan, owners).run(reads_files))


class _Candidate(NamedTuple):
    """A pending item whose place a file has taken, so that their contents decide."""

    position: int
    todo: Pending
    is_foreign: bool
    differs: bool = False


class _Preflight:
    def __init__(self, job: Job, plan: Plan, owners: Ownership) -> None:
        self._destination, self._options, self._plan = job.destination, job.options, plan
        self._job = job
        self._root, self._owners = job.destination.root, owners
        self._indexes = added_indexes(job.destination)
        self._blocked: dict[str, None] = {}  # the paths that are in the way, each once

    def run(self, reads_files: bool) -> Spool[Pending]:
        collisions, pending = self._collisions(), self._plan.pending
        self._foresee(collisions, self._state_folders(), ())
        tarballs, candidates = Spool[tuple[int, Pending]](), Spool[_Candidate]()
        for batch in batched(enumerate(pending), _JUDGED_AT_ONCE):
            tarballs.extend(pair for pair in batch if isinstance(pair[1].item.sink, Untar))
            files = {t.item.path: (at, t) for at, t in batch if not isinstance(t.item.sink, Untar)}
            candidates.extend(self._worth_comparing(files, self._foresee(collisions, (), files)))
        folders = self._folders_in_use(tarballs, collisions.access)
        indexes = self._foresee(collisions, folders, self._certain_indexes())
        self._blocked |= {path: None for path, is_foreign in indexes.items() if is_foreign}
        with suppress(FileNotFoundError), opened(self._destination.hold, os.O_RDWR):
            pass

        judged: Iterable[_Candidate] = candidates
        if reads_files and candidates:
            size = sum(each.todo.item.disk_size or 0 for each in candidates)
            current_progress().start("verify", size)
            judged = cpu_map(self._compared, candidates)
        pending = pending.patched(self._noting_differences(judged))
        collisions.require_no_source(self._blocked)
        if self._blocked and not self._options.overwrite:
            raise in_the_way(self._root, self._blocked)

        obstacles_in = cache(lambda folder: tuple(self._obstacles(folder)))
        return pending.patched(
            (position, replace(todo, obstacles=obstacles_in(top_folder(todo.item.sink))))
            for position, todo in tarballs
            if isinstance(todo.item.sink, Untar)
        )

    def _foresee(
        self, collisions: Collisions, folders: Iterable[str], files: Iterable[str]
    ) -> dict[str, bool]:
        blocked, present = collisions.foresee(folders, files)
        self._blocked |= dict.fromkeys(blocked)
        return present

    def _noting_differences(self, judged: Iterable[_Candidate]) -> Iterator[tuple[int, Pending]]:
        """Also marks a staged file that has just read wrong, in case no update replaces it."""
        disproven = {}
        for position, todo, is_foreign, differs in judged:
            if is_foreign and differs:
                self._blocked[todo.item.path] = None
            owner = self._owners.of(todo.item.path) if differs else None
            is_same_item = owner and owner.record.header.identity == todo.item.identity
            if owner and is_same_item and not entry_problem(self._root, owner.entry):
                disproven[todo.item.path] = "content is not what the manifest's hash says"
            yield position, todo
        if disproven:
            write_marks(self._destination, read_marks(self._destination) | disproven)

    def _collisions(self) -> Collisions:
        mutable = self._options.mutable_globs
        return Collisions(
            self._root, self._owners, lambda step: None, mutable, self._indexes, self._plan.sources
        )

    def _state_folders(self) -> Iterator[str]:
        """Those that files will be renamed into."""
        state = self._destination
        for folder in (state.catalog, state.previous, state.aside, state.displaced):
            yield f"{STATE_FOLDER}/{folder.name}"

    def _folders_in_use(
        self, tarballs: Sequence[tuple[int, Pending]], access: Access
    ) -> Iterator[str]:
        """Those that tarballs' files will be renamed into. One is taken to keep those it had.

        In the same pass, it raises for an outgoing file that cannot be removed.
        """
        sinks = (todo.item.sink for _, todo in tarballs)
        yield from (top_folder(sink) for sink in sinks if isinstance(sink, Untar))
        outgoing = self._outgoing(Keys(todo.item.path for _, todo in tarballs))
        for (folder, is_unpacked), files in groupby(outgoing, itemgetter(0, 1)):
            if is_unpacked:
                yield folder
            found = lstat(self._root / folder)
            is_sticky = found and found.st_mode & stat.S_ISVTX  # only then do its files differ
            for *_, path in files if is_sticky else islice(files, 1):
                access.require_removable(path)

    def _outgoing(self, tarballs: Set[str]) -> Iterator[tuple[str, bool, str]]:
        """Each file that is to go: its folder, if it is of `tarballs`, and its path."""
        yield STATE_FOLDER, False, f"{STATE_FOLDER}/{self._destination.receipt.name}"
        plan = self._plan
        pending = Keys(todo.item.path for todo in (plan.pending if plan.published else ()))
        for record in plan.published:
            item, role = record.header.item, record.header.role
            is_replaced = role == "data" and item in pending
            if role != "data" or is_replaced or item not in plan.named:
                is_unpacked = is_replaced and item in tarballs
                for entry in record.entries():
                    yield entry.path.rpartition("/")[0], is_unpacked, entry.path

    def _certain_indexes(self) -> list[str]:
        """The indexes that will be written, unless an equal one could be here with its shards."""
        manifest = self._plan.manifest
        traits = traits_of(manifest.kind)
        if not traits.top_index:
            return []
        if any(os.path.lexists(self._root / item.path) for item in manifest.items):
            return []
        if not (name := traits.folder_index):
            return [traits.top_index]
        return [traits.top_index, *{os.path.join(folder_of(i.path), name) for i in manifest.items}]

    def _worth_comparing(
        self, pending: Mapping[str, tuple[int, Pending]], present: Mapping[str, bool]
    ) -> Iterator[_Candidate]:
        for path, is_foreign in present.items():
            if found := lstat(f"{self._root}/{path}"):
                position, todo = pending[path]
                item = todo.item
                is_source = path in self._plan.sources.read and is_its_own_source(
                    self._job, self._plan.manifest, item
                )
                adoptable = self._may_be_adopted(item, found)
                if is_source:  # it is read where it lies, with or without a hash, and never copied
                    if not todo.refusal:
                        yield _Candidate(position, replace(todo, adoptable=True), False)
                elif found.st_size != item.disk_size and not isinstance(item.sink, CutSamples):
                    self._blocked |= {path: None} if is_foreign else {}
                elif final_digests(item) and (adoptable or is_foreign):
                    yield _Candidate(position, replace(todo, adoptable=adoptable), is_foreign)

    def _may_be_adopted(self, item: Item, found: os.stat_result) -> bool:
        """Whether the file in its place is worth hashing, since no record shows it to differ."""
        if self._options.force or not isinstance(item.sink, Copy | Decompress):
            return False
        if isinstance(item.sink, Decompress):  # its identity has a tag, which may move by itself
            return not item.is_hashed
        owner = self._owners.of(item.path)
        if not (owner and owner.record.header.identity) or item.executable:  # it may lack the bit
            return True
        is_same_item = owner.record.header.identity == item.identity
        is_touched = owner.entry.mtime_ns != found.st_mtime_ns
        return is_touched or (is_same_item and is_proven_in_segments(owner.record))

    def _compared(self, candidate: _Candidate) -> _Candidate:
        todo = candidate.todo
        path, expected = todo.item.path, final_digests(todo.item)
        with suppress(OSError):
            found = os.lstat(self._root / path)
            checksums = Checksums({"sha256", PIECES, *expected}, found.st_size)
            checksums.read(self._root / path, current_progress().advance)
            if expected.items() <= checksums.digests().items():
                entry = checksums.entry(path, found.st_mtime_ns)
                return candidate._replace(todo=replace(todo, found=entry))
        return candidate._replace(todo=replace(todo, adoptable=False), differs=True)

    def _obstacles(self, folder: str) -> Iterator[tuple[str, StageinError]]:
        """The folders that a tarball must not make in `folder`, each with the error if it does."""
        top = self._root / folder
        for name, child in walk(top, lambda _: False) if is_folder(top) else ():
            if child.is_file(follow_symlinks=False):
                continue
            path = os.path.join(folder, name)
            try:
                with disk_errors("Cannot publish"):
                    blocked = os.path.isdir(child) and self._collisions().foresee([path], ())[0]
                if blocked and not self._options.overwrite:
                    yield path, in_the_way(self._root, [path])
            except StageinError as error:
                yield path, error


def reserve_space(job: Job, plan: Plan, space: DiskSpace) -> int:
    """Claims the disk that the plan needs, and with --replace makes that room.

    Returns how many files of dropped items it has deleted for that.
    """
    destination, pruned = job.destination, 0
    needed, inodes = plan.disk_needed, _INODES_FOR_AN_ITEM * len(plan.pending)
    space.make_room = partial(make_room, destination)
    try:
        space.reserve(needed, inodes)
    except DestinationError as error:
        if not job.options.replace or any(todo.refusal for todo in plan.pending):
            raise
        if is_unconfirmed(job, plan):
            raise DestinationError(
                f"{error} With --expect, --replace deletes nothing here: this source's version "
                "shows only once it is fetched."
            ) from None
        gain = sum(entry.size for entry, _ in _outdated(job, plan))
        room = free_bytes(destination.root) + kept_bytes(destination)
        if room + gain < needed + job.options.min_free:
            raise  # deleting would not be enough, so the old version stays whole
        _log.warning("Deleting %s of outdated files to make room.", format_size(gain))
        wait = Wait(job.options.wait, job.options.drain)
        with without_holders(destination, "--replace may not delete its files", wait):
            write_marks(destination, read_marks(destination) | {".": "being replaced by an update"})
            for entry, is_dropped in _outdated(job, plan):
                os.unlink(destination.root / entry.path)
                pruned += is_dropped
        space.reserve(needed, inodes)
    return pruned


def _outdated(job: Job, plan: Plan) -> Iterator[tuple[FileEntry, bool]]:
    """The old files of changed items, and of dropped ones, which get True."""
    changed = Keys(todo.item.path for todo in plan.pending if not todo.adoptable)
    originals, mutable = plan.sources.originals, job.options.mutable_globs
    for record in plan.published:
        item, role = record.header.item, record.header.role
        if role != "derived" and (item in changed or plan.drops(item)):
            for entry in unmodified(record.root, record.entries()):
                is_ours = entry.path not in originals and not matches(entry.path, mutable)
                if entry.kind == "file" and is_ours:
                    yield entry, item not in changed
