"""The status of one data set on one node, in the form in which it travels through the server."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from stagein.audit import last_audit
from stagein.audit.wording import outcome
from stagein.destination.readiness import Problem, check
from stagein.errors import SHOWN_IN_A_MESSAGE, StageinError
from stagein.fleet.config import Dataset
from stagein.paths import printable
from stagein.sources import redact

FORMAT = 1
READY, NOT_READY, UNKNOWN = "ready", "not ready", "unknown"
HELD = "an update waits for a job"


@dataclass
class DatasetResult:
    """What came of one run's work on one data set."""

    dataset: str
    summary: str = ""
    error: str | None = None
    is_transient: bool = False
    held: bool = False
    stopped: bool = False


@dataclass(frozen=True)
class DatasetStatus:
    dataset: str
    state: str = UNKNOWN
    version: str | None = None
    last_run: str | None = None
    error: str | None = None  # of the last run
    activity: str | None = None
    last_audit: str | None = None  # its verdict
    audited_at: int | None = None  # seconds since 1970
    problem_count: int = 0
    problems: list[dict[str, str]] = field(default_factory=list)  # the first few
    files: int | None = None
    size: int | None = None
    created: str | None = None
    published_at: int | None = None
    source: str | None = None

    @property
    def ready(self) -> bool:
        return self.state == READY

    def after(self, result: DatasetResult) -> Self:
        error = result.error and printable(redact(result.error))
        activity = HELD if result.held else None
        return replace(self, last_run=result.summary or None, error=error, activity=activity)

    def with_last_run_of(self, earlier: Self) -> Self:
        return replace(self, last_run=earlier.last_run, error=earlier.error)


def read_status(dataset: Dataset) -> DatasetStatus:
    """By the disk alone, as `stagein check` does."""
    destination = dataset.job.destination
    try:
        readiness = check(destination, dataset.job.options.only)
        receipt, problems = readiness.receipt, readiness.problems
    except StageinError as error:
        receipt, problems = None, [Problem(".", str(error))]
    status = DatasetStatus(
        dataset.name,
        NOT_READY if problems else READY,
        problem_count=len(problems),
        problems=[
            {"path": printable(path), "problem": printable(problem)}
            for path, problem in problems[:SHOWN_IN_A_MESSAGE]
        ],
    )
    if receipt is None:
        return status
    if audit := last_audit(destination):
        earlier = "" if audit.version == receipt.version else " (another version)"
        verdict = outcome(audit) + earlier
        status = replace(status, last_audit=verdict, audited_at=int(audit.audited_at))
    return replace(
        status,
        version=receipt.version,
        files=receipt.files,
        size=receipt.size,
        created=receipt.origin.created,
        published_at=receipt.published_at,
        source=receipt.origin.source,
    )


def to_table(statuses: Sequence[DatasetStatus]) -> str:
    """The data of a table artifact."""
    return json.dumps([{**asdict(status), "format": FORMAT} for status in statuses])


def from_table(table: object) -> list[DatasetStatus]:
    """Nothing, if it is some other table, or in a format that a newer stagein wrote."""
    known = {known.name for known in fields(DatasetStatus)}
    try:
        rows: Any = json.loads(table) if isinstance(table, str) else table
        return [
            DatasetStatus(**{key: value for key, value in row.items() if key in known})
            for row in rows
            if row["format"] == FORMAT
        ]
    except (ValueError, TypeError, KeyError):
        return []
