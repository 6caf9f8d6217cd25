"""What lies under a folder: each destination's version, its users, and the disk that it takes."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stagein.destination.disk_space import bytes_under
from stagein.destination.durable import disk_errors
from stagein.destination.history import abandoned_version
from stagein.destination.hold import is_held
from stagein.destination.holders import Holder, holders_of
from stagein.destination.last_use import last_use
from stagein.destination.layout import Destination
from stagein.destination.part import Part
from stagein.destination.previous import kept_bytes, previous_receipt
from stagein.destination.readiness import check
from stagein.destination.receipt import read_receipt
from stagein.errors import DestinationError
from stagein.model import STATE_FOLDER
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.tree import walk


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Times are seconds since 1970."""

    path: Path
    version: str | None = None
    size: int = 0
    files: int = 0
    part: str = ""  # the flags that chose it, if it is not the whole
    ready: bool = False
    problem: str | None = None  # the first reason why it is not ready
    held: bool = False
    holders: tuple[Holder, ...] = ()  # those that can be named
    last_use: float | None = None
    published_at: int | None = None
    unfinished_bytes: int = 0
    previous_version: str | None = None
    previous_bytes: int = 0
    rolled_back_from: str | None = None


def usage_of(destination: Destination) -> Usage:
    """It takes no lock, and needs no right to write. What cannot be read is its `problem`."""
    try:
        with disk_errors(destination.root):
            return _usage_of(destination)
    except DestinationError as error:
        return Usage(path=destination.root, problem=str(error))


def _usage_of(destination: Destination) -> Usage:
    receipt = read_receipt(destination)
    part = receipt.origin.part if receipt else Part()
    found = check(
        destination, part.only, exclude=part.exclude, split=part.split and str(part.split)
    )
    holders = tuple(holders_of(destination))
    held = bool(holders) or is_held(destination)
    previous, abandoned = previous_receipt(destination), abandoned_version(destination)
    return Usage(
        path=destination.root,
        version=receipt.version if receipt else None,
        size=receipt.size if receipt else 0,
        files=receipt.files if receipt else 0,
        part=part.flags,
        ready=found.ok,
        problem=None if found else found.problems[0].text,
        held=held,
        holders=holders,
        last_use=time.time() if held else last_use(destination),
        published_at=receipt.published_at if receipt else None,
        unfinished_bytes=bytes_under(destination.work),
        previous_version=previous.version if previous else None,
        previous_bytes=kept_bytes(destination),
        rolled_back_from=abandoned.version if abandoned else None,
    )


def destinations_under(root: Path) -> Iterator[Destination]:
    """`root` itself, or else those below it. It searches inside none, and behind no link."""
    if _is_destination(root):
        yield Destination(root)
        return
    found: set[Path] = set()

    def is_searched(path: str) -> bool:
        raise_if_cancelled()
        return os.path.basename(path) != STATE_FOLDER and not _is_destination(root / path)

    for _, child in walk(root, is_searched, ordered=True, guard=lambda _: suppress(OSError)):
        is_folder = child.is_dir(follow_symlinks=False) or child.is_symlink()
        if is_folder and _is_destination(Path(child.path)):
            if (destination := Destination.at(child.path)).root not in found:
                yield destination
            found.add(destination.root)


def _is_destination(folder: Path) -> bool:
    """A packed source and a folder that was only indexed have a state folder too."""
    at = Destination(folder)
    return any(map(os.path.exists, (at.receipt, at.records, at.journal, at.work, at.hold)))
