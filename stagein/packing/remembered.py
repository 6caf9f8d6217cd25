"""The options that hold for an OUT until others are given, since forgetting them would do harm.

They lie in OUT's state folder. The manifest goes to every node and mirror, and a glob may itself
tell a secret, so the manifest says only that there are some.
"""

import json
import os
from collections.abc import Collection
from pathlib import Path

from stagein.errors import DestinationError
from stagein.packing.options import DEFAULT_KEEP_OLD, PackOptions
from stagein.packing.spooled_bytes import SpooledBytes
from stagein.packing.state_file import FORMAT, StateFile
from stagein.packing.store import Store
from stagein.paths import plain_glob


class Remembered:
    """What OUT remembers, joined with what this run was told."""

    def __init__(self, store: Store, root: Path, options: PackOptions) -> None:
        self._file = file = StateFile(store, "options")
        globs, paths, keep_old = set[str](), set[str](), DEFAULT_KEEP_OLD
        if file.content:
            with file.parsing("Then give each --exclude again."):
                stored = json.loads(bytes(file.content))
                file.require_known(stored["format"])
                globs, paths = _texts(stored["exclude"]), _texts(stored["included"])
                keep_old = float(stored["keep_old"])
        given = {_from_root(glob, root) for glob in options.exclude}
        self.new_globs = given - globs
        self.exclude = sorted(given if options.no_exclude else given | globs)
        # Paths and not globs, so that `--include '*'` does not let next week's secrets through.
        self.included = set() if options.no_include else paths
        self.keep_old = keep_old if options.keep_old is None else options.keep_old
        self.is_unknown = not (file.content or given or options.no_exclude)

    def require_found(self) -> None:
        """Raises if the globs are lost, as when OUT was copied without its state folder."""
        if self.is_unknown:
            raise DestinationError(
                f"The last pack had --exclude, but {self._file.url}, which lists the globs, is "
                "gone. Give each --exclude again, or --no-exclude to pack everything."
            )

    def require_unchanged(self) -> None:
        self._file.require_unchanged()

    def save(self, included: Collection[str]) -> None:
        """A --keep-old below the default is for one run, since nodes count on old objects."""
        keep_old = max(self.keep_old, DEFAULT_KEEP_OLD)
        if self._file.content or self.exclude or included or keep_old > DEFAULT_KEEP_OLD:
            options = {"exclude": self.exclude, "included": sorted(included), "keep_old": keep_old}
            self._file.save(SpooledBytes([json.dumps({"format": FORMAT, **options}).encode()]))


def _texts(stored: object) -> set[str]:
    if not (isinstance(stored, list) and all(isinstance(each, str) for each in stored)):
        raise TypeError
    return set(stored)


def _from_root(glob: str, root: Path) -> str:
    """An absolute path into the packed folder means what it would as a relative one."""
    for above in Path(glob).parents if os.path.isabs(glob) else ():
        if os.path.realpath(above) == str(root):
            return str(Path(glob).relative_to(above))
    return plain_glob(glob)
