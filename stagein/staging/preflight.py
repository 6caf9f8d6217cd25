"""Before the first byte: what would stop the publish, which files can be adopted, and the room."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial

from stagein.destination.collisions import Collisions, in_the_way
from stagein.destination.disk_space import DiskSpace, bytes_under, free_bytes
from stagein.destination.durable import disk_errors, opened
from stagein.destination.hold import without_holders
from stagein.destination.ownership import Ownership, unmodified
from stagein.destination.previous import make_room
from stagein.destination.receipt import added_indexes, read_marks, write_marks
from stagein.destination.waiting import Wait
from stagein.errors import DestinationError, StageinError
from stagein.hashing import PIECES, Checksums
from stagein.model import STATE_FOLDER, Copy, CutSamples, FileEntry, Untar
from stagein.paths import matches
from stagein.progress import current_progress
from stagein.runtime.threads import cpu_map
from stagein.shards.files import MDS_INDEX, SIZES, WIDS_INDEX, folder_of
from stagein.staging.job import Job
from stagein.staging.plan import Pending, Plan
from stagein.staging.selection import top_folder
from stagein.staging.versions import final_digests, is_unconfirmed
from stagein.tree import is_folder, lstat, walk
from stagein.units import format_size

_INODES_FOR_AN_ITEM = 2
_log = logging.getLogger(__name__)


def preflight(job: Job, plan: Plan, reads_files: bool = True) -> Plan:
    """Returns the plan with what was found out about each pending item.

    Without `reads_files`, a file that has an item's place and size is taken to be adoptable.
    """
    kept = [record for record in plan.present.values() if record.root == job.destination.root]
    with closing(Ownership(plan.published, kept)) as owners:
        return replace(plan, pending=_Preflight(job, plan, owners).run(reads_files))


class _Preflight:
    def __init__(self, job: Job, plan: Plan, owners: Ownership) -> None:
        self._destination, self._options, self._plan = job.destination, job.options, plan
        self._root, self._owners = job.destination.root, owners
        self._indexes = added_indexes(job.destination)
        self._pending = {todo.item.path: todo for todo in plan.pending}
        self._differing = set(self._certain_indexes())  # paths whose files will not stay

    def run(self, reads_files: bool) -> list[Pending]:
        files = [p for p, todo in self._pending.items() if not isinstance(todo.item.sink, Untar)]
        collisions = self._collisions()
        blocked, present = collisions.foresee(self._folders(), [*files, *self._differing])
        for path in self._outgoing():
            collisions.access.require_removable(path)
        with suppress(FileNotFoundError), opened(self._destination.hold, os.O_RDWR):
            pass

        candidates = list(self._worth_comparing(present))
        if reads_files and candidates:
            current_progress().start("verify", sum(c.item.disk_size or 0 for c in candidates))
            candidates = list(cpu_map(self._compared, candidates))
        self._pending |= {todo.item.path: todo for todo in candidates}
        blocked += (
            path for path, foreign in present.items() if foreign and path in self._differing
        )
        if blocked and not self._options.overwrite:
            raise in_the_way(self._root, blocked)

        obstacles_in = cache(lambda folder: tuple(self._obstacles(folder)))
        return [
            replace(todo, obstacles=obstacles_in(top_folder(sink)))
            if isinstance(sink := todo.item.sink, Untar)
            else todo
            for todo in self._pending.values()
        ]

    def _collisions(self) -> Collisions:
        mutable = self._options.mutable_globs
        return Collisions(self._root, self._owners, lambda step: None, mutable, (), self._indexes)

    def _folders(self) -> Iterator[str]:
        """Those that files will be renamed into. A tarball is taken to keep those it had."""
        yield f"{STATE_FOLDER}/catalog"
        yield f"{STATE_FOLDER}/{self._destination.previous.name}"
        if self._options.overwrite:
            yield f"{STATE_FOLDER}/displaced"
        sinks = {path: todo.item.sink for path, todo in self._pending.items()}
        yield from (top_folder(sink) for sink in sinks.values() if isinstance(sink, Untar))
        for record in self._plan.published:
            if record.header.role == "data" and isinstance(sinks.get(record.header.item), Untar):
                yield from (folder_of(entry.path) for entry in record.entries())

    def _outgoing(self) -> Iterator[str]:
        """The published files that will be replaced or pruned."""
        yield f"{STATE_FOLDER}/{self._destination.receipt.name}"
        named = {item.path for item in self._plan.manifest.items} | self._plan.unselected
        for record in self._plan.published:
            item, role = record.header.item, record.header.role
            is_pruned = self._options.prune and (item not in named or role == "spare")
            if role == "derived" or (role == "data" and item in self._pending) or is_pruned:
                yield from (entry.path for entry in record.entries())

    def _certain_indexes(self) -> list[str]:
        """The indexes that will be written, unless an equal one could be here with its shards."""
        manifest = self._plan.manifest
        if manifest.kind not in ("mds", "webdataset"):
            return []
        if any(os.path.lexists(self._root / item.path) for item in manifest.items):
            return []
        if manifest.kind == "mds":
            return [MDS_INDEX]
        return [WIDS_INDEX, *{os.path.join(folder_of(i.path), SIZES) for i in manifest.items}]

    def _worth_comparing(self, present: dict[str, bool]) -> Iterator[Pending]:
        for path, is_foreign in present.items():
            if path in self._pending and (found := lstat(f"{self._root}/{path}")):
                item, owner = self._pending[path].item, self._owners.of(path)
                # Our own file is worth hashing only if it has changed: else its record tells.
                is_unchanged = owner and owner.entry.mtime_ns == found.st_mtime_ns
                is_known = owner and is_unchanged and owner.record.header.identity
                if item.executable:  # the file may lack only its execute bit
                    is_known = False
                adoptable = isinstance(item.sink, Copy) and not (is_known or self._options.force)
                if found.st_size != item.disk_size and not isinstance(item.sink, CutSamples):
                    self._differing.add(path)
                elif final_digests(item) and (adoptable or is_foreign):
                    yield replace(self._pending[path], adoptable=adoptable)

    def _compared(self, todo: Pending) -> Pending:
        path, expected = todo.item.path, final_digests(todo.item)
        with suppress(OSError):
            found = os.lstat(self._root / path)
            checksums = Checksums({"sha256", PIECES, *expected}, found.st_size)
            checksums.read(self._root / path, current_progress().advance)
            if expected.items() <= checksums.digests().items():
                return replace(todo, found=checksums.entry(path, found.st_mtime_ns))
        self._differing.add(path)
        return replace(todo, adoptable=False)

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
        room = free_bytes(destination.root) + bytes_under(destination.previous)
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
    """The old files of changed items; with --prune, of dropped items too, which get True."""
    changed = {todo.item.path for todo in plan.pending if not todo.adoptable}
    named = {item.path for item in plan.manifest.items} | plan.unselected
    for record in plan.published:
        item, role = record.header.item, record.header.role
        if role != "derived" and (item in changed or (job.options.prune and item not in named)):
            for entry in unmodified(record.root, record.entries()):
                if entry.kind == "file" and not matches(entry.path, job.options.mutable_globs):
                    yield entry, item not in changed
