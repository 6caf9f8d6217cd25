"""The audit's sequence: lock, read, mark, repair, report."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from stagein.audit import history, report
from stagein.audit.custody import Custody
from stagein.audit.fixes import findings_of
from stagein.audit.foreign import foreign_files
from stagein.audit.inspector import Damage, Inspector
from stagein.audit.job import AuditJob
from stagein.audit.overview import groups_of, proofs_of
from stagein.audit.result import AuditResult, DamageFound, Finding
from stagein.audit.steps import AuditStep, Worklist
from stagein.destination.durable import disk_errors
from stagein.destination.layout import DamagedState
from stagein.errors import Cancelled, NotReady, StageinError, bullets
from stagein.paths import matches
from stagein.progress import Progress
from stagein.units import counted

_log = logging.getLogger(__name__)


class AuditRun:
    """An audit that knows what to read. Made by `open_audit`."""

    def __init__(
        self,
        job: AuditJob,
        custody: Custody,
        worklist: Worklist,
        inspector: Inspector,
        progress: Progress,
        stop: threading.Event,
    ) -> None:
        self.job, self.progress, self.stop = job, progress, stop
        self.steps: Sequence[AuditStep] = worklist.steps
        self.parallel_steps = inspector.readers
        self._custody, self._worklist, self._inspector = custody, worklist, inspector
        self._began_at, self._started = time.time(), time.monotonic()
        self._found: dict[str, Damage] = {}
        self._done: set[AuditStep] = set()

    def run_step(self, step: AuditStep) -> None:
        """Thread-safe. Damage is no error: it is in the result. A finished step is not repeated."""
        if step in self._done:
            return
        with self.progress.bar(step.title, step.size) as bar:
            on_bytes = partial(self.progress.advance, bar=bar)
            for item, entry in self._worklist.entries(step):
                if damage := self._inspector.inspect(item, entry, on_bytes):
                    self._found[entry.path] = damage
        self._done.add(step)

    def complete(self, run_steps: Callable[["AuditRun"], None]) -> AuditResult:
        """`run_steps` calls `run_step` for the steps, and leaves none running. Any that it has
        left out are run here. Failures are in the result."""
        self.progress.start("audit", self._worklist.size)
        root, custody = self.job.destination.root, self._custody
        with ThreadPoolExecutor(1, thread_name_prefix="beside") as beside:
            walk = beside.submit(foreign_files, root, custody.published, self.stop)
            beside.submit(_load_writers)
            with suppress(Cancelled):
                run_steps(self)
                run_in_threads(self)
        with disk_errors(root):
            custody.confirm()
            return self._conclude(walk.result())

    def _conclude(self, foreign: list[str]) -> AuditResult:
        custody, finished = self._custody, not self.stop.is_set()
        mutable = custody.receipt.origin.mutable
        found = dict(sorted(self._found.items()))
        changed_mutable = [found.pop(path) for path in list(found) if matches(path, mutable)]
        custody.mark(found.values(), clear_others=finished)

        left, fetched = found, 0
        error: StageinError | None = None
        if not finished:
            error = Cancelled("Stopped before the audit was finished.")
        elif found and self.job.repair and not custody.unfinished:
            left, fetched, error = self._repair(found)
        problems = self._findings(left.values())
        if custody.unfinished:
            fix = "Run stagein sync to finish the update."
            problems.insert(0, Finding(".", custody.unfinished, "unfinished", fix))
        gone = sum(each.entry.size for each in self._found.values() if each.kind == "missing")
        result = AuditResult(
            dest=str(custody.destination.root),
            node=self.job.node,
            receipt=custody.receipt,
            method="sha256" if self.job.sha256 else "pieces",
            audited_at=self._began_at,
            seconds=time.monotonic() - self._started,
            bytes_read=max(0, sum(step.size for step in self._done) - gone),
            bytes_fetched=fetched,
            problems=problems,
            repaired=self._findings(each for path, each in found.items() if path not in left),
            changed_mutable=self._findings(changed_mutable),
            foreign=foreign,
            history=history.earlier_audits(custody.destination),
            finished=finished,
            unsaved=custody.unsaved,
            error=error or (self._not_whole(problems) if problems else None),
        )
        return result if self.stop.is_set() else self._kept(self._with_overview(result))

    def _repair(
        self, found: dict[str, Damage]
    ) -> tuple[dict[str, Damage], int, StageinError | None]:
        from stagein.audit.repair import Repair  # a plain audit does not wait for staging to load

        repair = Repair(self.job, self._custody, self._inspector, found, self.progress, self.stop)
        try:
            with disk_errors(f"Cannot repair {self.job.destination.root}"):
                repair.run()
        except StageinError as error:
            return repair.left, repair.tally.total, error
        return repair.left, repair.tally.total, None

    def _findings(self, damage: Iterable[Damage]) -> list[Finding]:
        return findings_of(list(damage), self._custody.records, self._custody.receipt.origin)

    def _not_whole(self, problems: Sequence[Finding]) -> DamageFound:
        if self._custody.unfinished:
            advice = "`stagein sync` finishes the update."
        elif self.job.repair:
            advice = "They read wrong even after the repair, so check the disk."
        else:
            advice = "`stagein audit --repair` mends the data."
        listed = bullets(f"{found.path}: {found.problem}" for found in problems)
        root = self.job.destination.root
        return DamageFound(f"{root} has {counted(len(problems), 'problem')}. {advice}{listed}")

    def _with_overview(self, result: AuditResult) -> AuditResult:
        self.progress.start("report")
        records = self._custody.records
        groups = groups_of(self.job.destination, records, result.problems)
        return replace(result, proofs=proofs_of(records, result.method), groups=groups)

    def _kept(self, result: AuditResult) -> AuditResult:
        """The verdict stands even if there is no room for its history."""
        if not result.unsaved:
            try:
                history.remember(self.job.destination, result, self._custody.records)
                report.keep_latest(self.job.destination, result)
            except OSError as error:
                _log.warning("This audit's history and report were not kept: %s.", error.strerror)
        return result


def _load_writers() -> None:
    """They take a good part of a second to load, which can pass while the disk works."""
    import stagein.audit.rows  # noqa: F401

    report.load_template()


def run_in_threads(run: AuditRun) -> None:
    with ThreadPoolExecutor(run.parallel_steps, thread_name_prefix="audit") as pool:
        try:
            list(pool.map(run.run_step, run.steps))
        except BaseException:
            run.stop.set()
            raise


@contextmanager
def open_audit(
    job: AuditJob, progress: Progress | None = None, stop: threading.Event | None = None
) -> Iterator[AuditRun]:
    """Raises NotReady if there is no receipt to go by. Setting `stop` cancels the run."""
    progress, stop, root = progress or Progress(), stop or threading.Event(), job.destination.root
    with closing(Custody(job.destination, job.repair, stop)) as custody:
        try:
            with disk_errors(root):
                custody.take()
                worklist = Worklist(custody.records)
        except DamagedState as error:
            raise NotReady(str(error)) from None
        with closing(worklist), closing(Inspector(root, job.sha256, stop)) as inspector:
            yield AuditRun(job, custody, worklist, inspector, progress, stop)


def audit(
    job: AuditJob, progress: Progress | None = None, stop: threading.Event | None = None
) -> AuditResult:
    """The sequence without Prefect."""
    with open_audit(job, progress, stop) as run:
        return run.complete(run_in_threads)
