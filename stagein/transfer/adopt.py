"""Takes a file that is already in its place, if it verifies, so that it need not be fetched."""

import os
from collections.abc import Callable
from pathlib import Path

from stagein.destination.work import Attempt
from stagein.hashing import entry_of_file
from stagein.model import Item
from stagein.transfer.fetch import header_for


def adopt(item: Item, root: Path, attempt: Attempt, on_bytes: Callable[[int], None]) -> bool | None:
    """Returns whether it verified; None if that cannot be told before the item is fetched.

    A hard link brings it into the work area, so that it is published like any other file.
    """
    file = Path(attempt.place_for(item.path))
    try:
        os.link(root / item.path, file, follow_symlinks=False)
        entry = entry_of_file(attempt.data, item.path, on_bytes)
    except OSError:
        file.unlink(missing_ok=True)
        return None
    if entry.sha256 != item.sha256:
        file.unlink()
        on_bytes(-entry.size)
        return False
    attempt.record_files(header_for(item), [entry])
    return True
