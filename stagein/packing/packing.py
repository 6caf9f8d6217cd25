"""The sequence of a pack: list, check, compare with OUT, upload, swap the manifest, clear up."""

import logging
import os
import time
from collections import ChainMap, deque
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

from stagein import machine
from stagein.disk_dict import DiskDict
from stagein.errors import (
    Cancelled,
    DestinationError,
    SourceError,
    StageinError,
    UsageError,
    bullets,
)
from stagein.manifests import piece_list
from stagein.options import parse_keywords
from stagein.packing.bundle import Bundle
from stagein.packing.contents import Contents
from stagein.packing.deletions import Deletions, find_deletions
from stagein.packing.layout import MANIFEST, Layout, tar_folders
from stagein.packing.lease import PackLease, leased
from stagein.packing.log import open_log
from stagein.packing.manifest import PackManifest, next_manifest
from stagein.packing.options import DEFAULT_PART_BYTES, PACK_OPTIONS, PackOptions
from stagein.packing.overwrites import (
    another_data_set,
    in_the_way,
    note_seen,
    require_own,
    require_seen,
)
from stagein.packing.ownership import Ownership
from stagein.packing.remembered import Remembered
from stagein.packing.shard_check import check_shards
from stagein.packing.spares import Spare, Spares
from stagein.packing.spooled_bytes import SpooledBytes
from stagein.packing.stock import Stock
from stagein.packing.store import Store, open_store
from stagein.packing.tree import lies_in
from stagein.packing.unrecorded import require_nothing_was_excluded
from stagein.packing.upload import Uploader, log_entries, recall_hashes
from stagein.paths import matches, printable
from stagein.progress import Progress
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.threads import parallel_map
from stagein.sources import redact
from stagein.spool import Spool

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackResult:
    """Of a dry run, what a real one would do."""

    url: str
    host: str
    created: str
    version: str | None  # None if a dry run had no need to read everything
    objects: int
    bytes: int
    bytes_written: int
    written: DiskDict[int]  # bytes, by the path of a file or tarball
    deletions: Deletions
    removed: DiskDict[int]  # bytes, by the name of an old or unfinished object
    old_bytes: int  # of objects that stay for nodes that read an earlier manifest
    exclude: Sequence[str]  # the globs that OUT remembers from now on
    included: Sequence[str]  # the paths that it remembers to pack, though they look like secrets
    left_out: Sequence[str]
    warnings: Sequence[str]

    ok = True  # a failure is raised

    @property
    def deleted(self) -> int:
        return self.deletions.files

    @property
    def objects_removed(self) -> int:
        return len(self.removed)

    @property
    def bytes_removed(self) -> int:
        return sum(self.removed.values())

    @property
    def write(self) -> list[str]:
        return sorted(self.written)

    @property
    def delete(self) -> list[str]:
        return list(self.deletions.paths)

    @property
    def remove(self) -> list[str]:
        return sorted(self.removed)


def pack(folder: str, out: str, progress: Progress, **options: Any) -> PackResult:
    """`options` are the fields of PackOptions, with values as people give them."""
    chosen = PackOptions(**parse_keywords(PACK_OPTIONS, options))
    with ExitStack() as resources:
        run = _PackRun(folder, open_store(out), chosen, progress, resources)
        if run.options.dry_run:
            run.plan()
            run.foresee_removals()
            return run.result()
        lease = resources.enter_context(leased(run.store, run.log))
        run.plan()
        run.upload(lease)
        run.publish(lease)
        run.clear_up(lease)
        return run.result()


