"""Which of a folder's files, links and folders are packed."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import zip_longest
from pathlib import Path

from stagein.destination.layout import Destination
from stagein.destination.receipt import Origin, read_receipt
from stagein.errors import DestinationError, UsageError, bullets
from stagein.model import STATE_FOLDER
from stagein.pack import omissions, tree
from stagein.pack.options import PackOptions
from stagein.pack.staged import StagedFolder, StagedFolders
from stagein.pack.tree import TreeEntry
from stagein.paths import matches, printable
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.sources import source_errors
from stagein.spool import Spool
from stagein.tree import walk

_EXCLUDED = "excluded"
_NOT_STAGED = "no receipt names them"
_REMEDIES = {
    omissions.CREDENTIALS: "--include GLOB",
    omissions.LITTER: "--include GLOB",
    _NOT_STAGED: "--ignore-receipt",
}
_log = logging.getLogger(__name__)


class Contents:
    """The entries, parents first and in byte order. Warns of what it leaves out unasked."""

    def __init__(
        self, root: Path, out: Path | None, options: PackOptions, resources: ExitStack
    ) -> None:
        self.root, self._out, self._options = root, out, options
        self._staged = StagedFolders(resources, self._is_packed)
        self._omitted: dict[str, Spool[str]] = defaultdict(Spool)  # by reason
        self._idle_globs = set(options.exclude)
        self.entries = Spool(self._walk())
        self.left_out = [path for reason in _REMEDIES for path in self._omitted[reason]]
        self.credentials = set(self._omitted[omissions.CREDENTIALS])
        for reason, remedy in _REMEDIES.items():
            if paths := self._omitted[reason]:
                listed = bullets(map(printable, paths))
                _log.warning("These are left out, as %s. %s packs them:%s", reason, remedy, listed)
        for glob in sorted(self._idle_globs):
            _log.warning("--exclude %r matches nothing. A glob is a path from DIR.", glob)
        if not self.entries:
            what = "has nothing left to pack" if any(self._omitted.values()) else "is empty"
            raise UsageError(f"{printable(str(root))} {what}. Give the folder that holds the data.")

    @property
    def origin(self) -> Origin | None:
        """Where the folder was staged from, whether or not it is packed by its receipt."""
        with suppress(DestinationError, OSError):
            if receipt := read_receipt(Destination(self.root)):
                return receipt.origin
        return None

    def require_unchanged(self) -> None:
        """Raises if a file has changed after its turn, since the pack would mix two versions."""
        for then, now in zip_longest(self.entries, self._walk()):
            if then != now:
                paths = (node.path for node in (then, now) if node)
                raise tree.changed(self.root, min(paths, key=walk_order))

    def _walk(self) -> Iterator[TreeEntry]:
        latest = None

        def was_taken(folder: str) -> bool:
            return folder == latest

        for path, _ in walk(
            self.root,
            was_taken,
            ordered=True,
            follow_links=self._options.follow_links,
            guard=lambda listed: source_errors(printable(listed)),
        ):
            raise_if_cancelled()
            if path.rpartition("/")[2] != STATE_FOLDER and (node := self._entry(path)):
                latest = path
                yield node

    def _entry(self, path: str) -> TreeEntry | None:
        place = target = f"{self.root}/{path}"
        if self._options.follow_links:
            folder, _, name = place.rpartition("/")
            place = os.path.join(os.path.realpath(folder), name)
            target = os.path.realpath(place) if os.path.islink(place) else place
        if reason := self._reason_to_omit(path, place, target):
            self._omitted[reason].append(path)
            return None
        node = tree.look(self.root, path, self._options.follow_links)
        if target != place:
            self._check_followed(path, target)
        if node.kind == "file" and (staged := self._staged_around(target)):
            return node._replace(sha256=staged.sha256(target))
        return node

    def _reason_to_omit(self, path: str, place: str, target: str) -> str | None:
        if globs := [glob for glob in self._options.exclude if matches(path, [glob])]:
            self._idle_globs.difference_update(globs)
            return _EXCLUDED
        if (staged := self._staged_around(place)) and not staged.admits(place, str(self.root)):
            return _NOT_STAGED
        if matches(path, self._options.include):
            return None
        with source_errors(printable(place)):
            if target != place and omissions.is_credential(target):
                return omissions.CREDENTIALS
            return omissions.reason_to_omit(self.root, path)

    def _staged_around(self, location: str) -> StagedFolder | None:
        folder = location.rpartition("/")[0]
        return None if self._options.ignore_receipt else self._staged.around(folder)

    def _is_packed(self, location: str) -> bool:
        path = location.removeprefix(f"{self.root}/")
        return path != location and not matches(path, self._options.exclude)

    def _check_followed(self, path: str, target: str) -> None:
        if any(os.path.samefile(self.root / above, target) for above in Path(path).parents):
            raise tree.unpackable(self.root, path, "is a link to a folder above itself")
        if (out := self._out) and (out.is_relative_to(target) or Path(target).is_relative_to(out)):
            raise tree.unpackable(self.root, path, "is a link that leads to OUT")


def walk_order(path: str) -> bytes:
    """A sort key that puts paths as the walk does."""
    return os.fsencode(path).replace(b"/", b"\0")
