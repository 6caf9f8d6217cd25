"""Where a destination keeps its state, and how its small JSON files are read."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from stagein.errors import DestinationError, UsageError
from stagein.model import STATE_FOLDER

# Of the receipt with its records, the journal, the damage marks and the work area.
FORMAT = 1


@dataclass(frozen=True)
class Destination:
    root: Path

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        text = os.fspath(path)
        if not text or "://" in text:
            raise UsageError("The destination must be a folder on this machine, such as /data/x.")
        return cls(Path(os.path.realpath(os.path.expanduser(text))))

    @property
    def state(self) -> Path:
        return self.root / STATE_FOLDER

    @property
    def receipt(self) -> Path:
        return self.state / "receipt.json"

    @property
    def records(self) -> Path:
        return self.state / "records.jsonl"

    @property
    def catalog(self) -> Path:
        return self.state / "catalog"

    @property
    def marks(self) -> Path:
        return self.state / "damaged.json"

    @property
    def journal(self) -> Path:
        return self.state / "journal.json"

    @property
    def work(self) -> Path:
        return self.state / "work"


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
    def __init__(self, file: Path | str) -> None:
        super().__init__(file)

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is damaged. Remove the {STATE_FOLDER} folder and run `stagein sync`: "
            "files that verify are adopted."
        )
