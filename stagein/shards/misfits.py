"""Files that are whole, but that no loader can use as shards."""

from collections.abc import Iterator

from stagein.formats.names import series_of
from stagein.formats.shard import Misfit, Scanned, Shard
from stagein.spool import Spool


class Misfits:
    """One is a faulty shard only in a series that has good ones, and otherwise a plain file."""

    def __init__(self) -> None:
        self._findings = Spool[tuple[str, str]]()  # each with the series of its file

    def add(self, shard: Shard, misfit: Misfit) -> None:
        self._findings.append((series_of(shard.data.path), str(misfit)))

    def judged(self, sound: Scanned) -> Iterator[tuple[str, bool]]:
        """Each finding, and whether it is a fault."""
        good = {series_of(shard.data.path) for shard, _ in sound} if self._findings else set()
        return ((finding, series in good) for series, finding in self._findings)
