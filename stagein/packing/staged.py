"""Staged folders in or above the one that is packed, whose receipts say what the data is."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from pathlib import Path

from stagein.destination.durable import disk_errors
from stagein.destination.layout import Destination
from stagein.destination.ownership import Ownership
from stagein.destination.part import Part
from stagein.destination.readiness import MODIFIED, entry_problem
from stagein.destination.receipt import Origin, read_marks, read_receipt, stream_records
from stagein.disk_dict import DiskDict
from stagein.errors import DataError, DestinationError, NotReady, bullets
from stagein.model import STATE_FOLDER
from stagein.paths import matches, printable
from stagein.spool import Spool
from stagein.tree import is_folder, walk

_OF_THE_VERSION = ("data", "derived")


class StagedFolder:
    """One destination. Paths are absolute, and have no link before their last part."""

    def __init__(self, destination: Destination, origin: Origin, owners: Ownership) -> None:
        self.origin, self._owners = origin, owners
        self.prefix = f"{destination.root}/"
        self.folders = DiskDict[None]()  # above its entries

    def admits(self, location: str, packed_folder: str) -> bool:
        """Whether its receipt names this, or the packed folder is the user's own inside it."""
        if f"{packed_folder}/".startswith(self.prefix) and packed_folder not in self.folders:
            return True
        return location in self.folders or self._role(location) in _OF_THE_VERSION

    def is_left_over(self, location: str) -> bool:
        """Whether it is a file of another version, or a folder that has no other files."""
        if not is_folder(location):
            return self._role(location) == "spare"
        files = (one.path for _, one in walk(location) if not one.is_dir(follow_symlinks=False))
        return all(map(self.is_left_over, files))

    def sha256(self, location: str) -> str:
        path = location[len(self.prefix) :]
        if (owner := self._owners.of(path)) and not matches(path, self.origin.mutable):
            return owner.entry.sha256 or ""
        return ""

    def _role(self, location: str) -> str | None:
        owner = self._owners.of(location[len(self.prefix) :])
        return owner.record.header.role if owner else None


class StagedFolders:
    """Opens each when it is first asked for. Raises if a part of it that `is_packed` is damaged."""

    def __init__(
        self,
        root: Path,
        resources: ExitStack,
        is_packed: Callable[[str], bool],
        allow_partial: bool,
    ) -> None:
        self._root, self._resources = root, resources
        self._is_packed, self._allow_partial = is_packed, allow_partial
        self._opened: dict[str, StagedFolder] = {}
        self.around = lru_cache(1024)(self._around)

    def require_whole(self, folder: Path) -> None:
        """Raises if the folder is between two versions, or holds only a part of what is packed."""
        destination, origin = Destination(folder), None
        _require_settled(destination)
        with suppress(DestinationError, OSError):  # with --ignore-receipt, it may be damaged
            origin = (receipt := read_receipt(destination)) and receipt.origin
        within = [str(self._root.relative_to(folder))] if folder in self._root.parents else []
        if origin and not (self._allow_partial or origin.part.covers(Part.of(within))):
            raise DataError(
                f"{printable(str(folder))} holds only a part of its source, staged with "
                f"{origin.part.flags}. Stage the rest, or add --allow-partial to pack that part."
            )

    def _around(self, folder: str) -> StagedFolder | None:
        """The nearest staged folder that is this one or lies above it."""
        if not folder or folder in self._opened:
            return self._opened.get(folder)
        destination = Destination(Path(folder))
        with disk_errors(folder):
            _require_settled(destination)
            if destination.receipt.exists():
                return self._opened.setdefault(folder, self._open(destination))
        return self.around(folder.rpartition("/")[0])

    def _open(self, destination: Destination) -> StagedFolder:
        receipt, marks = read_receipt(destination), read_marks(destination)
        assert receipt is not None
        records = Spool(stream_records(destination, receipt))
        owners = self._resources.enter_context(closing(Ownership(records)))
        staged, origin = StagedFolder(destination, receipt.origin, owners), receipt.origin
        damage = [marks["."]] if "." in marks else []
        current = (record for record in records if record.header.role in _OF_THE_VERSION)
        is_any_packed = False
        for entry in (entry for record in current for entry in record.entries()):
            location = staged.prefix + entry.path
            folder = location.rpartition("/")[0]
            while folder and folder not in staged.folders:
                staged.folders[folder] = None
                folder = folder.rpartition("/")[0]
            if entry.path.startswith(f"{STATE_FOLDER}/") or not self._is_packed(location):
                continue
            is_any_packed = True
            problem = marks.get(entry.path) or entry_problem(destination.root, entry)
            # A file that was only touched is proven as it is read.
            if problem not in (None, MODIFIED) and not matches(entry.path, origin.mutable):
                damage.append(printable(f"{entry.path}: {problem}"))
        shown = printable(str(destination.root))
        if damage:
            raise DataError(
                f"{shown} is no longer as it was staged. Run `stagein audit --repair`, or if the "
                f"changes are yours, add --ignore-receipt:{bullets(damage)}"
            )
        if is_any_packed:
            self.require_whole(destination.root)
        return staged


def _require_settled(destination: Destination) -> None:
    if os.path.exists(destination.journal):
        raise NotReady(
            f"{printable(str(destination.root))} is staged, and an update of it is being published "
            "or was cut off. Let `stagein sync` finish, then pack it."
        )
