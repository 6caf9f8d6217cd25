"""Which of a folder's files, links and folders are packed."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain, zip_longest
from pathlib import Path

from stagein.destination.layout import Destination
from stagein.destination.receipt import Origin, read_receipt
from stagein.errors import DataError, DestinationError, UsageError, bullets
from stagein.model import STATE_FOLDER
from stagein.packing import omissions, tree
from stagein.packing.options import PackOptions
from stagein.packing.remembered import Remembered
from stagein.packing.staged import StagedFolder, StagedFolders
from stagein.packing.tree import TreeEntry
from stagein.paths import matches, printable
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.sources import source_errors
from stagein.spool import Keys, Spool
from stagein.tree import walk

_EXCLUDED = "excluded"
_NOT_STAGED = "not staged"
_LEFT_OVER = "they are left over from another version"
_REMEDIES = {
    omissions.CREDENTIALS: "--include GLOB",
    omissions.LITTER: "--include GLOB",
    _LEFT_OVER: "--ignore-receipt",
}
_log = logging.getLogger(__name__)


class Contents:
    """The entries, parents first and in byte order. Warns of what it leaves out unasked."""

    def __init__(
        self,
        root: Path,
        out: Path | None,
        options: PackOptions,
        remembered: Remembered,
        resources: ExitStack,
    ) -> None:
        self.root, self._out, self._options, self._remembered = root, out, options, remembered
        self._staged = StagedFolders(root, resources, self._is_packed, options.allow_partial)
        self._omitted: dict[str, Spool[str]] = defaultdict(Spool)  # by reason
        self._idle_globs = set(remembered.new_globs)
        self.included = set[str]()  # paths that would be left out but for an --include
        self.entries = Spool(self._walk())
        if unknown := self._omitted[_NOT_STAGED]:
            raise DataError(
                "These lie in a staged folder, but are no part of what was staged. Add "
                "--ignore-receipt to pack them too, or leave them out with --exclude:"
                + bullets(map(printable, unknown))
            )
        self.left_out = [path for reason in _REMEDIES for path in self._omitted[reason]]
        self.credentials = set(self._omitted[omissions.CREDENTIALS])
        for reason, remedy in _REMEDIES.items():
            if paths := self._omitted[reason]:
                listed = bullets(map(printable, paths))
                _log.warning("These are left out, as %s. %s packs them:%s", reason, remedy, listed)
        for glob in sorted(self._idle_globs):
            self._require_no_slip(glob)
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

    def require_link_targets(self) -> None:
        """Raises for links that would lead to nothing on a node, as git-annex's to absent data."""
        if not (links := Spool(node for node in self.entries if node.kind == "link")):
            return
        omitted = Keys(chain.from_iterable(self._omitted.values()))

        def is_broken(link: TreeEntry) -> bool:
            folder, name = os.path.split((self.root / link.path).parent / link.link_target)
            target = Path(os.path.relpath(os.path.join(os.path.realpath(folder), name), self.root))
            is_omitted = any(str(path) in omitted for path in (target, *target.parents))
            return is_omitted or not os.path.exists(self.root / link.path)

        broken = (f"{link.path} -> {link.link_target}" for link in links if is_broken(link))
        if listed := bullets(map(printable, broken)):
            raise DataError(
                f"These links in {printable(str(self.root))} lead to something that is missing or "
                "left out, so nodes would lack that data. Bring it in, leave the links out with "
                f"--exclude, or pack them as they are with --allow-partial:{listed}"
            )

    def _require_no_slip(self, idle_glob: str) -> None:
        """Raises if the glob would match as other tools read it, since that would be uploaded."""
        from_here = os.path.relpath(os.path.realpath(idle_glob or "."), self.root)
        for meant in (from_here, idle_glob.lstrip("/"), f"*/{idle_glob}"):
            if path := next((n.path for n in self.entries if matches(n.path, [meant])), None):
                raise UsageError(
                    f"--exclude {idle_glob!r} matches nothing, since a glob is a path from DIR. "
                    f"To leave out {printable(path)}, write --exclude {meant!r}."
                )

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
            if path.rpartition("/")[2] == STATE_FOLDER:
                self._staged.require_whole((self.root / path).parent)
            elif node := self._entry(path):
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
        if globs := [glob for glob in self._remembered.exclude if matches(path, [glob])]:
            self._idle_globs.difference_update(globs)
            return _EXCLUDED
        if (staged := self._staged_around(place)) and not staged.admits(place, str(self.root)):
            return _LEFT_OVER if staged.is_left_over(place) else _NOT_STAGED
        with source_errors(printable(place)):
            reason = omissions.reason_to_omit(self.root, path, target)
        if reason and (path in self._remembered.included or matches(path, self._options.include)):
            self.included.add(path)
            return None
        return reason

    def _staged_around(self, location: str) -> StagedFolder | None:
        folder = location.rpartition("/")[0]
        return None if self._options.ignore_receipt else self._staged.around(folder)

    def _is_packed(self, location: str) -> bool:
        path = location.removeprefix(f"{self.root}/")
        return path != location and not matches(path, self._remembered.exclude)

    def _check_followed(self, path: str, target: str) -> None:
        if any(os.path.samefile(self.root / above, target) for above in Path(path).parents):
            raise tree.unpackable(self.root, path, "is a link to a folder above itself")
        if (out := self._out) and (out.is_relative_to(target) or Path(target).is_relative_to(out)):
            raise tree.unpackable(self.root, path, "is a link that leads to OUT")


def walk_order(path: str) -> bytes:
    """A sort key that puts paths as the walk does."""
    return os.fsencode(path).replace(b"/", b"\0")
