"""From a config's bytes to its TOML, and from a TOML value to what its key means.

Each reader raises UsageError with the cause, for the caller to put the key in front of.
"""

import json
import re
import tomllib
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from stagein.errors import UsageError
from stagein.impostors import name_impostor
from stagein.units import parse_size

MAX_CONFIG_BYTES = 1 << 20
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_DURATION = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(s|m|min|h)?\s*")
_UNIT_SECONDS = {None: 1, "s": 1, "m": 60, "min": 60, "h": 3600}
# What pasting from a page or a chat brings: no-break spaces around a key, and code fences.
_LINE_START = re.compile(r"^[^\S\n]*(?:```.*|([\w-]+)[^\S\n]*(=)[^\S\n]*)?", re.MULTILINE)


def read_toml(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{error.strerror}. Give the path of the node's TOML config.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise UsageError("it is over 1 MiB. Give the path of the node's TOML config.")
    if impostor := name_impostor(content):
        raise UsageError(f"it is {impostor}, not TOML.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise UsageError(f"byte {error.start} is not text. Save the file as UTF-8.") from None
    text = text.lstrip("\ufeff").rstrip("\0\x1a").replace("\r\n", "\n").replace("\r", "\n")
    try:
        return tomllib.loads(_LINE_START.sub(r"\1\2", text))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f'it is not valid TOML: {error}. Each key comes once, and text goes in "plain quotes".'
        ) from None


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UsageError('it must be text in quotes, such as "abc", and not empty.')
    return value.strip()


def texts(value: object) -> tuple[str, ...]:
    """One text counts as a list of one."""
    return tuple(map(text, value if isinstance(value, list) else [value]))


def name(value: object) -> str:
    """Names become folders, deployments and Parquet partitions."""
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise UsageError(
            f"{value!r} cannot be a name. Use up to 100 of A-Z, a-z, 0-9, '.', '_' and '-', "
            "starting with a letter or digit."
        )
    return value


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise UsageError("it must be true or false, without quotes.")
    return value


def size(value: object) -> int:
    return parse_size(str(value))


def rate(value: object) -> int:
    if not (bytes_a_second := size(value)):
        raise UsageError("it must be above 0. Leave it out for no limit.")
    return bytes_a_second


def seconds(value: object) -> float:
    if not (match := _DURATION.fullmatch(str(value))):
        raise UsageError(f'{value!r} is not a length of time. Write it like 30, "10m" or "2h".')
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def timeout(value: object) -> float:
    if not 0 < (length := seconds(value)) < float("inf"):
        raise UsageError("it must be above 0 seconds.")
    return length


def zone(value: object) -> ZoneInfo:
    try:
        return ZoneInfo(text(value))
    except (KeyError, ValueError, OSError):
        raise UsageError(f'{value!r} is not a time zone. Write it like "Europe/Paris".') from None
