"""Where a destination keeps its state, and how its small JSON files are read."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from stagein.errors import DestinationError, UsageError
from stagein.model import STATE_FOLDER

# Of the receipt with its records, the journal, the history, the marks and the work area.
FORMAT = 1


def _in_state(name: str) -> "cached_property[Path]":
    return cached_property(lambda destination: destination.root / STATE_FOLDER / name)


@dataclass(frozen=True)
class Destination:
    root: Path
    state = _in_state("")
    receipt = _in_state("receipt.json")
    records = _in_state("records.jsonl")
    catalog = _in_state("catalog")
    marks = _in_state("damaged.json")
    indexed = _in_state("indexed.json")
    first = _in_state("first")
    previous = _in_state("previous")
    history = _in_state("history.json")
    last_use = _in_state("used")
    displaced = _in_state("displaced")
    journal = _in_state("journal.json")
    work = _in_state("work")
    clearing = _in_state("work/clearing.jsonl")
    waiting = _in_state("work/waiting.json")
    audit_list = _in_state("audits.json")
    lock = _in_state("lock")
    owner = _in_state("owner.json")
    hold = _in_state("hold")

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        text = os.fspath(path)
        if not text or "://" in text:
            raise UsageError("The destination must be a folder on this machine, such as /data/x.")
        return cls(Path(os.path.realpath(os.path.expanduser(text))))


def encode_state(fields: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **fields}, indent=1).encode() + b"\n"


def read_state(file: Path) -> dict[str, Any] | None:
    """The fields of a file that `encode_state` made, or None if there is none."""
    try:
        fields: dict[str, Any] = json.loads(file.read_bytes())
        newer = fields.pop("format") > FORMAT
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise DamagedState(file) from None
    if newer:
        raise DestinationError(f"{file} was written by a newer stagein. Upgrade this one.")
    return fields


class DamagedState(DestinationError):
    """Its one argument is the file."""

    def __str__(self) -> str:
        if os.path.basename(self.args[0]) == "records.jsonl" and not os.path.exists(self.args[0]):
            return f"{self.args[0]} is missing, as after a purge. `stagein sync` restores it."
        return (
            f"{self.args[0]} is damaged. Remove the {STATE_FOLDER} folder and run `stagein sync`: "
            "files that verify are adopted."
        )
