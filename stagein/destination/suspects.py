"""The quick pass of a check: it sets aside every entry that is plainly as recorded.

It costs one `lstat` for each entry. The GIL would hold that to one core, so child processes share
a long list.
"""

import os
import stat
from collections import deque
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from stagein.destination.durable import opened
from stagein.destination.hidden import disguised, is_hidden
from stagein.destination.layout import DamagedState
from stagein.destination.records import Record, Records, Role
from stagein.destination.sections import Section, sections_of
from stagein.model import FileEntry

if TYPE_CHECKING:
    from concurrent.futures import Future

Suspect = tuple[Role, FileEntry]
_BYTES_WORTH_A_PROCESS = 8 << 20  # of records: longer to look at than a process takes to start
_MOST_PROCESSES = 8  # each takes about 25 MB
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY


def suspects_in(
    records: Records, marked: Collection[str], only: Record | None = None
) -> Generator[Suspect, None, None]:
    """The entries that are spare or marked, or that differ on disk in any way, in their order.

    Of `only` one record, no entry counts as spare.
    """
    try:
        size = only.header.list_bytes if only else records.file.stat().st_size
        width = min(size // _BYTES_WORTH_A_PROCESS, _MOST_PROCESSES)
        sections = sections_of(records.file, only)
        if width > 1 and not marked:
            yield from _from_children(sections, records, width)
        else:
            for section in sections:
                yield from _suspects_of(section, records, marked)
    except (ValueError, TypeError, FileNotFoundError):
        raise DamagedState(records.file) from None


def _from_children(sections: Iterator[Section], records: Records, width: int) -> Iterator[Suspect]:
    from stagein.runtime.processes import Processes  # a small check does not wait for it

    def suspects(section: Section, future: "Future[list[Suspect]] | None") -> list[Suspect]:
        if future and not future.exception():
            return future.result()
        return _suspects_of(section, records)  # a child could not, or there is none

    running: deque[tuple[Section, Future[list[Suspect]] | None]] = deque()
    with closing(Processes(width)) as children:
        for section in sections:
            future = children.submit(_suspects_of, section, records) if children.is_of_use else None
            running.append((section, future))
            if len(running) > 4 * children.width:
                yield from suspects(*running.popleft())
        while running:
            yield from suspects(*running.popleft())


def _suspects_of(section: Section, records: Records, marked: Collection[str] = ()) -> list[Suspect]:
    """One loop with no call of its own, since it runs for each of millions of files."""
    suspects, lstat, is_file = [], os.lstat, stat.S_ISREG
    is_disguised = is_hidden(records.root)
    try:
        with opened(records.root, _FOLDER) as root:
            for role, entries in section.lines():
                for entry in () if role in records.without else entries:
                    path, kind, size, mtime_ns, _, _, target, _ = entry
                    name = disguised(path) if is_disguised else path
                    try:
                        if kind == "file":
                            found = lstat(name, dir_fd=root)
                            is_same = (
                                found.st_mtime_ns == mtime_ns
                                and found.st_size == size
                                and is_file(found.st_mode)
                            )
                        elif kind == "link":
                            is_same = os.readlink(name, dir_fd=root) == target
                        else:
                            is_same = stat.S_ISDIR(lstat(name, dir_fd=root).st_mode)
                    except OSError:
                        is_same = False
                    if not is_same or role == "spare" or path in marked:
                        suspects.append((role, FileEntry._make(entry)))
    except (ValueError, TypeError):  # a child hands back only stagein's errors and the disk's
        raise DamagedState(records.file) from None
    return suspects
