"""Mends damage by the cheapest way that works: from the receipt, by ranges, or by the item."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from stagein.audit.fixes import beyond_ranges, bytes_in, way_for
from stagein.audit.inspector import Damage, Inspector
from stagein.audit.job import AuditJob
from stagein.audit.mending import Mender, Obstructed
from stagein.audit.refetch import Original
from stagein.audit.restage import read_same_manifest, restage, staging_job
from stagein.audit.target import AuditTarget
from stagein.destination.durable import disk_errors
from stagein.errors import ItemsFailed, StageinError
from stagein.model import Copy, Item, Untar
from stagein.paths import matches
from stagein.progress import Progress, Tally
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.threads import ThreadPool, io_threads
from stagein.sources import open_source
from stagein.staging.job import Job
from stagein.staging.retry import RetryPolicy
from stagein.staging.survey import Survey


class Repair:
    """All of `found` is marked already. A mark goes only when its file has read back right."""

    def __init__(
        self,
        job: AuditJob,
        target: AuditTarget,
        inspector: Inspector,
        found: dict[str, Damage],
        progress: Progress,
    ) -> None:
        self._job, self._target, self._inspector = job, target, inspector
        self._progress = progress
        min_free = job.options.min_free if job.options else 0
        self._mender = Mender(job.destination, min_free, self._checkpoint)
        self.left = dict(found)
        self.tally = Tally()

    def run(self) -> None:
        try:
            self._mend_from_receipt()
            if not self.left:
                return
            staging = staging_job(self._job, self._target.receipt.origin)
            retries = RetryPolicy(staging.options.retry_for, self._progress)
            retries.call("repair", partial(self._mend_by_ranges, staging))
        finally:
            self._target.mark(self.left.values(), clear_others=True)
        if self.left:
            self._stage_again(staging)

    def _checkpoint(self) -> None:
        raise_if_cancelled()
        self._target.confirm()

    def _mend_from_receipt(self) -> None:
        for damage in [each for each in self.left.values() if way_for(each) == "receipt"]:
            self._try([damage], partial(self._mender.restore, damage))

    def _mend_by_ranges(self, staging: Job) -> None:
        manifest = read_same_manifest(staging, self._target.receipt)
        items = {item.path: item for item in manifest.items}
        wanted = self._suited_to_ranges(items)
        if not wanted:
            return
        same_file: dict[object, list[Damage]] = defaultdict(list)
        for damage in wanted:
            same_file[self._mender.identity_of(damage.entry)].append(damage)
        self._progress.start("repair", sum(bytes_in(names[0]) for names in same_file.values()))
        policy = staging.options.read_policy(self.tally.add)
        with (
            closing(open_source(manifest.data_urls, policy)) as source,
            ThreadPool(io_threads()) as readers,
            ThreadPool(io_threads()) as pool,
        ):
            survey = Survey(source)
            survey.look_at([items[each.item] for each in wanted if items[each.item].size is None])
            survey.require_all()

            def mend(names: list[Damage]) -> None:
                item = survey.completed(items[names[0].item])
                original = Original(item, names[0].entry, source, readers, self._progress.advance)
                self._try(names, partial(self._mender.rewrite, names, original))

            tries = {names[0].entry.path: pool.submit(mend, names) for names in same_file.values()}
        raise_if_cancelled()
        failures = {}
        for path, attempt in tries.items():
            try:
                attempt.result()
            except StageinError as error:
                failures[path] = error
        if failures:
            raise ItemsFailed(failures)

    def _suited_to_ranges(self, items: dict[str, Item]) -> list[Damage]:
        """Nothing of an item that will be staged again in any case."""

        def lies_in_source(damage: Damage) -> bool:
            sink = Copy if damage.entry.offset is None else Untar
            item = items.get(damage.item)
            return way_for(damage) == "ranges" and item is not None and isinstance(item.sink, sink)

        whole = beyond_ranges(self.left.values())
        whole.update(damage.item for damage in self.left.values() if not lies_in_source(damage))
        return [damage for damage in self.left.values() if damage.item not in whole]

    def _try(self, names: Sequence[Damage], mend: Callable[[], Sequence[int] | None]) -> None:
        """`mend` returns the pieces that it wrote. What it cannot mend is left for the next way."""
        self._checkpoint()
        try:
            with disk_errors(f"Cannot repair {names[0].entry.path}"):
                written = mend() or ()
        except Obstructed:
            return
        for item, entry, *_ in names:
            if self._inspector.inspect(item, entry, suspects=written) is None:
                del self.left[entry.path]

    def _stage_again(self, staging: Job) -> None:
        target = self._target
        receipt, before = target.receipt, {record.header for record in target.records}
        with target.unlocked():
            restage(staging, receipt, self.tally)
        items = {damage.item for damage in self.left.values()}
        fresh = [r for r in target.records if r.header not in before or r.header.item in items]
        self._progress.start("audit", sum(record.header.size for record in fresh))
        inspected = (
            self._inspector.inspect(record.header.item, entry, self._progress.advance)
            for record in fresh
            for entry in record.entries()
            if not matches(entry.path, receipt.origin.mutable)
        )
        self.left = {damage.entry.path: damage for damage in inspected if damage}
        target.mark(self.left.values(), clear_others=False)
