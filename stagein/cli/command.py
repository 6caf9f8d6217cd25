"""What a command is given, and what it gives back.

A command is a module with `add_arguments(parser)` and `run(args) -> Outcome`. Its
docstring is its help. It may have `FAILED`, the JSON keys that it prints when it raises.
"""

import argparse
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stagein.errors import StageinError, UsageError
from stagein.units import parse_duration, parse_size


@dataclass(frozen=True)
class Outcome:
    summary: str  # for people, on standard output
    fields: dict[str, Any]  # for --json
    error: StageinError | None = None


def size_argument(text: str) -> int:
    try:
        return parse_size(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def seconds_argument(text: str) -> float:
    try:
        seconds = float(text.strip().removesuffix("s"))
    except ValueError:
        seconds = -1
        with suppress(UsageError):
            seconds = parse_duration(text)
    if not seconds >= 0:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of seconds, such as 30, or 15m."
        )
    return seconds
