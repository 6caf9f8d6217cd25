"""What a reader is told besides the manifest's own content."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stagein.sources.base import Source
from stagein.sources.failures import Denied, Unconfirmed
from stagein.sources.redaction import host_label

OpenSource = Callable[[tuple[str, ...]], Source]


@dataclass(frozen=True)
class ReadContext:
    base_url: str  # the manifest's folder
    host: str  # for a manifest that names none
    created: str  # likewise
    mirrors: tuple[str, ...] = ()
    keep_compressed: bool = False
    # None when only the manifest may be read. Whoever made the context closes the sources.
    open_source: OpenSource | None = None

    @property
    def data_urls(self) -> tuple[str, ...]:
        return self.mirrors or (self.base_url,)


def host_of(url: str, source: Source) -> str:
    """Stands in for `host`. It leaves out a repository's revision, which `created` has."""
    place = host_label(url)
    return place.rpartition("@")[0] if source.revision and "@" in place else place


def names_at(source: Source, names: Sequence[str]) -> set[str]:
    """Which of these names are known to exist, for a reader that chooses among layouts.

    Many servers deny a missing name. The plan asks again for the names that are then chosen.
    """
    try:
        return set(source.stat(names))
    except (Denied, Unconfirmed) as error:
        return set(error.found or ())
