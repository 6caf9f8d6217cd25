"""The part of a data set that is staged or asked for: --only, --exclude and --split."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from stagein.errors import UsageError
from stagein.paths import matches, plain_glob

_SPLIT = re.compile(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*")
_SET = re.compile(r"\[!?.[^]]*]")  # in a glob


class Split(NamedTuple):
    """One of `shares` disjoint shares of the shards. Its text is `I/N`."""

    number: int  # counted from 0
    shares: int

    def __str__(self) -> str:
        return f"{self.number}/{self.shares}"


def parse_split(text: object) -> Split:
    if not (match := _SPLIT.fullmatch(str(text))):
        raise UsageError(f"--split {text!r} is not I/N. Write it like 0/4, the first of 4 shares.")
    number, shares = map(int, match.groups())
    if not shares:
        raise UsageError(f"--split {text} has no shares. N must be 1 or more.")
    if number >= shares:
        raise UsageError(
            f"--split {text} is past the last share. Shares are counted from 0, "
            f"so the last is {Split(shares - 1, shares)}."
        )
    return Split(number, shares)


@dataclass(frozen=True)
class Part:
    """It is false if it is the whole."""

    only: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    split: Split | None = None

    @classmethod
    def of(
        cls, only: str | Iterable[str] = (), exclude: str | Iterable[str] = (), split: object = None
    ) -> Self:
        """From options as people give them, so that equal parts compare equal. 0/1 is no split."""
        share = None if split is None else parse_split(split)
        return cls(_globs(only), _globs(exclude), share if share and share.shares > 1 else None)

    def covers(self, asked: "Part") -> bool:
        """Whether a job that asks for `asked` may run on this part.

        The whole does not cover a share: its indexes would give every rank all the samples.
        """
        has_only = not self.only or (bool(asked.only) and all(map(self._has, asked.only)))
        return has_only and set(self.exclude) <= set(asked.exclude) and self.split == asked.split

    def _has(self, glob: str) -> bool:
        """Whether `only` is sure to name all that `glob` does, as `train` does of `train/0*`."""
        simple = [own for own in self.only if not {"?", "["} & set(own)]
        return glob in self.only or matches(_SET.sub("?", glob), simple)

    @property
    def flags(self) -> str:
        flags = [f"--only {glob!r}" for glob in self.only]
        flags += [f"--exclude {glob!r}" for glob in self.exclude]
        return " ".join(flags + [f"--split {self.split}"] * bool(self.split))

    def __bool__(self) -> bool:
        return bool(self.only or self.exclude or self.split)


def _globs(given: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(map(plain_glob, [given] if isinstance(given, str) else given))))
