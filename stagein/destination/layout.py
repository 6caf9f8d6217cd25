"""Where a destination keeps its state, and how its small JSON files are read.

No name in the state folder has an ending that data sets have, since a job's recursive search for
`*.json` or `*.parquet` would find it. Format 1 had such endings. Readers use its names where they
find them, and the next writer renames them (see upgrade.py).
"""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from stagein.destination.hidden import HIDDEN
from stagein.errors import DestinationError, UsageError
from stagein.model import STATE_FOLDER

# Of the receipt with its records, the journal, the history, the marks and the work area.
FORMAT = 2
CATALOG_ENDING = ".pq"
CATALOG_FOLDER = f"{STATE_FOLDER}/catalog"


# From the name of each state file to its name in format 1.
FORMER_NAMES = {
    **{name: f"{name}.json" for name in ("receipt", "damaged", "indexed", "history", "journal")},
    **{name: f"{name}.json" for name in ("owner", "work/waiting")},
    **{name: f"{name}.jsonl" for name in ("records", "work/clearing")},
    "audit-list": "audits.json",
}


def is_of_format_1(state_file: Path) -> bool:
    return bool(state_file.suffix)


def _in_state(name: str) -> "cached_property[Path]":
    return cached_property(lambda destination: destination.root / STATE_FOLDER / name)


def _renamed(name: str) -> Any:
    """A state file's path: by its name in format 1 for as long as that is there."""

    def path(destination: "Destination") -> Path:
        former = destination.state / FORMER_NAMES[name]
        return former if os.path.lexists(former) else destination.state / name

    return property(path)


@dataclass(frozen=True)
class Destination:
    root: Path

    state = _in_state("")
    receipt: ClassVar[Path] = _renamed("receipt")
    records: ClassVar[Path] = _renamed("records")
    catalog = _in_state("catalog")
    marks: ClassVar[Path] = _renamed("damaged")
    indexed: ClassVar[Path] = _renamed("indexed")
    originals = _in_state("originals")
    first = _in_state(f"first-part/{HIDDEN}")
    former_first = _in_state("first")  # in format 1: the view itself
    aside = _in_state("aside")
    previous = _in_state("previous")
    history: ClassVar[Path] = _renamed("history")
    last_use = _in_state("used")
    displaced = _in_state("displaced")
    journal: ClassVar[Path] = _renamed("journal")
    work = _in_state("work")
    clearing: ClassVar[Path] = _renamed("work/clearing")
    waiting: ClassVar[Path] = _renamed("work/waiting")
    audits = _in_state("audits")
    audit_list: ClassVar[Path] = _renamed("audit-list")
    lock = _in_state("lock")
    owner: ClassVar[Path] = _renamed("owner")
    hold = _in_state("hold")

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        text = os.fspath(path)
        if not text or "://" in text:
            raise UsageError("The destination must be a folder on this machine, such as /data/x.")
        return cls(Path(os.path.realpath(os.path.expanduser(text))))

    @property
    def kept(self) -> "Destination":
        """The version that --keep-previous has kept. In format 1 its tree was not hidden."""
        is_plain = (self.previous / STATE_FOLDER).is_dir()
        return Destination(self.previous if is_plain else self.previous / HIDDEN)

    def table(self, name: str) -> Path:
        """The catalog of `files`, `shards` or `samples`."""
        file = self.catalog / f"{name}{CATALOG_ENDING}"
        former = file.with_suffix(".parquet")
        return former if former.exists() and not file.exists() else file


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
        if os.path.basename(self.args[0]) == "records" and not os.path.exists(self.args[0]):
            return f"{self.args[0]} is missing, as after a purge. `stagein sync` restores it."
        return (
            f"{self.args[0]} is damaged. Remove the {STATE_FOLDER} folder and run `stagein sync`: "
            "files that verify are adopted."
        )
