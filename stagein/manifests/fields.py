"""Typed access to a manifest's fields, with errors that name the entry."""

import re
from collections.abc import Iterable
from typing import Any

from stagein.errors import ManifestError
from stagein.paths import clean_path
from stagein.spool import sorted_spool

MAX_NUMBER = 1 << 60
# The digests that a list may give, with their hex digits. sha256 leads: it is computed in any case.
DIGITS = {
    "sha256": 64,
    "sha512": 128,
    "blake2b": 128,
    "sha384": 96,
    "sha224": 56,
    "sha1": 40,
    "md5": 32,
}
_HEX = re.compile("[0-9a-f]+")
_WHOLE_NUMBER = re.compile(r"(\d{1,3}([,_ ]\d{3}){1,6}|\d{1,19})(\.0*)?", re.ASCII)


def invalid(where: str, value: Any, wanted: str) -> ManifestError:
    found = "is missing" if value is None else f"is {ascii(value)[:80]}"
    return ManifestError(f"{where} {found}, but must be {wanted}")


def mapping(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise invalid(where, value, "an object")
    return value


def sequence(value: Any, where: str) -> list[Any]:
    if not isinstance(value, list):
        raise invalid(where, value, "a list")
    return value


def text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise invalid(where, value, "text")
    return value


def count(value: Any, where: str) -> int:
    """A whole number, also when it is written as text or as 5.0."""
    number = value
    if isinstance(value, str) and _WHOLE_NUMBER.fullmatch(value.strip()):
        number = int(re.sub(r"\..*|\D", "", value.strip()))
    elif isinstance(value, float) and value.is_integer():
        number = int(value)
    if type(number) is not int or not 0 <= number <= MAX_NUMBER:
        raise invalid(where, value, "a whole number, 0 or more")
    return number


def digest(value: Any, where: str, algorithm: str = "sha256", digits: int = 64) -> str:
    if isinstance(value, str) and len(value) == digits and _HEX.fullmatch(value):
        return value
    cleaned = text(value, where).strip().lower().removeprefix(f"{algorithm}:").strip()
    if not re.fullmatch(f"[0-9a-f]{{{digits}}}", cleaned):
        raise invalid(where, value, f"{digits} hex digits")
    return cleaned


def algorithm(written: str, where: str) -> str:
    """The name in DIGITS for a spelling such as SHA256, sha-256 or OpenSSL's SHA2-256."""
    name = written.strip().lower().replace("sha2-", "sha").replace("-", "")
    if name not in DIGITS:
        raise invalid(f"{where}: the algorithm", written, f"one of {', '.join(sorted(DIGITS))}")
    return name


def folder(value: Any, where: str) -> str:
    """A path inside the destination; "" is the destination itself."""
    try:
        return clean_path(text(value, where))
    except ValueError as reason:
        raise ManifestError(f"{where}: the path {ascii(value)[:200]} {reason}") from None


def path(value: Any, where: str) -> str:
    if cleaned := folder(value, where):
        return cleaned
    raise invalid(where, value, "a file's path")


def require_distinct(paths: Iterable[str]) -> None:
    """Refuses a path that appears twice, or that is also another's folder."""
    before: list[str] = []  # the earlier paths with which this one begins
    for name in sorted_spool(paths):
        while before and not name.startswith(before[-1]):
            before.pop()
        for parent in before:
            if parent == name:
                raise ManifestError(f"two entries are for the path {name!r}")
            if name[len(parent)] == "/":
                raise ManifestError(f"{parent!r} is a file, and also the folder of {name!r}")
        before.append(name)
