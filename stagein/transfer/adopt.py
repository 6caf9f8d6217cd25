"""Takes a file that is already in its place, if it verifies, so that it need not be fetched."""

import hashlib
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from stagein.destination.records import EntryList
from stagein.destination.work import Attempt
from stagein.hashing import PieceHasher
from stagein.model import PIECE_BYTES, FileEntry, Item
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
    sha256, pieces = hashlib.sha256(), PieceHasher()
    with reader:
        before = os.fstat(reader.fileno())
        while chunk := reader.read(min(PIECE_BYTES, before.st_size + 1)):
            sha256.update(chunk)
            pieces.update(chunk)
            on_bytes(len(chunk))
    if sha256.hexdigest() != item.sha256:
        file.unlink()
        on_bytes(-before.st_size)
        return False
    digests = (item.sha256, pieces.hexdigest())
    with closing(EntryList(attempt.folder)) as entries:
        entries.add(FileEntry(item.path, "file", before.st_size, before.st_mtime_ns, *digests))
        attempt.record(header_for(item), entries)
    return True
