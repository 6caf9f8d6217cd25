"""The options of `stagein pack`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from stagein.errors import UsageError
from stagein.units import parse_duration, parse_size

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
        if self.keep_old is not None and not self.keep_old >= 0:
            raise UsageError("--keep-old must be a length of time, such as 2h, or 0.")

    @classmethod
    def from_keywords(cls, **given: Any) -> Self:
        """From values as people give them: `"4GiB"`, `"2h"`, and one text or a list of them.

        None leaves an option at its default.
        """
        names = [option.name for option in fields(cls)]
        if unknown := given.keys() - set(names):
            raise UsageError(f"There is no option {min(unknown)}. Choose from {', '.join(names)}.")
        values = {name: value for name, value in given.items() if value is not None}
        for name in values.keys() & {"tarred", "exclude", "include"}:
            is_one = isinstance(values[name], str | os.PathLike)
            values[name] = list(map(os.fspath, [values[name]] if is_one else values[name]))
        for name, parse in ("part_bytes", parse_size), ("keep_old", parse_duration):
            if isinstance(values.get(name), str):
                values[name] = parse(values[name])
        return cls(**values)
