"""What names tell of archives: which files may be pieces of one, and in what order."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from stagein.paths import matches, plain_glob

_ARCHIVE = r"\.(?:tar(?:\.(?:gz|zstd|zst|xz|bz2))?|tgz|tbz2?|txz|tzst|zip)"
_WORD = r"(?:parts?|piece|split|chunk|vol)[._-]?"
_MARK = rf"(?P<mark>[._-]*(?:{_WORD})?)"
_TAIL = rf"(?P<total>[._-]?of[._-]?[0-9]+)?(?P<extension>{_ARCHIVE}|\.part|\.bin)?"
_PATTERNS = [
    re.compile(pattern + _TAIL, re.IGNORECASE | re.DOTALL | re.ASCII).fullmatch
    for pattern in (
        rf"(?P<stem>.*{_ARCHIVE}){_MARK}(?P<counter>[0-9]{{1,18}}|(?-i:[a-z]{{2,12}}))",
        rf"(?P<stem>.*?){_MARK}(?P<counter>[0-9]{{1,18}}|(?-i:[a-z]{{2,12}}))",
    )
]
_TOTAL = re.compile(r"[._-]?of[._-]?([0-9]+)", re.IGNORECASE)
_PIECE_WORD = re.compile(rf"{_WORD}\Z", re.IGNORECASE)
_ENDS_AS_ARCHIVE = re.compile(rf"{_ARCHIVE}\Z", re.IGNORECASE).search


def is_named_as_archive(path: str) -> bool:
    return bool(_ENDS_AS_ARCHIVE(path))


class Numbered(NamedTuple):
    path: str
    counter: str  # "001" or "ab"


@dataclass(frozen=True)
class Series:
    """Files whose names differ only in a counter. They may be pieces, whole archives, or both."""

    before: str  # each name, up to its counter
    after: str
    joined: str | None  # the name without the counter, if anything is left of it
    files: tuple[Numbered, ...]  # in order

    @property
    def is_named_as_archives(self) -> bool:
        return is_named_as_archive(self.after)

    @property
    def counts_from_one(self) -> bool:
        """Whether its names show that there is no piece 0: `x.001`, or `5-of-5` as the last."""
        last = self.files[-1].counter
        if total := _TOTAL.match(self.after):
            return last.isdigit() and int(total[1]) == int(last)
        return self.before.endswith(".") and not self.after and self.files[0].counter == "001"

    @property
    def is_named_as_pieces(self) -> bool:
        """As `x.tar.part1`, `x.tar.01` and `x.tar.ab` are. wget calls a second copy `x.tar.1`."""
        counter = self.files[0].counter
        is_counter = counter[0] == "0" or counter.isalpha() or _PIECE_WORD.search(self.before)
        joins = is_named_as_archive(self.joined or "") and not self.is_named_as_archives
        return joins and bool(is_counter)

    def path_of(self, counter: str) -> str:
        return self.before + counter + self.after


def series_among(paths: Iterable[str]) -> Iterator[Series]:
    """No path is in two. `x.tar.gz` is the piece `gz` only beside others such as `x.tar.aa`."""
    left = set(paths)
    for pattern in _PATTERNS:
        alike = defaultdict[tuple[str, str, str | None, int], list[Numbered]](list)
        for path in left:
            folder, slash, name = path.rpartition("/")
            if parts := pattern(name):
                stem, counter, extension = parts["stem"], parts["counter"], parts["extension"] or ""
                keeps_extension = is_named_as_archive(extension) and not is_named_as_archive(stem)
                joined = folder + slash + stem + extension * keeps_extension if stem else None
                before = folder + slash + stem + parts["mark"]
                after = name[parts.end("counter") :]
                alike[before, after, joined, _width(counter)].append(Numbered(path, counter))
        for (before, after, joined, width), files in alike.items():
            files.sort(key=lambda file: (0 if width else int(file.counter), file.counter))
            if not width or _counts_in_letters([file.counter for file in files]):
                left.difference_update(file.path for file in files)
                yield Series(before, after, joined, tuple(files))


def around(paths: Iterable[str], globs: Sequence[str]) -> list[str]:
    """Those that a glob may name, by themselves or joined, and all that may be in their series.

    It spares `series_among`, which is slow, the many files that have nothing to do with archives.
    """
    # A joined name is the start of its pieces' names, unless those end like archives.
    ordered, wider = sorted(paths), [*globs, *(f"{plain_glob(glob)}*" for glob in globs)]
    kept = {path for path in ordered if is_named_as_archive(path) or matches(path, wider)}
    frames = set()
    for folder, slash, name in (path.rpartition("/") for path in kept):
        for parts in filter(None, (pattern(name) for pattern in _PATTERNS)):
            start, end = parts.span("counter")
            frames.add((folder + slash + name[:start], name[end:]))
    for before, after in frames:
        first, end = (bisect_left(ordered, start) for start in (before, f"{before}\U0010ffff"))
        alike = (path for path in ordered[first:end] if path.endswith(after))
        kept.update(path for path in alike if "/" not in path[len(before) :])
    return sorted(kept)


def is_first(counter: str) -> bool:
    return int(counter) <= 1 if counter.isdigit() else counter.endswith("aa")


def follows(counter: str, following: str) -> bool:
    if following == _widened(after(counter)):
        return True
    if counter.isdigit():
        return int(following) == int(counter) + 1
    return following == after(counter)


def after(counter: str) -> str:
    if counter.isdigit():
        return str(int(counter) + 1).zfill(len(counter))
    kept = counter.rstrip("z") or "`"
    return (kept[:-1] + chr(ord(kept[-1]) + 1)).ljust(len(counter), "a")


def _widened(counter: str) -> str:
    """`split` goes from yz to zaaa, and from 89 to 9000, so that its names go on sorting."""
    top, zero = "90" if counter.isdigit() else "za"
    is_at_limit = 2 * (len(counter) - len(counter.lstrip(top))) == len(counter)
    return counter + 2 * zero if is_at_limit else counter


def _width(counter: str) -> int:
    """0 for numbers. Letters count in one width, apart from `split`'s widening."""
    if counter.isdigit():
        return 0
    is_widened = counter.startswith("z" * (len(counter) // 2 - 1)) and not len(counter) % 2
    return 2 if is_widened else len(counter)


def _counts_in_letters(counters: list[str]) -> bool:
    """Whether these are counters, and not words or extensions such as `sig`."""
    starts_low = not counters[0][:-1].strip("a")
    return starts_low or any(follows(*pair) for pair in pairwise(counters))
