"""Steps: an audit's entries, divided into units that run in parallel."""

import json
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence

from stagein.destination.records import Records
from stagein.model import FileEntry
from stagein.paths import shortened

# A step costs a Prefect task. There are at most about twice this many.
_STEPS_AIMED_AT = 100
_LEAST_STEP_BYTES = 32 << 20
_BYTES_WORTH_ONE_OPEN = 64 << 10
_ENTRIES_IN_A_PAGE = 1000
_MOST_BYTES_IN_MEMORY = 4 << 20

Listed = tuple[str, FileEntry]  # with its item


class AuditStep:
    """No dataclass, since Prefect would walk its fields, and copy it."""

    def __init__(
        self, first: str, files: int = 0, size: int = 0, pages: Sequence[int] = ()
    ) -> None:
        self.first, self.files, self.size = first, files, size  # `first` is a path
        self.pages = list(pages)  # where its entries are in the worklist

    @property
    def title(self) -> str:
        more = f" and {self.files - 1:,} more" if self.files > 1 else ""
        return f"audit {shortened(self.first)}{more}"

    def __repr__(self) -> str:
        return f"AuditStep({self.title!r})"


class Worklist:
    """The entries of some records, in steps. A long list lies on disk, so memory stays flat."""

    def __init__(self, records: Records) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        self._mutex = threading.Lock()
        files = self.size = 0
        for record in records:
            files, self.size = files + record.header.files, self.size + record.header.size
        self._share = max(_LEAST_STEP_BYTES, _cost(files, self.size) // _STEPS_AIMED_AT)
        try:
            # Largest first: one file's sha256 cannot be hurried, so it should start early.
            self.steps = sorted(self._divide(records), key=lambda step: -step.size)
        except BaseException:
            self.close()
            raise

    def entries(self, step: AuditStep) -> Iterator[Listed]:
        for offset in step.pages:
            with self._mutex:
                self._file.seek(offset)
                line = self._file.readline()
            yield from ((item, FileEntry(*fields)) for item, fields in json.loads(line))

    def close(self) -> None:
        self._file.close()

    def _divide(self, records: Records) -> Iterator[AuditStep]:
        batch: AuditStep | None = None
        page: list[Listed] = []
        for record in records:
            for entry in record.entries():
                listed = (record.header.item, entry)
                if entry.size >= self._share:
                    yield AuditStep(entry.path, 1, entry.size, [self._save([listed])])
                    continue
                batch = batch or AuditStep(entry.path)
                batch.files += entry.kind != "folder"
                batch.size += entry.size
                page.append(listed)
                is_full = _cost(batch.files, batch.size) >= self._share
                if is_full or len(page) == _ENTRIES_IN_A_PAGE:
                    batch.pages.append(self._save(page))
                    page = []
                if is_full:
                    yield batch
                    batch = None
        if batch:
            batch.pages.append(self._save(page))
            yield batch

    def _save(self, page: list[Listed]) -> int:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps(page).encode() + b"\n")
        return offset


def _cost(files: int, size: int) -> int:
    return size + files * _BYTES_WORTH_ONE_OPEN
