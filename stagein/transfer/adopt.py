"""Takes a file that is already in its place and has verified, so that it need not be fetched."""

import os
from contextlib import suppress
from pathlib import Path

from stagein.destination.readiness import entry_problem
from stagein.destination.work import Attempt
from stagein.model import FileEntry, Item
from stagein.transfer.fetch import header_for
from stagein.transfer.sinks import set_execute_bits


def adopt(item: Item, entry: FileEntry, root: Path, attempt: Attempt) -> bool:
    """Links it into the work area, to be published like any file. False if it has changed since."""
    file = Path(attempt.place_for(item.path))
    with suppress(OSError):
        os.link(root / item.path, file, follow_symlinks=False)
    if entry_problem(attempt.data, entry):
        file.unlink(missing_ok=True)
        return False
    set_execute_bits(item, file)
    attempt.record_files(header_for(item), [entry])
    return True
