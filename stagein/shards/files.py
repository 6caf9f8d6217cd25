"""What the code of each format is given, and what it gives back."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stagein.errors import DataError
from stagein.model import Manifest, ShardSpec
from stagein.spool import Keys, Spool

if TYPE_CHECKING:
    import pyarrow as pa

MDS_INDEX = "index.json"
WIDS_INDEX = "shardindex.json"
SIZES = "sizes.json"  # open_clip's
MAX_INDEX_BYTES = 256 << 20
# These manifests state their shards. In any other kind, shards are found among the files.
STATED_KINDS = ("mds", "webdataset", "datacomp")
MDS_CODECS = ("zstd", "gz", "bz2", "br", "snappy")
LENGTHS_ENDING = ".doc_lengths.npy"
TAR_ENDINGS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_CODEC = rf"(?:\.({'|'.join(MDS_CODECS)}))?"
MDS_NAME = re.compile(rf"(.+\.mds){_CODEC}", re.DOTALL)
_TEXT_SHARD_NAME = re.compile(rf"shard\.\d+\.(json|csv|tsv|xsv)(\.meta)?{_CODEC}")
STREAM_ENDING = ".bin"
NO_SHARD = "It is staged as a plain file, and left out of the catalog of samples."
# Ends the warning of a damaged shard. Receipts store it, and a copy of their folder looks for it.
UNCATALOGUED = "It is staged as it is, but left out of the catalog of samples."
# Every name that `could_hold_samples` or `is_index` accepts ends in one of these, or is a stream.
ENDINGS = (
    *TAR_ENDINGS,
    *(LENGTHS_ENDING, ".parquet", ".mds", ".json", ".csv", ".tsv", ".xsv", ".meta"),
    *(f".{codec}" for codec in MDS_CODECS),
)
_NUMBER = re.compile("[0-9]+")
_METADATA = re.compile(r"__[^/]*__($|/)")


class StagedFile(NamedTuple):
    path: str  # relative to the destination
    location: Path  # where it lies now
    size: int
    sha256: str
    spec: ShardSpec | None
    notes: Path | None  # the folder that `check_shard` was given for it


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
    def of(cls, scanned: "Scanned", warnings: list[str]) -> "Indexed":
        return cls(len(scanned), sum(scan.samples for _, scan in scanned), warnings)


class Tolerated(ShardSpec):
    """What a manifest says of a shard that --allow-damage stages even if it is otherwise."""


class Shard(NamedTuple):
    data: StagedFile  # holds the samples
    table: StagedFile  # says where they lie: the same file, an MDS .meta or document lengths
    spec: ShardSpec | None  # None for a token stream, which no manifest describes

    @property
    def format(self) -> str:
        return self.spec.format if self.spec else "tokens"


class Scan(NamedTuple):
    """What one reading of a shard found."""

    samples: int
    facts: dict[str, Any]  # JSON for the format's own index; "findings" are warnings
    rows: "pa.Table | None" = None  # some of the catalog's columns; None if they are streamed


Scanned = list[tuple[Shard, Scan]]


def could_hold_samples(path: str) -> bool:
    """Whether a file of this name may be a shard, or an index of shards."""
    name = name_of(path)
    return not name.startswith("._") and (
        name.endswith((*TAR_ENDINGS, STREAM_ENDING, LENGTHS_ENDING, ".parquet"))
        or name == MDS_INDEX
        or is_mds_file(name)
    )


def is_index(path: str) -> bool:
    """Whether a file has the name of a loader's index."""
    return name_of(path) in (MDS_INDEX, WIDS_INDEX, SIZES)


def is_mds_file(path: str) -> bool:
    """Whether it has the name of an MDS shard in any format or form, or of its offsets."""
    name = name_of(path)
    return bool((".mds" in name and MDS_NAME.fullmatch(name)) or _TEXT_SHARD_NAME.fullmatch(name))


def gets_indexes(manifest: Manifest) -> bool:
    """Whether `sync` writes the loaders' indexes. A transfer manifest has to ask for them."""
    return manifest.kind != "transfer" or manifest.wants_indexes


def split_name(name: str) -> tuple[str, str] | None:
    """A member's key and field as `webdataset` reads them, or None if that library skips it."""
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    if dot < 1 or (name[0] == "_" and _METADATA.match(name)):
        return None
    if dot == base or "\n" in name:
        # The library's pattern then takes in the folders above, which must have no dot either.
        reach = min(dot - 1, name.find("\n") if "\n" in name else dot)
        if "." in name[name.rfind("/", 0, reach) + 1 : dot]:
            return None
    return name[:dot], name[dot + 1 :].lower()


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def natural_order(path: str) -> list[list[tuple[int, str]]]:
    """A sort key by which shard_2 comes before shard_10."""
    return [
        [(int(digits or -1), text) for digits, text in re.findall(r"([0-9]*)([^0-9]*)", part)]
        for part in path.split("/")
    ]


def series_of(path: str) -> str:
    """Equal for paths that differ only in their numbers."""
    return _NUMBER.sub("0", path)


class Misfit(DataError):
    """A file is whole, but no loader can use it as a shard. It may never have been meant as one."""


def damaged(path: str, cause: str, kind: type[DataError] = DataError) -> DataError:
    return kind(f"{path} {cause}. Replace it with a good copy, or correct what describes it.")
