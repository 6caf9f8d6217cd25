"""The files in which shards are looked for, and the outcome of indexing them."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stagein.formats.shard import Scanned, StagedFile
from stagein.manifest_kinds import traits_of
from stagein.model import Manifest, ShardSpec
from stagein.spool import Keys, Spool

NO_SHARD = "It is staged as a plain file, and left out of the catalog of samples."
# Ends the warning of a damaged shard. Receipts store it, and a copy of their folder looks for it.
UNCATALOGUED = "It is staged as it is, but left out of the catalog of samples."


class StagedFiles(Mapping[str, StagedFile]):
    """Files by path, in flat memory: millions may have the name of a shard, and be none.

    Those that are assigned later stay in memory.
    """

    def __init__(self, files: Iterable[StagedFile]) -> None:
        # A Path is slow to pickle.
        self._rows = Spool[tuple[Any, ...]]((path, str(at), *rest) for path, at, *rest in files)
        self._keys = Keys(row[0] for row in self._rows)
        self._added: dict[str, StagedFile] = {}
        self._changed: dict[str, StagedFile] = {}

    def stated(self) -> Iterator[StagedFile]:
        """Those that were given with a spec."""
        return (self[path] for path, _, _, _, spec, *_ in self._rows if spec)

    def __getitem__(self, path: str) -> StagedFile:
        if file := self._changed.get(path) or self._added.get(path):
            return file
        if (position := self._keys.position(path)) is None:
            raise KeyError(path)
        _, location, *rest = self._rows[position]
        return StagedFile._make((path, Path(location), *rest))

    def __setitem__(self, path: str, file: StagedFile) -> None:
        (self._changed if path in self._keys else self._added)[path] = file

    def __contains__(self, path: object) -> bool:
        return path in self._added or path in self._keys

    def __iter__(self) -> Iterator[str]:
        yield from (row[0] for row in self._rows)
        yield from self._added

    def __len__(self) -> int:
        return len(self._rows) + len(self._added)


class Indexed(NamedTuple):
    shards: int
    samples: int
    warnings: list[str]

    @classmethod
    def of(cls, scanned: Scanned, warnings: list[str]) -> "Indexed":
        return cls(len(scanned), sum(scan.samples for _, scan in scanned), warnings)


class Tolerated(ShardSpec):
    """What a manifest says of a shard that --allow-damage stages even if it is otherwise."""


def gets_indexes(manifest: Manifest) -> bool:
    """Whether `sync` writes the loaders' indexes. A transfer manifest has to ask for them."""
    return manifest.wants_indexes or not traits_of(manifest.kind).asks_for_indexes
