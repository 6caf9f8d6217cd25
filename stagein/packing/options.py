"""The options of `stagein pack`."""

from collections.abc import Sequence
from dataclasses import dataclass

from stagein.errors import UsageError
from stagein.options import option, options_of

DEFAULT_PART_BYTES = 4 << 30  # a stopped run loses the parts under way
DEFAULT_KEEP_OLD = 24 * 3600.0


@dataclass(frozen=True, kw_only=True)
class PackOptions:
    """`part_bytes`, `tarred` and `keep_old` are as OUT remembers if they are None."""

    part_bytes: int | None = option(
        None,
        "split larger files and tarballs "
        f"(default: as OUT was packed, or {DEFAULT_PART_BYTES >> 30}GiB)",
        "N",
    )
    tarred: Sequence[str] | None = option(
        None,
        "pack this folder of DIR as tarballs, best for many small files "
        "(default: as OUT was packed)",
        "SUBFOLDER",
        key="tar",
    )
    exclude: Sequence[str] = option(
        (), "leave out the paths that match, in this pack and later ones to OUT"
    )
    no_exclude: bool = option(False, "forget the --exclude that OUT remembers")
    include: Sequence[str] = option(
        (), "pack these, though they look like credentials or a cache's litter"
    )
    no_include: bool = option(False, "forget the --include that OUT remembers")
    follow_links: bool = option(False, "pack what links lead to, in place of the links")
    ignore_receipt: bool = option(
        False, "pack a staged folder as it is now, with your changes to it"
    )
    allow_damage: bool = option(False, "go on though shards are missing or damaged")
    allow_partial: bool = option(
        False, "go on though links lead to nothing, or a staged folder holds only a part"
    )
    overwrite: bool = option(
        False, "replace another data set, a version not seen here, or others' objects"
    )
    dry_run: bool = option(False, "show what would be written and deleted, and change nothing")
    keep_old: float | None = option(
        None,
        "keep replaced objects this long, for nodes that are still fetching them "
        f"(default: {DEFAULT_KEEP_OLD / 3600:g}h, or a longer time that OUT was given)",
    )

    def __post_init__(self) -> None:
        if self.part_bytes is not None and self.part_bytes < 1:
            raise UsageError("--part-bytes must be at least 1. Write it like 500M or 4GiB.")
        if self.keep_old is not None and not self.keep_old >= 0:
            raise UsageError("--keep-old must be a length of time, such as 2h, or 0.")


PACK_OPTIONS = options_of(PackOptions)
