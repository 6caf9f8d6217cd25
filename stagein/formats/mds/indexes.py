"""The index.json files of MDS sets: those that a source has, and those that stagein writes."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable

from stagein.formats.interface import Files, Index
from stagein.formats.mds import entries
from stagein.formats.mds.names import MDS_INDEX
from stagein.formats.names import folder_of, name_of
from stagein.formats.shard import Scan, Scanned, Shard


class MdsIndex(Index):
    def __init__(self, path: str, content: bytes) -> None:
        super().__init__()
        self._folder, self._entries = folder_of(path), entries.entries_in(path, content)
        self.shards = list(map(entries.paths_of, self._entries))

    def can_list(self, shard: Shard, scan: Scan) -> bool:
        return shard.format == "mds"

    def fit(self, files: Container[str], is_due: Callable[[list[str]], bool]) -> bytes | None:
        kept = [
            entries.fitted(entry, files) if is_here else entry
            for entry, paths in zip(self._entries, self.shards, strict=True)
            if (is_here := entries.whole_form(entry, files)) or is_due(paths)
        ]
        local = (entries.renamed(entry, "", self._folder) for entry in kept)
        return entries.index_bytes(local) if kept else None


def index_files(scanned: Scanned, files: Files, rebuilt: Iterable[str]) -> dict[str, bytes]:
    """One index at the top for all shards, and one in each folder that needs its own.

    A folder does if it has a shard which no index names, or if its index is to be `rebuilt`.
    """
    lost = {folder_of(s.data.path) for s, _ in scanned if not entries.unpack(s.spec)[0]}
    lost |= {folder_of(path) for path in rebuilt if name_of(path) == MDS_INDEX}
    listed = defaultdict(list)
    for shard, scan in scanned:
        entry = entries.entry_on_disk(shard, scan, files)
        listed[MDS_INDEX].append(entry)
        if (folder := folder_of(shard.data.path)) and folder in lost:
            listed[f"{folder}/{MDS_INDEX}"].append(entries.renamed(entry, "", folder))
    return {path: entries.index_bytes(own) for path, own in listed.items()}
