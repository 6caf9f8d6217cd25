"""The results that no package below has a class for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class IndexResult:
    shards: int
    samples: int
    warnings: list[str]
    written: list[str]  # the paths of the index files that were missing or out of date

    ok = True  # a failure is raised
