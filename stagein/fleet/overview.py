"""The fleet at one moment: node by data set."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeVar

from stagein.destination.readiness import Problem
from stagein.errors import NotReady, bullets
from stagein.fleet.status import AUDIT_HELD, HELD, NOT_READY, READY, DatasetStatus
from stagein.reports.model import utc
from stagein.units import counted

OFFLINE, FAILED, WAITING = "offline", "failed", "held"
BAD_CONFIG, SKIPPED = "bad config", "skipped"
_WAITS = {"stage": HELD, "audit": AUDIT_HELD}
K = TypeVar("K")
_share_of = attrgetter("dataset", "split")


@dataclass(frozen=True)
class NodeReport:
    node: str
    state: str
    error: str | None
    last_seen: float
    flow_run_id: str | None
    datasets: Sequence[DatasetStatus]  # of an offline node, as it last told them


def judge(
    statuses: Sequence[DatasetStatus], *, offline: bool, failed: bool, asked: str | None = None
) -> str:
    """A node's state. Work that waits for a job counts only if it is the action `asked` for."""
    if offline:
        return OFFLINE
    if failed or any(status.failing_since and not status.absent for status in statuses):
        return FAILED
    if not all(status.ready or status.absent for status in statuses):
        return NOT_READY
    if any(status.config_error for status in statuses):
        return BAD_CONFIG
    is_waiting = asked in _WAITS and any(one.activity == _WAITS[asked] for one in statuses)
    return WAITING if is_waiting else READY


@dataclass(frozen=True)
class Overview:
    command: str
    made_at: float
    nodes: Sequence[NodeReport]
    is_dry_run: bool = False

    @cached_property
    def versions(self) -> dict[str, list[tuple[str, int]]]:
        """Each data set's versions with their numbers of nodes: most held first, then newest."""
        names = dict.fromkeys(one.dataset for _, one in self.cells())
        return {name: [] for name in names} | self._versions_by(attrgetter("dataset"))

    @cached_property
    def _versions_of_shares(self) -> dict[object, list[tuple[str, int]]]:
        """Each share has a version of its own, so only nodes with the same one are compared."""
        return self._versions_by(_share_of)

    def _versions_by(self, key: Callable[[DatasetStatus], K]) -> dict[K, list[tuple[str, int]]]:
        counts: dict[K, Counter[str]] = defaultdict(Counter)
        for _, one in sorted(self.cells(), key=lambda cell: -(cell[1].published_at or 0)):
            if one.version:
                counts[key(one)][one.version] += 1
        return {group: count.most_common() for group, count in counts.items()}

    @property
    def split_datasets(self) -> list[str]:
        differing = {one.dataset for _, one in self.cells() if self.differs(one)}
        return [dataset for dataset in self.versions if dataset in differing]

    @property
    def troubled(self) -> list[NodeReport]:
        return [report for report in self.nodes if report.state != READY]

    @property
    def headline(self) -> str:
        ready = len(self.nodes) - len(self.troubled)
        return f"{ready:,} of {counted(len(self.nodes), 'node')} ready"

    @property
    def error(self) -> NotReady | None:
        if not self.troubled:
            return None
        causes = {node: text.splitlines()[0] for node, _, text in reversed(list(self.findings()))}
        lines = (
            f"{one.node}: {one.state}"
            + f" ({causes.get(one.node, '').rstrip('.')})" * (one.node in causes)
            for one in sorted(self.troubled, key=lambda one: one.state == SKIPPED)
        )
        return NotReady(f"{self.headline}:{bullets(lines)}")

    def cells(self) -> Iterator[tuple[NodeReport, DatasetStatus]]:
        return ((report, status) for report in self.nodes for status in report.datasets)

    def differs(self, status: DatasetStatus) -> bool:
        """From the version that most nodes with its share hold."""
        held = self._versions_of_shares.get(_share_of(status))
        return bool(held and status.version and status.version != held[0][0])

    def findings(self) -> Iterator[tuple[str, str, str]]:
        """Node, data set, and what is wrong there."""
        for report in (report for report in self.nodes if report.state != SKIPPED):
            if report.error and (report.state == OFFLINE or not _explained(report)):
                yield report.node, "", report.error
            for error in {one.config_error for one in report.datasets if one.config_error}:
                yield report.node, "", f"It keeps its last good config. {error}"
            for status in report.datasets if report.state != OFFLINE else ():
                for text in _findings(status):
                    yield report.node, status.dataset, text

    def as_json(self) -> dict[str, Any]:
        nodes = [asdict(report) for report in self.nodes]
        for node, report in zip(nodes, self.nodes, strict=True):
            for row, status in zip(node["datasets"], report.datasets, strict=True):
                row["version_differs"] = self.differs(status)
        versions = {dataset: dict(held) for dataset, held in self.versions.items()}
        return {"nodes": nodes, "versions": versions}


def _explained(report: NodeReport) -> bool:
    """By a data set's own error, and not by one that is left from an earlier run."""
    return any(one.error and one.error in (report.error or "") for one in report.datasets)


def _findings(status: DatasetStatus) -> Iterator[str]:
    for found in status.problems:
        yield Problem(found["path"], found["problem"]).text
    if (more := status.problem_count - len(status.problems)) > 0:
        yield f"and {more:,} more"
    if status.failing_since:
        yield f"Syncs have failed since {utc(status.failing_since)}: {status.error}"
    elif status.error:
        yield f"Last run: {status.error}"
