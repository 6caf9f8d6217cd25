"""The shard formats that stagein knows, and the questions that are put to all of them."""

import re
from collections.abc import Callable, Container, Iterator

from stagein.formats import datacomp, mds, tokens, webdataset
from stagein.formats.interface import Format, Index
from stagein.formats.names import name_of
from stagein.formats.shard import Scanned

# Their order is that of the catalog, and a file belongs to the first format that takes it.
_ALL: list[Format] = [
    mds.Mds(),
    webdataset.WebDataset(),
    datacomp.DataComp(),
    tokens.TokenStream(),
]
FORMATS = {one.name: one for one in _ALL}

# A name that `could_hold_samples` or `is_index` accepts ends in one of these or of COMMON_ENDINGS.
ENDINGS = tuple(ending for one in _ALL for ending in (*one.endings, *one.index_names))
# A file with a common ending can be a shard only where another has one of NAMING_ENDINGS.
COMMON_ENDINGS = tuple(ending for one in _ALL for ending in one.common_endings)
NAMING_ENDINGS = tuple(
    ending
    for one in _ALL
    for ending in (*one.index_names, *(one.endings if one.common_endings else ()))
)
_INDEX_NAMES = {name for one in _ALL for name in one.index_names}
_COMPANION = "|".join(re.escape(ending) for one in _ALL for ending in one.companion_endings)
_EXTENSION = r"(?<=[^/])\.\w*[a-zA-Z]\w*(\.meta)?(\.(zstd|gz|bz2|br|snappy|zst|xz|lz4))?"
_AFTER_STEM = re.compile(rf"({_COMPANION}|{_EXTENSION})\Z")


def _by_last_extension() -> dict[str, list[Format]]:
    """So that a question about a name costs the same however many formats there are."""
    formats: dict[str, list[Format]] = {}
    for one in _ALL:
        for last in {ending.rpartition(".")[2] for ending in (*one.endings, *one.common_endings)}:
            formats.setdefault(last, []).append(one)
    return formats


_BY_LAST_EXTENSION = _by_last_extension()


def could_hold_samples(path: str) -> bool:
    """Whether a file of this name may be a shard, or an index of shards."""
    for one in _BY_LAST_EXTENSION.get(path.rpartition(".")[2], ()):
        if one.may_own(path):
            return not name_of(path).startswith("._")
    return False


def is_divided(path: str, paths: Container[str]) -> bool:
    """Whether --split takes a file for a shard, by its name and the other names."""
    formats = _BY_LAST_EXTENSION.get(path.rpartition(".")[2])
    return formats is not None and any(one.is_divided(path, paths) for one in formats)


def is_index(path: str) -> bool:
    """Whether a file has the name of a loader's index."""
    return name_of(path) in _INDEX_NAMES


def stem_of(path: str) -> str:
    """What a shard and its companions have in common: 7.tar, 7.parquet and 7_stats.json."""
    return _AFTER_STEM.sub("", path)


def read_index(path: str, content: bytes) -> Index:
    """The index as the first format reads it that finds shards in it."""
    readings = (one.read_index(path, content) for one in _ALL if name_of(path) in one.index_names)
    return next((index for index in readings if index.shards), Index())


def listed_in(path: str, content: bytes) -> list[list[str]]:
    """The paths of each shard's files. A file that only has an index's name lists none."""
    return read_index(path, content).shards


def fit(
    path: str, content: bytes, files: Container[str], is_due: Callable[[list[str]], bool]
) -> bytes | None:
    """An index cut down to a part of its shards, as `Index.fit` describes."""
    return read_index(path, content).fit(files, is_due)


def by_format(scanned: Scanned) -> Iterator[tuple[Format, Scanned]]:
    """Each format that has shards among these, with its own."""
    for one in reversed(_ALL):
        if own := [(shard, scan) for shard, scan in scanned if shard.format == one.name]:
            yield one, own
