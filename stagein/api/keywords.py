"""The keywords of the Python API, for type checkers and editors. No call needs them to run.

They are wider than the fields of the options, since a value may be given as on the command line.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Literal, TypedDict

from stagein.api import Location
from stagein.progress import Bar

Locations = Location | Sequence[Location]
Globs = str | Sequence[str]
Size = int | str  # bytes, or a text such as "50G"
Duration = float | str  # seconds, or a text such as "15m"
Watcher = Callable[[Bar], object] | Literal[False] | None


class ControlKeywords(TypedDict, total=False):
    """What every long call takes, beside its command's options."""

    cancel: threading.Event | None
    progress: Watcher


class _FetchKeywords(ControlKeywords, total=False):
    """What a sync and a repair have in common."""

    mirrors: Locations
    node: str
    overwrite: bool
    min_free: Size
    limit_rate: Size | None
    stall_timeout: Duration
    retry_for: Duration
    requester_pays: bool
    no_prefect: bool


class SyncKeywords(_FetchKeywords, total=False):
    no_manifest: bool
    require_hashes: bool
    extract: Globs
    only: Globs
    exclude: Globs
    split: str | None
    first: Globs
    force: bool
    prune: bool
    replace: bool
    allow_older: bool
    allow_damage: bool
    keep_compressed: bool
    decompress: bool
    mutable: Globs
    wait: Duration
    drain: bool
    keep_previous: bool
    expect: str | None
    keep_mtimes: bool
    dask: str | None
    verify: str | None


class AuditKeywords(_FetchKeywords, total=False):
    sha256: bool
    repair: bool
    source: str | None
    read_rate: Size | None
    report: Locations


class PackKeywords(ControlKeywords, total=False):
    part_bytes: Size | None
    tarred: Locations | None
    exclude: Globs
    no_exclude: bool
    include: Globs
    no_include: bool
    follow_links: bool
    ignore_receipt: bool
    allow_damage: bool
    allow_partial: bool
    overwrite: bool
    dry_run: bool
    keep_old: Duration | None
