"""Carries out an order: one data set at a time, and one that fails does not stop the next."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stagein.audit import AuditJob, audit
from stagein.audit.result import DamageFound
from stagein.audit.wording import outcome
from stagein.errors import Cancelled, Held, SourceError, StageinError
from stagein.fleet.config import Config, Dataset
from stagein.fleet.export import export
from stagein.fleet.order import Order
from stagein.fleet.status import Attempt, Standing, look_at
from stagein.flows.crew import crew_for
from stagein.paths import printable
from stagein.sources import redact
from stagein.staging.executor import ThreadExecutor
from stagein.staging.preview import preview
from stagein.staging.run import open_run
from stagein.units import counted, format_size


class Step(NamedTuple):
    standing: Standing
    attempt: Attempt | None = None  # None as the work on a data set begins


def _never() -> bool:
    return False


@dataclass
class Work:
    config: Config
    order: Order
    stop: threading.Event
    tell: Callable[[Step], None]
    attempts: list[Attempt] = field(default_factory=list)
    standings: list[Standing] = field(default_factory=list)

    def carry_out(self, with_tasks: Callable[[], bool] = _never) -> None:
        """`with_tasks` says, before each data set, whether a flow run can still record it."""
        activity = "auditing" if self.order.action == "audit" else "staging"
        for dataset in self.order.datasets:
            if not self.stop.is_set():
                self.tell(Step(replace(look_at(dataset), activity=activity)))
            attempt = self._attempt(dataset, with_tasks)
            self.attempts.append(attempt)
            self.standings.append(look_at(dataset).after(attempt))
            self.tell(Step(self.standings[-1], attempt))

    def _attempt(self, dataset: Dataset, with_tasks: Callable[[], bool]) -> Attempt:
        try:
            if self.stop.is_set():
                raise Cancelled
            if "dry_run" in self.order.switches:
                return self._preview(dataset)
            do = self._audit if self.order.action == "audit" else self._stage
            attempt = do(dataset, not dataset.no_prefect and with_tasks())
        except StageinError as error:
            return self._attempt_of(dataset, "", error)
        except Exception as error:  # a fault of stagein's own, which the next data set may escape
            return Attempt(dataset.name, error=f"Unexpected error: {redact(repr(error))}")
        return self._exported(dataset, attempt)

    def _preview(self, dataset: Dataset) -> Attempt:
        seen = preview(dataset.job, self.stop)
        summary = f"dry run: would stage {counted(len(seen.to_fetch), 'item')}"
        if seen.bytes_to_fetch is not None:
            summary += f", fetching {format_size(seen.bytes_to_fetch)}"
        return Attempt(dataset.name, summary, " ".join(seen.problems) or None)

    def _stage(self, dataset: Dataset, with_tasks: bool) -> Attempt:
        if with_tasks:
            from stagein.flows.stage import stage_in_flow

            result = stage_in_flow(dataset.job, stop=self.stop, dask_address=dataset.dask)
        else:
            with open_run(dataset.job, stop=self.stop) as run, crew_for(run, dataset.dask) as crew:
                result = run.complete(ThreadExecutor(crew))
        fetched = format_size(result.bytes_fetched)
        summary = f"{result.staged:,} staged, {result.cached:,} cached, {fetched} fetched"
        return self._attempt_of(dataset, summary, result.error)

    def _audit(self, dataset: Dataset, with_tasks: bool) -> Attempt:
        staged, switches = dataset.job, self.order.switches
        job = AuditJob(
            staged.destination.root,
            sha256="sha256" in switches,
            repair="repair" in switches,
            node=self.config.node,
            source=staged.source,
            options=staged.options,
        )
        if with_tasks:
            from stagein.flows.audit import audit_in_flow

            result = audit_in_flow(job, stop=self.stop)
        else:
            result = audit(job, stop=self.stop)
        summary = f"audit: {outcome(result.summary)}, {format_size(result.bytes_read)} read"
        if isinstance(result.error, DamageFound) and not result.unsaved:  # its marks name the files
            mending = "`stagein fleet audit --repair` mends it."
            return Attempt(dataset.name, summary, f"The audit found damage. {mending}")
        return self._attempt_of(dataset, summary, result.error)

    def _exported(self, dataset: Dataset, attempt: Attempt) -> Attempt:
        if self.config.export is None or self.stop.is_set():
            return attempt
        try:
            export(self.config.export, self.config.node, dataset.name, dataset.job.destination)
        except StageinError as error:
            return replace(attempt, error=attempt.error or f"The catalogs were not sent. {error}")
        return attempt

    def _attempt_of(self, dataset: Dataset, summary: str, error: StageinError | None) -> Attempt:
        if error is None:
            return Attempt(dataset.name, summary)
        if isinstance(error, Held) and self.order.stages:
            return Attempt(dataset.name, f"{summary}, held by a job".removeprefix(", "), held=True)
        if isinstance(error, Cancelled) or self.stop.is_set():
            return Attempt(dataset.name, summary, "Stopped. The next run resumes.", stopped=True)
        # A manifest that is missing or denied costs little to ask for again.
        may_pass = error.may_pass or isinstance(error, SourceError)
        return Attempt(dataset.name, summary, str(error), may_pass)


def verdict(attempts: Sequence[Attempt]) -> tuple[str, str]:
    """The type and message of the state in which a run ends."""
    message = "\n".join(f"{one.dataset}: {one.error or one.summary}" for one in attempts)
    state = "FAILED" if any(one.error for one in attempts) else "COMPLETED"
    return "CANCELLED" if any(one.stopped for one in attempts) else state, printable(
        redact(message)
    )
