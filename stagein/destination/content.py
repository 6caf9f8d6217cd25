"""Reads a file to compare it with its record, where its size and mtime cannot tell."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from stagein.destination.hidden import location
from stagein.destination.readiness import MODIFIED, entry_problem
from stagein.destination.records import Record
from stagein.errors import RotFound
from stagein.hashing import PIECES, Checksums
from stagein.model import FileEntry
from stagein.progress import current_progress
from stagein.tree import lstat


def as_read(root: Path, entry: FileEntry) -> FileEntry | None:
    """The entry with its file's present mtime, if the content is still the recorded one."""
    file, on_bytes = location(root, entry.path), current_progress().advance
    with suppress(OSError):
        mtime_ns = os.lstat(file).st_mtime_ns  # first, so that a write meanwhile shows later
        if entry.pieces:  # several times as quick as its sha256
            pieces = Checksums([PIECES]).read(file, on_bytes).digest(PIECES)
            return entry._replace(mtime_ns=mtime_ns) if pieces == entry.pieces else None
        found = Checksums().read(file, on_bytes).entry(entry.path, mtime_ns)
        return found._replace(offset=entry.offset) if found.sha256 == entry.sha256 else None
    return None


def with_proven_mtime(root: Path, entry: FileEntry) -> FileEntry:
    """The entry with its file's present mtime, if only that has changed."""
    return (entry_problem(root, entry) == MODIFIED and as_read(root, entry)) or entry


def drop_rotten_links(records: Iterable[Record]) -> None:
    """Reads those files of finished items that have a second name. Raises RotFound if one is wrong.

    An update links the files that it reuses, so while it waits they share the staged files' rot.
    """
    rotten = None
    for record in records:
        for entry in record.entries():
            file = location(record.root, entry.path)
            found = lstat(file) if entry.kind == "file" else None
            if found and found.st_nlink > 1 and not as_read(record.root, entry):
                os.unlink(file)
                rotten = entry.path
    if rotten:
        raise RotFound(rotten)