class _PackRun:
    """Making one finds all that is wrong with the folder, before OUT is touched."""

    def __init__(
        self,
        folder: str,
        store: Store,
        options: PackOptions,
        progress: Progress,
        resources: ExitStack,
    ) -> None:
        self.store, self.options, self._progress = store, options, progress
        root = _packed_folder(folder, store)
        tarred = tar_folders(root, options.tarred or (), options.follow_links)
        progress.start("list")
        self._remembered = remembered = Remembered(store, root, options)
        self._contents = Contents(root, store.local_path, options, remembered, resources)
        self.log = resources.enter_context(open_log(store.url, read_only=options.dry_run))
        self._previous = previous = PackManifest.parse(store.read(MANIFEST))
        if previous.has_exclusions:
            remembered.require_found()
        cuts = previous.cuts
        folders = cuts if options.tarred is None else {one: cuts.get(one, []) for one in tarred}
        part_bytes = options.part_bytes or previous.part_bytes or DEFAULT_PART_BYTES
        self._layout = Layout(self._contents, folders, part_bytes, self._is_in_out)
        if not options.allow_partial:
            self._contents.require_link_targets()
        if remembered.is_unknown and previous.has_exclusions is None:
            require_nothing_was_excluded(self._contents, self._layout.bundles, previous, self.log)
        self._warnings = check_shards(self._contents, self.log, progress, options.allow_damage)
        self._removed = DiskDict[int]()

    def plan(self) -> None:
        """Decides what to write. Raises if that would destroy someone's work."""
        store, previous = self.store, self._previous
        if store.read(MANIFEST) != previous.content:
            raise self._overtaken()
        self._remembered.require_unchanged()
        self._spares, self._ownership = Spares(store), Ownership(store, self._progress)
        self._stock = stock = Stock(self._ownership, previous, self._spares.listed, self.log)

        def is_worth_hashing(bundle: Bundle) -> bool:
            recall_hashes(bundle, self.log)
            return not bundle.hashes and stock.may_have(bundle)

        due, bundles = self._layout.bundles.divided(is_worth_hashing)
        self._progress.start("compare", due.size)
        due.move_to(bundles, lambda bundle: bundle.read(self._progress), machine.cores())
        self._bundles = stock.place(bundles)
        self._missing = Spool(
            (name, Spare(*part))
            for bundle in self._bundles
            if bundle.missing
            for name, part in bundle.missing_parts.items()
        )
        self._next = self._next_manifest()
        if not self.options.overwrite:
            require_own(store.url, previous, stock, (name for name, _ in self._missing))
            if previous.items and self._next.label != previous.label:
                require_seen(store.url, previous, self.log, self._contents, self.options)
        entries = self._contents.entries
        self._deletions = find_deletions(previous, self._next, entries, store, stock.hashes)
        if previous.items and not (self._deletions.shares_a_path or self.options.overwrite):
            raise another_data_set(store.url, self._contents)
        self._warn_of_leaks()

    def foresee_removals(self) -> None:
        """Notes, for a dry run, the objects that a pack would remove."""
        retired, limit = self._retire(), time.time() - self._remembered.keep_old
        for name, spare in chain(self._stock.spares.items(), retired.items()):
            if name not in self._next.objects and spare.retired_at <= limit:
                self._removed[name] = spare.size

    def upload(self, lease: PackLease) -> None:
        note_seen(self.log, self._previous)
        self._remembered.save(self._contents.included)  # first, since the run may be stopped
        stock, store = self._stock, self.store
        unfinished = ((n, s.size) for n, s in self._spares.listed.items() if not s.retired_at)
        store.abort_uploads((name, size) for name, size in unfinished if name not in stock.tags)

        def is_needed(name: str, spare: Spare) -> bool:
            return bool(spare.retired_at) or name in self._next.objects

        # No manifest ever named these, and one may be where a folder is needed.
        self._remove((each for each in stock.spares.items() if not is_needed(*each)), lease)
        spares = (each for each in stock.spares.items() if is_needed(*each))
        self._spares.save(spares, stock.strangers.items(), self._missing)
        self._progress.start("pack", self._bundles.missing_bytes)
        self._tags: MutableMapping[str, str] = ChainMap(DiskDict(), stock.tags)
        if self._missing:
            due, self._bundles = self._bundles.divided(lambda bundle: bundle.missing)
            uploader = Uploader(store, lease, self.log, self._progress, self._tags)
            due.move_to(self._bundles, uploader.upload, store.writers)

    def publish(self, lease: PackLease) -> None:
        self._progress.start("look for changes")
        self._contents.require_unchanged()
        store, previous = self.store, self._previous
        if self._missing:  # their hashes were blank
            self._next = self._next_manifest()
        manifest = self._next
        assert manifest.content is not None
        written = self._write_piece_list(manifest, lease) if manifest.piece_list else []
        retired = self._retire()
        if is_new := manifest.content != previous.content:
            self._require_objects(manifest)
        for name in chain(written, (name for name, _ in self._missing)):
            self._ownership.record(name, self._tags[name])
        self._ownership.save(chain(manifest.objects, retired, self._stock.spares))
        if is_new:
            self._spares.save(self._spares.listed.items(), retired.items())
            note_seen(self.log, previous, manifest)
            store.flush()
            lease.renew()
            raise_if_cancelled()
            if not store.swap(MANIFEST, previous.content, manifest.content):
                raise self._overtaken()
        note_seen(self.log, manifest)
        self.log.rewrite(entry for one in self._bundles for entry in log_entries(one, self._tags))

    def clear_up(self, lease: PackLease) -> None:
        """Removes the objects that no node should still be reading."""
        limit, spares = time.time() - self._remembered.keep_old, Spool(self._unnamed_spares())
        try:
            self._remove(((n, spare) for n, spare in spares if spare.retired_at <= limit), lease)
            self._spares.save((name, spare) for name, spare in spares if spare.retired_at > limit)
        except Cancelled:
            raise
        except StageinError as error:
            _log.warning("The new version is published, but old objects remain. %s", error)

    def result(self) -> PackResult:
        document, objects, size = self._next.document, 0, 0
        for _, (part_bytes, _) in self._next.parts():
            objects, size = objects + 1, size + part_bytes
        changed = (bundle for bundle in self._bundles if bundle.missing) if self._missing else ()
        return PackResult(
            url=self.store.url,
            host=document["host"],
            created=document["created"],
            version=None if self._bundles.unhashed else document["version"],
            objects=objects,
            bytes=size,
            bytes_written=self._bundles.missing_bytes,
            written=DiskDict((one.path, sum(one.missing_sizes.values())) for one in changed),
            deletions=self._deletions,
            removed=self._removed,
            old_bytes=sum(spare.size for _, spare in self._unnamed_spares()),
            exclude=self._remembered.exclude,
            included=sorted(self._contents.included),
            left_out=self._contents.left_out,
            warnings=self._warnings,
        )

    def _next_manifest(self) -> PackManifest:
        has_exclusions = bool(self._remembered.exclude)
        return next_manifest(self._bundles, self._layout.part_bytes, has_exclusions, self._previous)

    def _unnamed_spares(self) -> Iterator[tuple[str, Spare]]:
        for name, spare in self._spares.listed.items():
            if name not in self._next.objects and self._ownership.owns(name):
                yield name, spare

    def _retire(self) -> DiskDict[Spare]:
        """The objects of its own that the next manifest drops."""
        retired = self._stock.retire(self._next, time.time())
        if strangers := self._stock.strangers:
            self._warn(
                f"These objects in {self.store.url} are not known to be the ones that `stagein "
                "pack` wrote, so it leaves them alone. The new version does not use them:"
                + bullets(strangers)
            )
        return retired

    def _warn_of_leaks(self) -> None:
        url, credentials, paths = self.store.url, self._contents.credentials, self._deletions.paths
        stay = "They stay there as old objects for now; --keep-old 0 removes those at once:"
        dropped = map(PurePosixPath, paths) if credentials else ()
        if leaked := [p for p in dropped if not credentials.isdisjoint(map(str, (p, *p.parents)))]:
            listed = bullets(printable(str(path)) for path in leaked)
            self._warn(f"An earlier pack put credentials in {url}. Revoke them. {stay}{listed}")
        globs = self._remembered.new_globs if self._remembered.keep_old else ()
        if globs and (listed := bullets(printable(p) for p in paths if matches(p, globs))):
            self._warn(f"An earlier pack put files in {url} that are now excluded. {stay}{listed}")

    def _warn(self, warning: str) -> None:
        self._warnings.append(warning)
        _log.warning("%s", warning)

    def _is_in_out(self, bundle: Bundle) -> bool:
        item = self._previous.tarballs.get(bundle.path)
        if not item or item.size != bundle.size:
            return False
        recall_hashes(bundle, self.log)
        return (bundle.hashes or bundle.read(self._progress)).whole == item.sha256

    def _write_piece_list(self, manifest: PackManifest, lease: PackLease) -> list[str]:
        """Returns its name, unless it was there already."""
        name, content = manifest.document[piece_list.KEY]["name"], manifest.piece_list
        if (found := self.store.read(name)) == SpooledBytes([content]):
            return []
        if found and not (self._ownership.owns(name) or self.options.overwrite):
            raise in_the_way(self.store.url, [name])
        self._spares.save([(name, Spare(*manifest.objects[name]))], self._spares.listed.items())
        lease.confirm()
        self._tags[name] = self.store.write(name, len(content), iter([content]))
        return [name]

    def _require_objects(self, manifest: PackManifest) -> None:
        """Raises if something that ignores the lease has replaced or removed one meanwhile."""
        tags = self.store.tags()
        differing = (name for name in manifest.objects if tags.get(name) != self._tags[name])
        if lost := [n for n in differing if n not in tags or self.store.tag(n) != self._tags[n]]:
            raise DestinationError(
                f"Objects in {self.store.url} were changed during this pack, so nothing was "
                f"published. Stop what writes there, then run the same command:{bullets(lost)}"
            )
        self._tags = tags

    def _remove(self, spares: Iterable[tuple[str, Spare]], lease: PackLease) -> None:
        """Looks at each once more, since the listing may be hours old."""
        if not (due := Spool(spares)):
            return
        present_tag = self.store.present_tags()

        def remove(each: tuple[str, Spare]) -> None:
            name, spare = each
            lease.confirm()
            if present_tag(name) == self._stock.tags[name]:
                self.store.remove(name)
                self._removed[name] = spare.size

        deque(parallel_map(remove, due, self.store.writers, ahead=100), maxlen=0)

    def _overtaken(self) -> DestinationError:
        return DestinationError(
            f"Another pack has updated {self.store.url} meanwhile, so this one published nothing. "
            "Look at what it holds now, then pack again."
        )


def _packed_folder(folder: str, store: Store) -> Path:
    root, shown = Path(os.path.realpath(folder)), printable(redact(folder))
    if not folder or not os.path.isdir(root):
        raise SourceError(f"{shown!r} is not a folder on this machine. Check the path.")
    if (out := store.local_path) and (lies_in(out, root) or lies_in(root, out)):
        raise UsageError(f"{shown} and {store.url} overlap. Choose an OUT beside the data.")
    return root
