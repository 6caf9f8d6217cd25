"""Sizes and counts as people write and read them."""

import re

from stagein.errors import UsageError

_SIZE = re.compile(
    r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgtp])(i)?)?(?:(?:b|bits?)?(?:/s)?|bps)\s*", re.IGNORECASE
)
# In `10gb/s` or `50Gb`, a small b is as likely to be casual typing, so those are bytes.
_IN_BITS = re.compile(r"(?i:bit)|[KMGTP]i?b/s|bps")
_DURATION = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(s|m|min|h)?\s*")
_UNIT_SECONDS = {None: 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def parse_duration(text: object) -> float:
    """In seconds, from `30`, `30s`, `10m` or `2h`."""
    if not (match := _DURATION.fullmatch(str(text))):
        raise UsageError(f'{text!r} is not a length of time. Write it like 30, "10m" or "2h".')
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def parse_size(text: str | int) -> int:
    """In bytes: `50G` is 50 * 10**9, `50GiB` is 50 * 2**30, and a link's `8Gb/s` is 10**9."""
    match = _SIZE.fullmatch(str(text))
    if not match:
        raise UsageError(f"{text!r} is not a size. Write it like 500M, 50G or 2GiB.")
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    count = (float(number) if "." in number else int(number)) * (1024 if binary else 1000) ** power
    return int(count) // (8 if _IN_BITS.search(str(text)) else 1)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(size) < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s" if minutes else f"{rest} s"
    return f"{minutes // 60} h {minutes % 60} min"
