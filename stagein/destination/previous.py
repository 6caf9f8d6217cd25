"""The version before the last update, as --keep-previous keeps it.

It is a hidden tree that is laid out like a destination. It has that version's receipt and records,
but only those of its files that have left the real one. They get there by the journal's renames.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path

from stagein.destination.access import Access
from stagein.destination.aside import discard_aside
from stagein.destination.disk_space import bytes_under, free_bytes
from stagein.destination.durable import link_or_copy, remove_tree
from stagein.destination.hidden import location, spelled_in
from stagein.destination.journal import Clearing
from stagein.destination.layout import Destination
from stagein.destination.ownership import Ownership
from stagein.destination.receipt import Receipt, read_marks, read_receipt
from stagein.destination.room import ask_for_room
from stagein.errors import DestinationError
from stagein.model import STATE_FOLDER
from stagein.tree import is_folder, lstat
from stagein.units import format_size

_log = logging.getLogger(__name__)


def previous_receipt(destination: Destination) -> Receipt | None:
    with suppress(DestinationError, OSError):
        return read_receipt(destination.kept)
    return None


def drop_previous(destination: Destination) -> None:
    """Deletes the kept version, if there is one. The caller holds the lock."""
    if is_folder(destination.previous):
        destination.kept.receipt.unlink(missing_ok=True)
        remove_tree(destination.previous)


def kept_bytes(destination: Destination) -> int:
    """The disk that a sync may take back: of the kept version, and of what was set aside."""
    return bytes_under(destination.previous) + bytes_under(destination.aside)


def make_room(destination: Destination, missing: int) -> None:
    """Gives up what was set aside, then the kept version. Deletes neither in vain.

    If they are not enough, it first asks a node for the rest.
    """
    if (kept := kept_bytes(destination)) < missing:
        before = free_bytes(destination.root)
        ask_for_room(missing - kept)
        missing -= free_bytes(destination.root) - before
    if 0 < missing <= kept:
        aside = bytes_under(destination.aside)
        discard_aside(destination)
        if missing > aside:
            size = format_size(kept - aside)
            _log.warning("Deleting the kept previous version, %s, to make room.", size)
            drop_previous(destination)


class Keeper:
    """Adds the steps to a publish that keep its outgoing files."""

    def __init__(self, destination: Destination, owners: Ownership, clear: Clearing) -> None:
        """For a publish of the same version: what it takes out may be a part of the kept one."""
        self._destination, self._owners, self._clear = destination, owners, clear
        self._folder = destination.kept.root if previous_receipt(destination) else None
        self._is_update = False

    def update_to(self, staged: Destination, last: Receipt | None) -> None:
        """For a new version: the kept one goes, and `last`, if given, takes its place.

        That is collected in the tree of the next receipt, so that both arrive together.
        """
        if lstat(previous := self._destination.previous):
            Access(self._destination.root).require_folder(f"{STATE_FOLDER}/{previous.name}")
            deleted_with_the_work = staged.root.with_name(previous.name)
            self._clear(("move", self._inner(previous), self._inner(deleted_with_the_work)))
        self._folder, self._is_update = None, True
        if last and (why := read_marks(self._destination).get(".")):
            _log.warning("Version %s is not kept, since it is not whole: %s.", last.version, why)
        elif last and not last.origin.is_first:
            self._folder = staged.kept.root

    def replace(self, path: str, by: str) -> None:
        """A file that both versions share stays, and a rollback finds it in its place."""
        if self._folder and not os.path.samestat(
            os.lstat(by), os.lstat(f"{self._destination.root}/{path}")
        ):
            self.keep(path)

    def keep(self, path: str) -> bool:
        """Has a file moved before it would be deleted or replaced, if it is worth keeping."""
        if self._folder is None or not (owner := self._owners.of(path)):
            return False
        if not (self._is_update or (owner.record.header.role == "spare" and self._is_free(path))):
            return False
        self._clear(("move", path, self._inner(location(self._folder, path))))
        return True

    def add_state(self) -> None:
        if self._folder and self._is_update:
            kept = Destination(self._folder)
            kept.state.mkdir(parents=True)
            old = self._destination
            for file in filter(Path.exists, (old.receipt, old.records, old.marks)):
                link_or_copy(file, kept.state / file.name)

    def _is_free(self, path: str) -> bool:
        folder = self._destination.kept.root
        path = spelled_in(folder, path)
        above = (folder / parent for parent in Path(path).parents)
        return not lstat(folder / path) and all(is_folder(p) or not lstat(p) for p in above)

    def _inner(self, path: Path | str) -> str:
        return str(path).removeprefix(str(self._destination.root)).lstrip("/")
