"""When a job last held a destination: the mtime of a file that any user may write.

Jobs often cannot write the destination. The file is empty until the first of them, and nothing
ever reads its content, so all that a user can do with it is to claim a use.
"""

import os
from contextlib import suppress

from stagein.destination.durable import opened
from stagein.destination.layout import Destination


def make_use_recordable(destination: Destination) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with suppress(OSError), opened(destination.last_use, flags) as file:
        os.fchmod(file, 0o666)


def record_use(*destinations: Destination) -> None:
    """Does nothing on a read-only mount. A truncation needs no free disk."""
    flags = os.O_WRONLY | os.O_NOFOLLOW
    for destination in destinations:
        with suppress(OSError), opened(destination.last_use, flags) as file:
            os.ftruncate(file, 1)
            os.utime(file)


def last_use(destination: Destination) -> float | None:
    """Seconds since 1970, or None if no job has held it."""
    with suppress(OSError):
        found = destination.last_use.lstat()
        return found.st_mtime if found.st_size else None
    return None
