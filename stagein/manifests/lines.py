"""What the manifests that are lists of lines share."""

from collections.abc import Iterable, Iterator
from itertools import chain

from stagein.errors import ManifestError
from stagein.manifests import text
from stagein.manifests.created import created_from
from stagein.model import Item
from stagein.spool import json_list

_MOST_IN_A_LINE = 16_000_000


def numbered(chunks: Iterable[bytes]) -> Iterator[tuple[str, str]]:
    """Each line that is neither blank nor a comment, after its place, such as "line 7"."""
    for number, line in enumerate(_lines(text.decoded(chunks, is_list=True)), 1):
        if line.strip()[:1] not in ("", "#"):
            yield f"line {number}", line.removesuffix("\r")


def _lines(windows: Iterator[str]) -> Iterator[str]:
    rest = ending = ""
    for window in windows:
        ending = ending or ("\n" if "\n" in window or "\r" not in window else "\r")
        *lines, rest = (rest + window).split(ending)
        yield from lines
        if len(rest) > _MOST_IN_A_LINE:
            raise ManifestError(f"it has a line of over {_MOST_IN_A_LINE:,} characters")
    yield rest


def created_of(items: Iterable[Item], places: Iterable[object] = ()) -> str:
    """Stands in for `created`: a digest of what a list says, whatever its spelling."""
    said = json_list((item.path, item.objects[0].digests[:1]) for item in items)
    return created_from(chain(["["], said, [", "], json_list(places), ["]"]))
