"""The destination under audit: its receipt and damage marks, and its lock if it can be written."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stagein.auditing.inspector import Damage
from stagein.destination import journal
from stagein.destination.durable import disk_errors, remove_temporaries
from stagein.destination.inventory import Inventory
from stagein.destination.layout import DamagedState, Destination
from stagein.destination.lock import Lease
from stagein.destination.receipt import (
    Receipt,
    read_marks,
    read_receipt,
    stream_records,
    write_marks,
)
from stagein.destination.records import Records
from stagein.destination.upgrade import writable
from stagein.destination.work import drop_links_to
from stagein.errors import DestinationError, Held, NotReady
from stagein.model import FileEntry
from stagein.paths import matches


class AuditTarget:
    receipt: Receipt
    published: Records

    def __init__(self, destination: Destination, must_write: bool) -> None:
        self.destination, self._must_write = destination, must_write
        self._lock = ExitStack()
        self._lease: Lease | None = None
        self._marks: dict[str, str] = {}
        self.has_lost_marks = False  # then only the sha256 is sure to find again what they said
        self.unsaved: str | None = None  # why nothing can be saved

    @property
    def records(self) -> Records:
        """Those of the version that is staged."""
        return self.published.having("data", "derived")

    @property
    def unfinished(self) -> str | None:
        """The mark that an update has put on the whole destination. No audit clears it."""
        return self._marks.get(".")

    @property
    def marked(self) -> set[str]:
        return set(self._marks)

    def open(self) -> None:
        destination = self.destination
        if not destination.state.is_dir():
            raise self._nothing_staged()
        try:
            self._lease = self._lock.enter_context(writable(destination))
        except (DestinationError, Held) as error:
            if self._must_write:
                raise
            self._cannot_save(error.__cause__ or error)
        else:
            remove_temporaries(destination.state)
        if self._must_write:
            journal.replay(destination)
        journal.require_no_journal(destination)
        receipt = read_receipt(destination)
        if receipt is None:
            raise self._nothing_staged()
        self.receipt, self.published = receipt, stream_records(destination, receipt)
        try:
            self._marks = read_marks(destination)
        except DamagedState:
            self._marks, self.has_lost_marks = {}, True

    def close(self) -> None:
        self._lease = None
        self._lock.close()

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        """Releases the lock for a sync, which takes it itself and may publish a new receipt."""
        self.close()
        try:
            yield
        finally:
            self.open()

    def confirm(self) -> None:
        """Raises if the receipt may no longer be the one that the disk is judged by."""
        if self._lease:
            self._lease.confirm()
        elif self.destination.journal.exists() or read_receipt(self.destination) != self.receipt:
            raise NotReady(
                f"An update was published in {self.destination.root} during the audit. "
                "Run the same command again."
            )

    def mark(
        self, damage: Iterable[Damage], *, clear_others: bool, but: Sequence[str] = ()
    ) -> None:
        """With `clear_others`, all other marks go `but` those of files that match these globs."""
        if self._lease is None:
            return
        kept = {
            path: why
            for path, why in self._marks.items()
            if not clear_others or path == "." or matches(path, but)
        }
        # `check` sees a changed mtime by itself, and a mark would make `sync` fetch the file.
        found = {each.entry.path: each.problem for each in damage if each.kind != "touched"}
        self._lease.confirm()
        with disk_errors(f"Cannot mark the damage in {self.destination.root}"):
            try:
                drop_links_to(self.destination, found)
                write_marks(self.destination, kept | found)
            except OSError as error:
                if self._must_write:
                    raise
                self._cannot_save(error)
        self._marks = kept | found

    def record_mtimes(self, touched: Iterable[Damage]) -> None:
        """Accepts the mtimes of files that have read back right. They stay, against a purge."""
        mtimes = {each.entry: each.mtime_ns for each in touched if each.mtime_ns is not None}

        def change(root: Path, entry: FileEntry) -> FileEntry:
            return entry._replace(mtime_ns=mtimes.get(entry, entry.mtime_ns))

        if mtimes:
            self.confirm()
            Inventory(self.destination, ()).update(self.published, change)
            self.receipt = read_receipt(self.destination) or self.receipt

    def _cannot_save(self, cause: BaseException) -> None:
        self.unsaved = f"{self.destination.state} cannot be written"
        if isinstance(cause, OSError):
            self.unsaved += f" ({cause.strerror})"
        elif isinstance(cause, Held):
            self.unsaved += " while an update waits for this job"

    def _nothing_staged(self) -> NotReady:
        if self.destination.records.exists():
            return NotReady(f"{self.destination.receipt} is missing. `stagein sync` restores it.")
        return NotReady(f"Nothing is staged in {self.destination.root}. `stagein sync` stages it.")
