"""Whether a source's own index leads a loader to the samples that are here."""

from collections.abc import Container, Iterator
from pathlib import Path

from stagein.formats.names import folder_of, series_of
from stagein.formats.registry import listed_in, read_index
from stagein.formats.shard import MAX_INDEX_BYTES, Absence, Scanned
from stagein.units import counted


class OwnIndex:
    """A file with an index's name. If it lists none of `files`, it is about something else."""

    def __init__(self, path: str, file: Path, files: Container[str]) -> None:
        is_readable = file.is_file() and file.stat().st_size <= MAX_INDEX_BYTES
        content = file.read_bytes() if is_readable else b""
        self._path, self._files, self._index = path, files, read_index(path, content)
        self._listed = {name for names in self._index.shards for name in names}
        self._is_of_these = any(name in files for name in self._listed)

    def absent_shards(self) -> Iterator[Absence]:
        for path in self._index.expected if self._is_of_these else ():
            if path not in self._files:
                yield Absence([path], f"{path} is missing, but {self._path} lists it.")

    def faults(self, scanned: Scanned) -> Iterator[str]:
        """A count that is wrong, and shards that it lacks beside or among those that it lists."""
        if not self._is_of_these:
            return
        here = [name for name in self._listed if name in self._files]
        folders, series = set(map(folder_of, here)), set(map(series_of, here))
        lacking, stale = list[str](), list[str]()
        for path, samples in self._within_reach(scanned):
            if path not in self._listed:
                lacking += [path] * (folder_of(path) in folders or series_of(path) in series)
            elif (stated := self._index.counts.get(path)) is not None and str(stated) != str(
                samples
            ):
                stale.append(f"gives {stated} samples for {path}, which has {samples}")
        if lacking:
            stale.append(f"lacks {counted(len(lacking), 'shard')}, such as {min(lacking)}")
        if stale:
            yield f"{self._path} is the source's own index, but it {stale[0]}."

    def remarks(self, wanted: bytes) -> Iterator[str]:
        """Names the other sets that stagein's index of this name would have taken in."""
        shards = listed_in(self._path, wanted)
        if others := [names[0] for names in shards if self._listed.isdisjoint(names)]:
            yield (
                f"{self._path} is the source's own, so it stays, but it lacks "
                f"{counted(len(others), 'shard')}, such as {min(others)}. "
                f"With --exclude {self._path}, stagein writes one that fits."
            )

    def _within_reach(self, scanned: Scanned) -> Iterator[tuple[str, int]]:
        """The shards that an index of its name and folder can list, with their counts."""
        folder = folder_of(self._path)
        for shard, scan in scanned:
            path, fits = shard.data.path, self._index.can_list(shard, scan)
            if path in self._listed or (fits and path.startswith(folder and f"{folder}/")):
                yield path, scan.samples
