"""The status of one data set on one node, in the form in which it travels through the server."""

import base64
import json
import os
import re
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from stagein.auditing import last_audit
from stagein.auditing.wording import outcome
from stagein.destination.readiness import Problem, check
from stagein.errors import SHOWN_IN_A_MESSAGE, StageinError
from stagein.fleet.config import Dataset
from stagein.paths import printable
from stagein.sources import scrub
from stagein.units import format_size

FORMAT = 1
READY, NOT_READY, UNKNOWN = "ready", "not ready", "unknown"
ABSENT = "absent"  # on purpose: it is on demand, or a run has removed it
_OF_THE_LAST_RUN = (
    "last_run",
    "last_run_id",
    "last_run_details",
    "error",
    "failing_since",
    "failed_on",
    "bytes_fetched",
    "bytes_from_peers",
    "is_removed",
)
_HIDDEN = re.compile(r'^\[stagein\]: # "([\w=-]*)"$', re.MULTILINE)
STAGING = "staging"
PAUSED = "paused in the UI"
HELD = "an update waits for a job"
AUDIT_HELD = "an audit waits for a job"


@dataclass
class DatasetResult:
    """What came of one run's work on one data set."""

    dataset: str
    summary: str = ""
    error: str | None = None
    is_transient: bool = False
    held: bool = False
    stopped: bool = False
    paused: bool = False
    skipped: bool = False  # since it is absent
    removed: bool = False  # or evicted
    evicted: list[str] = field(default_factory=list)  # other data sets, to make room for it
    details: list[str] = field(default_factory=list)  # which files, and what happened to them
    bytes_fetched: int = 0
    bytes_from_peers: int = 0
    retries: int = 0

    @property
    def is_synced(self) -> bool:
        """Of a sync: whether the data set is now as the config asks."""
        return not (self.error or self.held or self.stopped or self.skipped or self.removed)

    def note_bytes(self, fetched: int, from_peers: int) -> None:
        self.bytes_fetched, self.bytes_from_peers = fetched, from_peers
        self.summary += f", {format_size(from_peers)} from peers" * bool(from_peers)


@dataclass(frozen=True)
class DatasetStatus:
    dataset: str
    state: str = UNKNOWN
    version: str | None = None
    last_run: str | None = None
    error: str | None = None  # of the last sync if that failed, or else of the last run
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
    split: str | None = None  # the share that it holds
    leftovers: int = 0  # files of other versions that an older stagein left, until a sync
    checked_at: int | None = field(default=None, compare=False)  # when its files were looked at
    failing_since: int | None = None  # syncs have failed since then, and none has succeeded
    failed_on: str | None = None  # the version that was staged at the last such failure
    last_run_id: str | None = None
    last_run_details: list[str] = field(default_factory=list)
    bytes_fetched: int = 0  # by the last run
    bytes_from_peers: int = 0  # a part of those
    is_removed: bool = False  # by a run, so that only a sync which names it brings it back
    config_error: str | None = None  # why the node keeps an older config

    @property
    def absent(self) -> bool:
        return self.state == ABSENT

    @property
    def ready(self) -> bool:
        return self.state == READY

    def after(self, result: DatasetResult, is_sync: bool, run_id: str | None) -> Self:
        """With a run's result. Only a sync that succeeds clears a sync's failure."""
        error, since = result.error and printable(scrub(result.error)), self.failing_since
        failed_on, is_removed = self.failed_on, self.is_removed
        is_sync = is_sync and not result.skipped
        if result.removed:
            since, failed_on, is_removed = None, None, is_removed or not self.absent
        elif is_sync and not result.stopped:
            is_removed = False
            failed_on = (self.version or failed_on) if error else None
            since = (since or int(time.time())) if error else None
        elif since:
            error = self.error
        status = replace(
            self,
            last_run=result.summary or None,
            last_run_id=run_id,
            last_run_details=list(map(printable, result.details[:SHOWN_IN_A_MESSAGE])),
            bytes_fetched=result.bytes_fetched,
            bytes_from_peers=result.bytes_from_peers,
            error=error,
            failing_since=since,
            failed_on=failed_on,
            activity=HELD if result.held and is_sync else None,
            is_removed=is_removed,
        )
        if self.is_removed and not is_removed and self.absent:
            return replace(status, state=NOT_READY)
        return status._absent_if_removed()

    def _absent_if_removed(self) -> Self:
        if self.is_removed and not self.version:
            return replace(self, state=ABSENT, problems=[], problem_count=0)
        return replace(self, is_removed=False)

    @property
    def last_run_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OF_THE_LAST_RUN}

    def with_last_run_of(self, earlier: Self) -> Self:
        status = replace(self, **earlier.last_run_fields)._absent_if_removed()
        if status.failing_since and status.ready and status.version != status.failed_on:
            return replace(status, error=None, failing_since=None, failed_on=None)  # synced by hand
        return status


def read_status(dataset: Dataset) -> DatasetStatus:
    """Reads the status from the disk alone, as `stagein check` does."""
    destination, options, leftovers = dataset.job.destination, dataset.job.options, 0
    if dataset.on_demand and not any(
        map(os.path.lexists, (destination.journal, destination.receipt))
    ):
        return DatasetStatus(dataset.name, ABSENT, checked_at=int(time.time()))
    try:
        readiness = check(destination, options.only, exclude=options.exclude, split=options.split)
        receipt, problems = readiness.receipt, readiness.problems
        leftovers = len(readiness.leftovers)
    except StageinError as error:
        receipt, problems = None, [Problem(".", str(error))]
    status = DatasetStatus(
        dataset.name,
        NOT_READY if problems else READY,
        checked_at=int(time.time()),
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
        split=receipt.origin.split,
        leftovers=leftovers,
    )


def to_markdown(statuses: Sequence[DatasetStatus]) -> str:
    """A line of Markdown that carries the statuses for `stagein fleet`, and shows nothing."""
    rows = json.dumps([{**asdict(status), "format": FORMAT} for status in statuses])
    return f'[stagein]: # "{base64.urlsafe_b64encode(rows.encode()).decode()}"'


def from_artifact(markdown: object) -> list[DatasetStatus]:
    """Reads that line. Anything else gives nothing."""
    known = {known.name for known in fields(DatasetStatus)}
    if not (isinstance(markdown, str) and (hidden := _HIDDEN.search(markdown))):
        return []
    try:
        return [
            DatasetStatus(**{key: value for key, value in row.items() if key in known})
            for row in json.loads(base64.urlsafe_b64decode(hidden[1]))
            if row["format"] == FORMAT
        ]
    except (ValueError, TypeError, KeyError):
        return []
