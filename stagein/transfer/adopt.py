"""Takes a file that is already in its place, if it verifies, so that it need not be fetched."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from stagein.destination.records import EntryList
from stagein.destination.work import Attempt
from stagein.hashing import entry_for
from stagein.model import Item
from stagein.transfer.fetch import header_for


def adopt(item: Item, root: Path, attempt: Attempt, on_bytes: Callable[[int], None]) -> bool | None:
    """Whether it verified; None if that cannot be told before the item is fetched.

    A hard link brings it into the work area, so that it is published like any other file.
    """
    file = Path(attempt.place_for(item.path))
    try:
        os.link(root / item.path, file, follow_symlinks=False)
        reader = file.open("rb", buffering=0)
    except OSError:
        file.unlink(missing_ok=True)
        return None
    with reader:
        entry = entry_for(item.path, reader, on_bytes)
    if entry.sha256 != item.sha256:
        file.unlink()
        on_bytes(-entry.size)
        return False
    with closing(EntryList(attempt.folder)) as entries:
        entries.add(entry)
        attempt.record(header_for(item), entries)
    return True
