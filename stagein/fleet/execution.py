"""One run on a node: the work on each data set, and what came of it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from prefect import State, get_run_logger, states
from prefect.context import FlowRunContext
from prefect.exceptions import Pause

from stagein.auditing import AuditJob, AuditResult, audit
from stagein.auditing.result import DamageFound, Finding
from stagein.auditing.wording import outcome
from stagein.destination.hold import is_held, require_no_holder
from stagein.destination.readiness import is_version
from stagein.destination.removal import preview_removal, remove
from stagein.destination.rollback import roll_back
from stagein.destination.room import room_scope
from stagein.destination.waiting import Wait
from stagein.errors import (
    SHOWN_IN_A_MESSAGE,
    Cancelled,
    DestinationError,
    Held,
    SourceError,
    StageinError,
    UsageError,
)
from stagein.fleet.config import Config, Dataset
from stagein.fleet.eviction import Evictor
from stagein.fleet.export import export
from stagein.fleet.offers import Offers
from stagein.fleet.request import RunRequest
from stagein.fleet.status import ABSENT, PAUSED, STAGING, DatasetResult, DatasetStatus, read_status
from stagein.fleet.tracker import PrefectTracker
from stagein.orchestration.artifacts import report_artifact
from stagein.orchestration.client import quick_client, retry_busy, server_answers
from stagein.paths import printable
from stagein.peers.tracker import tracker_scope
from stagein.progress import Progress, progress_scope
from stagein.reports.markup import text_report
from stagein.runtime.cancellation import is_cancelled, raise_if_cancelled
from stagein.sources import scrub
from stagein.staging.job import Job
from stagein.staging.preview import preview
from stagein.staging.summary import plan_report
from stagein.staging.sync import SyncResult, sync
from stagein.units import counted, format_size

_current: ContextVar["NodeRun"] = ContextVar("node_run")
current_node_run = _current.get


class Update(NamedTuple):
    status: DatasetStatus
    result: DatasetResult | None = None  # None as the work on a data set begins


class NodeView(NamedTuple):
    """What the node knows of its data sets, and their folders do not show."""

    awaited: frozenset[str] = frozenset()  # by jobs
    removed: frozenset[str] = frozenset()


@dataclass
class NodeRun:
    """What a node's flow works with. It comes from the node, and never from the server."""

    config: Config
    request: RunRequest
    send: Callable[[Update], None]
    offers: Offers | None = None  # if it shares
    view: NodeView = field(default_factory=NodeView)
    is_paused: bool = False  # and so stopped
    _results: list[DatasetResult] = field(default_factory=list)

    def make_current(self) -> None:
        _current.set(self)

    def preview(self, name: str, force: bool) -> None:
        if self._leaves_alone(name):
            return
        with self._working_on(name, "planning") as result:
            seen = preview(self._job(name, force))
            staged = counted(len(seen.add) + len(seen.replace), "item")
            result.summary = f"dry run: would stage {staged}"
            if seen.bytes_to_fetch is not None:
                result.summary += f", fetching {format_size(seen.bytes_to_fetch)}"
            result.summary += f", and delete {counted(len(seen.delete), 'file')}" * bool(
                seen.delete
            )
            result.summary += ", but would fail" * bool(seen.warnings)
            result.details = [*seen.warnings] + [
                f"would {one.action} {one.path}: {one.reason}"
                for one in seen.changes[:SHOWN_IN_A_MESSAGE]
            ]
            if (context := FlowRunContext.get()) and context.flow_run:
                report, title = plan_report(seen), f"dry run of {name} on {self.config.node}"
                get_run_logger().info("%s\n%s", title, text_report(report))
                with suppress(Exception), quick_client() as client:
                    retry_busy(
                        client.create_artifact, report_artifact(title, report, context.flow_run.id)
                    )

    def stage(self, name: str, force: bool, in_flow: Callable[[Job], SyncResult]) -> None:
        dataset = self.config.datasets[name]
        if self._leaves_alone(name):
            return
        with self._working_on(name, STAGING) as result, self._evicting_for(dataset, result):
            done = (in_flow if _is_recorded(dataset) else sync)(self._job(name, force))
            fetched = format_size(done.bytes_fetched)
            result.summary = f"{done.staged:,} staged, {done.cached:,} cached, {fetched} fetched"
            result.note_bytes(done.bytes_fetched, done.bytes_from_peers)
            result.details = [f"{one.path}: {one.reason}" for one in done.changes]
            self._export(dataset, done.error)

    def audit(
        self,
        name: str,
        sha256: bool,
        repair: bool,
        while_held: bool,
        in_flow: Callable[[AuditJob], AuditResult],
    ) -> None:
        if self._leaves_alone(name):
            return
        dataset, node = self.config.datasets[name], self.config.node
        root, source, options = (
            dataset.job.destination.root,
            dataset.job.source,
            dataset.job.options,
        )
        job = AuditJob(
            root,
            sha256=sha256,
            repair=repair,
            node=node,
            source=source,
            options=options,
            read_rate=dataset.audit_rate,
        )
        with self._working_on(name, "auditing") as result:
            if not (repair or while_held or dataset.audit_while_held) and is_held(job.destination):
                result.summary, result.held = "the audit waits for the jobs that hold it", True
                return
            done = (in_flow if _is_recorded(dataset) else audit)(job)
            result.summary = f"audit: {outcome(done.summary)}, {format_size(done.bytes_read)} read"
            result.details = [f"repaired {one.path}: {one.problem}" for one in done.repaired]
            result.note_bytes(done.bytes_fetched, done.bytes_from_peers)
            error = done.error
            if isinstance(error, DamageFound) and not repair:
                advice = f"To mend it, run audit/{node} again with `repair` switched on."
                error = DamageFound(f"{_named(done.problems)}. {advice}")
            elif done.repaired:
                result.summary += f"; {_named(done.repaired)}"
            self._export(dataset, error)

    def roll_back(self, name: str) -> None:
        dataset = self.config.datasets[name]
        with self._working_on(name, "rolling back") as result:
            raise_if_cancelled()
            destination, options = dataset.job.destination, dataset.job.options
            if options.expect and is_version(options.expect, read_status(dataset).version or ""):
                raise UsageError(
                    f'The config has expect = "{options.expect}", so the next sync would undo this '
                    "rollback. Remove that line, or give the version to go back to, and ask again."
                )
            done = roll_back(destination, Wait(options.wait, options.drain), options.overwrite)
            result.summary = f"rolled back from {done.rolled_back_from} to {done.version}"
            self._export(dataset, None)

    def remove(self, name: str, dry_run: bool) -> None:
        destination = self.config.datasets[name].job.destination
        with self._working_on(name, "planning" if dry_run else "removing") as result:
            raise_if_cancelled()
            if dry_run:
                require_no_holder(destination, "nothing can be removed")
            done = preview_removal(destination) if dry_run else remove(destination)
            verb = "dry run: would remove" if dry_run else "removed"
            result.summary = (
                f"{verb} {counted(done.files, 'file')}, {format_size(done.bytes_freed)}"
            )
            result.details = [f"{path} stays: {why}" for path, why in done.left.items()]
            result.removed = not dry_run

    def conclude(self) -> State[Any]:
        """Logs each result, if this is a flow run, and returns the state that it ends in."""
        if self.is_paused:
            raise Pause
        for result in self._results if FlowRunContext.get() else ():
            level = logging.ERROR if result.error else logging.INFO
            get_run_logger().log(level, "%s", final_state([result]).message)
        return final_state(self._results)

    def _leaves_alone(self, name: str) -> bool:
        """Reports a data set as skipped if it is absent, and this run is not to bring it in."""
        if self.request.action == "stage" and self.request.stages_absent:
            return False
        status = read_status(self.config.datasets[name])
        if is_absent := status.absent or (name in self.view.removed and not status.version):
            self._results.append(DatasetResult(name, f"{ABSENT}, so left alone", skipped=True))
            self.send(Update(status, self._results[-1]))
        return is_absent

    @contextmanager
    def _evicting_for(self, dataset: Dataset, result: DatasetResult) -> Iterator[None]:
        """What a run has been asked to bring in is safe from that run."""
        asked = self.request.datasets if self.request.stages_absent else ()

        def report(victim: Dataset) -> None:
            said = DatasetResult(victim.name, f"evicted for {dataset.name}", removed=True)
            result.evicted.append(victim.name)
            self.send(Update(read_status(victim), said))

        def is_awaited(name: str) -> bool:
            return name in asked or name in self.view.awaited

        evictor = Evictor(dataset, self.config.datasets.values(), is_awaited, report)
        try:
            with room_scope(evictor.make_room):
                yield
        except StageinError as error:
            if evictor.refusal and "Too little room" in str(error):
                raise DestinationError(f"{error} {evictor.refusal}") from None
            raise
        finally:
            if result.evicted:
                result.summary += (
                    f"{', ' * bool(result.summary)}evicted {', '.join(result.evicted)}"
                )

    def _job(self, name: str, force: bool) -> Job:
        """The data set's job. A resumed run keeps what was fetched, even under `force`."""
        job = self.config.datasets[name].job
        return job.with_options(force=force or (job.options.force and not self.request.is_resumed))

    @contextmanager
    def _working_on(self, name: str, activity: str) -> Iterator[DatasetResult]:
        """Turns any error into the data set's result, so that the next one gets its turn."""
        dataset, result = self.config.datasets[name], DatasetResult(name)
        self.send(Update(replace(read_status(dataset), activity=activity)))
        tracker, progress = PrefectTracker(self.offers, name) if self.offers else None, Progress()
        try:
            with tracker_scope(tracker), progress_scope(progress):
                yield result
        except (Exception, Pause) as error:
            self.is_paused |= isinstance(error, Pause)
            if self.is_paused:
                result.summary, result.paused, result.stopped = PAUSED, True, True
            elif isinstance(error, Held) and self.request.stages:
                result.summary, result.held = (
                    f"{result.summary}, held by a job".removeprefix(", "),
                    True,
                )
            elif isinstance(error, Cancelled) or is_cancelled():
                result.error, result.stopped = "Stopped. The next run resumes.", True
            elif isinstance(error, StageinError):
                # A manifest that is missing or denied costs little to ask for again.
                result.error = str(error)
                result.is_transient = error.is_transient or isinstance(error, SourceError)
            else:
                result.error = f"Unexpected error: {scrub(repr(error))}"
        result.retries = progress.retries
        self._results.append(result)
        self.send(Update(read_status(dataset), result))

    def _export(self, dataset: Dataset, error: StageinError | None) -> None:
        """Sends the catalogs and audits, also if the run ended in `error`, and raises that."""
        try:
            if self.config.export is not None and not is_cancelled():
                export(self.config.export, self.config.node, dataset.name, dataset.job.destination)
        except StageinError as failure:
            error = error or StageinError(f"The catalogs were not sent. {failure}")
        if error:
            raise error


def _named(findings: Sequence[Finding], most: int = 3) -> str:
    named = "; ".join(f"{found.path}: {found.problem}" for found in findings[:most])
    return named + f"; and {len(findings) - most:,} more" * (len(findings) > most)


def _is_recorded(dataset: Dataset) -> bool:
    """Whether to work in tasks. Raises Cancelled, so that a stopped run begins nothing more."""
    raise_if_cancelled()
    return not dataset.no_prefect and bool(FlowRunContext.get()) and server_answers()


def final_state(results: Sequence[DatasetResult]) -> State[Any]:
    lines = (f"{one.dataset}: {one.error or one.summary}" for one in results)
    message = printable(scrub("\n".join(lines)))
    if any(one.stopped for one in results):
        return states.Cancelled(message=message)
    return (states.Failed if any(one.error for one in results) else states.Completed)(
        message=message
    )
