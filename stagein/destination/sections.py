"""A records file cut into sections, each of which any process can read by itself.

Many lines are parsed by one call, which for small records is twice as quick as a call for each.
"""

import json
import sys
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

from stagein.destination.layout import DamagedState
from stagein.destination.records import Record, RecordHeader, Role
from stagein.tree import Stamp, stamp_of

SECTION_BYTES = 1 << 20
_PARSED_AT_ONCE = 16 << 10  # what is made of it still fits the processor's cache
_HEADER_START = b'["'  # a line of entries starts with two brackets


class Section(NamedTuple):
    """Whole lines of a records file. They may begin and end within a record."""

    file: Path
    stamp: Stamp
    offset: int
    length: int
    role: Role  # of the record that it begins within
    left: int  # the bytes of that record from `offset` on

    def lines(self) -> Iterator[tuple[Role, list[list[Any]]]]:
        """Each line of entries with its record's role. An entry is the fields of a FileEntry."""
        role, left, content = self.role, self.left, BytesIO(self._read())
        while lines := content.readlines(_PARSED_AT_ONCE):
            values = json.loads(b"[%b]" % b",".join(lines))
            for line, value in zip(lines, values, strict=True):
                if not left:
                    _, _, role, _, _, _, _, _, _, left = value
                elif (left := left - len(line)) >= 0:
                    yield role, value
                else:
                    raise DamagedState(self.file)

    def _read(self) -> bytes:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            content = file.read(self.length)
        if stamp_of(self.file) != self.stamp:
            raise DamagedState(self.file)
        return content


def sections_of(list_file: Path, only: Record | None = None) -> Iterator[Section]:
    """The sections of the file, or of `only` one of its records, which then counts as data.

    It parses just the last header of each, which tells where the next one stands. A damaged file
    raises DamagedState, ValueError or TypeError, here or in `Section.lines`.
    """
    role: Role = "data"
    stamp, offset = stamp_of(list_file), only.list_offset if only else 0
    record_end = offset + only.header.list_bytes if only else 0
    stop = record_end if only else sys.maxsize
    with list_file.open("rb") as file:
        file.seek(offset)
        while content := file.read(min(SECTION_BYTES, stop - offset)):
            content += file.readline(stop - offset - len(content))
            if record_end < offset or not content.endswith(b"\n"):
                raise DamagedState(list_file)
            yield Section(list_file, stamp, offset, len(content), role, record_end - offset)
            if record_end < offset + len(content):
                start = content.rfind(b"\n" + _HEADER_START) + 1
                end = content.index(b"\n", start) + 1
                header = RecordHeader._make(json.loads(content[start:end]))
                role, record_end = header.role, offset + end + header.list_bytes
            offset += len(content)
    if record_end != offset:
        raise DamagedState(list_file)
