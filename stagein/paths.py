"""Which names may be written under a destination, and how globs choose among them."""

import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import translate
from functools import lru_cache
from itertools import accumulate

from stagein.model import STATE_FOLDER

MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 3072  # leaves room for the work area's own prefix under PATH_MAX
MAX_PATH_DEPTH = 200
_PLAIN = re.compile(r"[^/.\0][^/\0]*(?:/[^/.\0][^/\0]*)*").fullmatch


def clean_path(name: str) -> str:
    """`name` without `.` and empty parts; "" is the destination itself.

    Raises ValueError with the reason if it may not be written, for the caller to put in context.
    """
    plain = name.removeprefix("./")
    if len(name) <= MAX_NAME_BYTES and name.isascii() and _PLAIN(plain):  # nearly every name
        return plain
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise ValueError("leaves the destination")
    if parts and parts[0].lower() == STATE_FOLDER:
        raise ValueError(f"lies in {STATE_FOLDER}/, which is stagein's own folder")
    cleaned = "/".join(parts)
    try:
        encoded = cleaned.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise ValueError("is not valid Unicode") from None
    if b"\0" in encoded:
        raise ValueError("holds a NUL character")
    if len(encoded) > MAX_PATH_BYTES:
        raise ValueError(f"is over {MAX_PATH_BYTES:,} bytes long")
    if len(parts) - 1 > MAX_PATH_DEPTH:
        raise ValueError(f"is over {MAX_PATH_DEPTH} folders deep")
    if max(map(len, encoded.split(b"/"))) > MAX_NAME_BYTES:
        raise ValueError(f"has a part over {MAX_NAME_BYTES} bytes, which no disk can hold")
    return cleaned


def from_the_top(path: str) -> Iterator[str]:
    """`a`, `a/b` and `a/b/c` for `a/b/c`."""
    return accumulate(path.split("/"), "{}/{}".format)


def plain_glob(written: str) -> str:
    return written.removeprefix("./").rstrip("/")


def matches(path: str, globs: Iterable[str]) -> bool:
    """Whether a glob names `path` or a folder above it. `*` also matches `/`."""
    return bool(matcher(tuple(globs))(path))


@lru_cache(maxsize=4096)
def matcher(globs: tuple[str, ...]) -> Callable[[str], object]:
    """`matches` as one pattern, for many paths."""
    plain = set(map(plain_glob, globs))
    forms = (
        form
        for glob in plain
        for form in (rf"{re.escape(glob)}\Z", translate(glob), translate(f"{glob}/*"))
    )
    match = re.compile("|".join(forms) or "(?!)").match
    # What follows a glob's last wildcard must be in the path, which is far quicker to rule out.
    endings = {re.escape(re.split(r"[*?\[\]]", glob)[-1]) for glob in plain}
    has_ending = re.compile("|".join(endings)).search
    return lambda path: has_ending(path) and match(path)


def printable(text: str) -> str:
    """A name as valid Unicode: bytes that are not UTF-8 become `\\xNN`."""
    if text.isascii():
        return text
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def shortened(path: str, most: int = 300) -> str:
    """A path for a title. It may be ten times as long as any list of runs can show."""
    return printable(path if len(path) <= most else f"{path[: most // 2]}…{path[-most // 2 :]}")
