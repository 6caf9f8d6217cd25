"""The options of `stagein pack`."""

from collections.abc import Sequence
from dataclasses import dataclass

from stagein.errors import UsageError

DEFAULT_PART_BYTES = 4 << 30  # a stopped run loses the parts under way
DEFAULT_KEEP_OLD = 24 * 3600.0


@dataclass(frozen=True, kw_only=True)
class PackOptions:
    """`tarred` is --tar. It, `part_bytes` and `keep_old` are as OUT remembers if they are None."""

    part_bytes: int | None = None
    tarred: Sequence[str] | None = None
    exclude: Sequence[str] = ()
    no_exclude: bool = False
    include: Sequence[str] = ()
    no_include: bool = False
    follow_links: bool = False
    ignore_receipt: bool = False
    allow_damage: bool = False
    allow_partial: bool = False
    overwrite: bool = False
    dry_run: bool = False
    keep_old: float | None = None

    def __post_init__(self) -> None:
        if self.part_bytes is not None and self.part_bytes < 1:
            raise UsageError("--part-bytes must be at least 1. Write it like 500M or 4GiB.")
