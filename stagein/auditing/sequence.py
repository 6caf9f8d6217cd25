"""The audit's sequence: lock, read, mark, repair, report."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from stagein.auditing import history, report
from stagein.auditing.fixes import findings_of
from stagein.auditing.inspector import Damage, Inspector
from stagein.auditing.job import AuditJob
from stagein.auditing.overview import foreign_files, groups_of, proofs_of
from stagein.auditing.result import AuditResult, DamageFound, Finding
from stagein.auditing.steps import AuditStep, Worklist
from stagein.auditing.target import AuditTarget
from stagein.destination.durable import disk_errors
from stagein.destination.layout import DamagedState
from stagein.destination.readiness import leftovers_in
from stagein.errors import Cancelled, NotReady, StageinError, bullets
from stagein.paths import matches
from stagein.progress import current_progress
from stagein.reports.markup import page_template
from stagein.runtime.cancellation import is_cancelled
from stagein.runtime.threads import io_threads, parallel_map, spawn
from stagein.units import counted

_log = logging.getLogger(__name__)


class AuditRun:
    """An audit that has the lock and knows what to read. Made by `open_audit`."""

    def __init__(
        self, job: AuditJob, target: AuditTarget, worklist: Worklist, inspector: Inspector
    ) -> None:
        self.job, self.progress = job, current_progress()
        self.width = io_threads()
        self.steps: Sequence[AuditStep] = worklist.steps
        self._target, self._worklist, self._inspector = target, worklist, inspector
        self._began_at, self._started = time.time(), time.monotonic()
        self._found: dict[str, Damage] = {}
        self._done: set[AuditStep] = set()
        self._fetched = self._from_peers = 0
        self._displaced: list[str] = []
        self._error: StageinError | None = None
        self.progress.start("audit", worklist.size)
        self._foreign = spawn(self._while_the_disk_works)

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

    def mark_damage(self) -> None:
        """Runs any step that is left, and marks what was found, so that `check` fails on it."""
        left = [step for step in self.steps if step not in self._done]
        with suppress(Cancelled):
            list(parallel_map(self.run_step, left, self.width))
        self._foreign.result()
        self._finished, mutable = not is_cancelled(), self._target.receipt.origin.mutable
        found = sorted(self._found.items())
        self._mutable = [damage for path, damage in found if matches(path, mutable)]
        self._damaged = self._left = {
            path: each for path, each in found if not matches(path, mutable)
        }
        with disk_errors(self.job.destination.root):
            self._target.confirm()
            rotten = (each for each in self._mutable if each.kind == "changed" and not each.is_edit)
            self._target.mark([*self._damaged.values(), *rotten], clear_others=self._finished)
        if not self._finished:
            self._error = Cancelled("Stopped before the audit was finished.")

    @property
    def needs_repair(self) -> bool:
        is_repairable = self._finished and not self._target.unfinished
        return self.job.repair and bool(self._damaged) and is_repairable

    def repair(self) -> StageinError | None:
        """Returns why it could not go on, which is in the result too."""
        from stagein.auditing.repair import (
            Repair,  # a plain audit does not wait for staging to load
        )

        repair = Repair(self.job, self._target, self._inspector, self._damaged, self.progress)
        try:
            with disk_errors(f"Cannot repair {self.job.destination.root}"):
                repair.run()
        except StageinError as error:
            self._error = error
        self._left, self._fetched = repair.left, repair.tally.total
        self._from_peers, self._displaced = repair.bytes_from_peers, repair.displaced
        return self._error

    def complete(self) -> AuditResult:
        """All that is left to do, without Prefect."""
        self.mark_damage()
        if self.needs_repair:
            self.repair()
        return self.conclude()

    def _while_the_disk_works(self) -> list[str]:
        """Finds the foreign files, and loads the report's writers, which is slow too."""
        foreign = foreign_files(self._target.published)
        import stagein.parquet  # noqa: F401

        page_template()
        return foreign

    def conclude(self) -> AuditResult:
        """Makes the result, and saves it with its report. Failures are in the result."""
        target, found, left = self._target, self._damaged, self._left
        problems = self._findings(left.values())
        if target.unfinished:
            fix = "Run stagein sync to finish the update."
            problems.insert(0, Finding(".", target.unfinished, "unfinished", fix))
        gone = sum(each.entry.size for each in self._found.values() if each.kind == "missing")
        result = AuditResult(
            dest=str(target.destination.root),
            node=self.job.node,
            receipt=target.receipt,
            method="sha256" if self.job.sha256 else "pieces",
            audited_at=self._began_at,
            seconds=time.monotonic() - self._started,
            bytes_read=max(0, sum(step.size for step in self._done) - gone),
            bytes_fetched=self._fetched,
            bytes_from_peers=self._from_peers,
            problems=problems,
            repaired=self._findings(each for path, each in found.items() if path not in left),
            displaced=sorted(self._displaced),
            changed_mutable=self._findings(self._mutable),
            foreign=self._foreign.result(),
            leftovers=list(leftovers_in(target.published)),
            history=history.earlier_audits(target.destination),
            finished=self._finished,
            unsaved=target.unsaved,
            error=self._error or (self._not_whole(problems) if problems else None),
        )
        with disk_errors(self.job.destination.root):
            return result if is_cancelled() else self._kept(self._with_overview(result))

    def _findings(self, damage: Iterable[Damage]) -> list[Finding]:
        return findings_of(list(damage), self._target.records, self._target.receipt.origin)

    def _not_whole(self, problems: Sequence[Finding]) -> DamageFound:
        if self._target.unfinished:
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
        records = self._target.records
        groups = groups_of(self.job.destination, records, result.problems)
        return replace(result, proofs=proofs_of(records, result.method), groups=groups)

    def _kept(self, result: AuditResult) -> AuditResult:
        """The verdict stands even if there is no room for its history."""
        if not result.unsaved:
            try:
                history.remember(self.job.destination, result, self._target.records)
                report.keep_latest(self.job.destination, result)
            except OSError as error:
                _log.warning("This audit's history and report were not kept: %s.", error.strerror)
        return result


@contextmanager
def _open_target(job: AuditJob) -> Iterator[tuple[AuditTarget, Worklist]]:
    with closing(AuditTarget(job.destination, job.repair)) as target:
        try:
            with disk_errors(job.destination.root):
                target.open()
                worklist = Worklist(target.records)
        except DamagedState as error:
            raise NotReady(str(error)) from None
        with closing(worklist):
            yield target, worklist


@contextmanager
def open_audit(job: AuditJob) -> Iterator[AuditRun]:
    """Raises NotReady if there is no receipt to go by."""
    with _open_target(job) as (target, worklist):
        job = replace(job, sha256=True) if target.has_lost_marks else job
        inspector = Inspector(job.destination.root, job.sha256, job.read_rate, target.marked)
        with closing(inspector):
            yield AuditRun(job, target, worklist, inspector)


def require_auditable(job: AuditJob) -> None:
    """Raises what `open_audit` would."""
    with _open_target(job):
        pass


def audit(job: AuditJob) -> AuditResult:
    """The sequence without Prefect."""
    with open_audit(job) as run:
        return run.complete()
