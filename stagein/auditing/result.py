"""What an audit found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from stagein.destination.receipt import Receipt
from stagein.errors import SHOWN_IN_A_MESSAGE, NotReady, StageinError

# touched: only the mtime differs. replaced: another type of file. unfinished: the whole of DEST.
DamageKind = Literal[
    "changed", "missing", "cut", "link", "replaced", "unreadable", "touched", "unfinished"
]
Method = Literal["pieces", "sha256"]
_REPORT_KEYS = (
    *("verdict", "source", "host", "created", "only", "exclude", "split"),
    *("files", "samples", "marks_saved", "warnings"),
)


class DamageFound(NotReady):
    """The error of an audit that ran to its end and lists its problems."""


class Finding(NamedTuple):
    path: str
    problem: str
    kind: DamageKind
    fix: str  # what a repair does about it


class Proof(NamedTuple):
    """Files that have the same evidence."""

    what: str
    files: int
    size: int
    basis: str  # what vouched for them at staging: hash, count, size or generated
    at_staging: str
    now: str


class Group(NamedTuple):
    name: str
    files: int
    size: int
    samples: int


class AuditSummary(NamedTuple):
    """One line of a destination's history."""

    audited_at: float  # seconds since 1970
    node: str
    version: str
    ok: bool
    method: Method
    seconds: float
    bytes_read: int
    problems: int
    repaired: int
    foreign: int
    damaged: list[str]  # the first few paths that have a problem


@dataclass(frozen=True, repr=False)
class AuditResult:
    dest: str
    node: str
    receipt: Receipt
    method: Method
    audited_at: float  # when it began, in seconds since 1970
    seconds: float = 0.0
    bytes_read: int = 0
    bytes_fetched: int = 0
    bytes_from_peers: int = 0
    problems: Sequence[Finding] = ()  # those that remain
    repaired: Sequence[Finding] = ()
    displaced: Sequence[str] = ()  # edited files that the repair has saved
    changed_mutable: Sequence[Finding] = ()
    foreign: Sequence[str] = ()
    leftovers: Sequence[str] = ()  # stagein's files of other versions, which are not read
    proofs: Sequence[Proof] = ()
    groups: Sequence[Group] = ()  # largest first
    history: Sequence[AuditSummary] = ()  # earlier audits, latest first
    finished: bool = True  # whether every file was looked at
    unsaved: str | None = None  # why no mark was saved
    error: StageinError | None = None  # DamageFound, or else why it or its repair stopped

    @property
    def ok(self) -> bool:
        return self.error is None

    def __bool__(self) -> bool:
        return self.ok

    def __getattr__(self, key: str) -> Any:
        """The JSON report's other keys."""
        if key not in _REPORT_KEYS:
            raise AttributeError(key)
        from stagein.auditing.report import report_fields

        return report_fields(self)[key]

    @property
    def version(self) -> str:
        return self.receipt.version

    @property
    def summary(self) -> AuditSummary:
        return AuditSummary(
            audited_at=self.audited_at,
            node=self.node,
            version=self.version,
            ok=self.ok,
            method=self.method,
            seconds=self.seconds,
            bytes_read=self.bytes_read,
            problems=len(self.problems),
            repaired=len(self.repaired),
            foreign=len(self.foreign),
            damaged=[found.path for found in self.problems[:SHOWN_IN_A_MESSAGE]],
        )

    def __repr__(self) -> str:
        return f"AuditResult({self.dest!r}, ok={self.ok}, problems={len(self.problems)})"
