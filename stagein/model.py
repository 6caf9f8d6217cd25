"""What every manifest is read into: items, each a stream of source objects that ends in a sink."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from json.encoder import encode_basestring_ascii
from typing import Literal, NamedTuple

# The unit of a ranged read, of a resume, and of the hashes that audit and repair go by.
PIECE_BYTES = 8 << 20
SMALL_BYTES = PIECE_BYTES // 8  # up to here, threads would cost more than they bring
STATE_FOLDER = ".stagein"
BY_PIECES, BY_PARTS, BY_ALL = VERIFY_CHOICES = "pieces", "parts", "all"

# What each can do is declared in manifest_kinds.py.
Kind = Literal[
    "transfer", "mds", "webdataset", "datacomp", "hub", "folder", "checksums", "urls", "wids"
]
# (algorithm, hex digest) pairs. An algorithm is a name that `stagein.hashing` knows.
Digests = tuple[tuple[str, str], ...]
# A chunk is valid only until the next one is asked for: its buffer is reused.
Chunks = Iterator[bytes | memoryview]


@dataclass(frozen=True)  # with slots, it would take several times as long to pickle
class SourceObject:
    """One object, by its name under the source's URL. What is not known is None or empty."""

    name: str
    size: int | None = None
    digests: Digests = ()
    tag: str | None = None  # an ETag or mtime: changes when the object is replaced
    is_listed: bool = False  # by the store itself, which is then asked for a checksum

    @property
    def sha256(self) -> str | None:
        return dict(self.digests).get("sha256")


@dataclass(frozen=True)
class Copy:
    """Write the stream to the item's path."""


@dataclass(frozen=True)
class Untar:
    """Unpack the stream into a folder, which is "" for the destination itself."""

    extract_to: str = ""
    top: str | None = None


@dataclass(frozen=True)
class Extract(Untar):
    """An archive of --extract. No manifest vouches that it is whole, so it must show its end."""


@dataclass(frozen=True)
class Decompress:
    """Decompress the stream to the item's path. `size` and `digests` are the result's."""

    codec: str
    size: int
    digests: Digests = ()


@dataclass(frozen=True)
class CutSamples:
    """Keep the first `samples` of a WebDataset tar that has `source_samples`."""

    samples: int
    source_samples: int | None = None


Sink = Copy | Untar | Decompress | CutSamples


@dataclass(frozen=True)
class ShardSpec:
    """What a manifest says of a shard's structure."""

    format: str  # its name in stagein.formats.registry
    samples: int | None = None
    group: str | None = None
    details: str = "{}"  # JSON that only this format's code reads


@dataclass(frozen=True)
class Item:
    path: str  # where the result goes; for a tarball, only its name
    objects: tuple[SourceObject, ...]
    sink: Sink = Copy()
    joined_sha256: str | None = None  # of all the objects end to end, for a join
    shard: ShardSpec | None = None
    executable: bool = False
    joined_digests: Digests = ()  # for a join that has no sha256

    @property
    def size(self) -> int | None:
        """The bytes to fetch."""
        if len(self.objects) == 1:
            return self.objects[0].size
        sizes = [part.size for part in self.objects if part.size is not None]
        return sum(sizes) if len(sizes) == len(self.objects) else None

    @property
    def disk_size(self) -> int | None:
        """The bytes that the result takes, as far as the manifest tells."""
        return self.sink.size if isinstance(self.sink, Decompress) else self.size

    @property
    def sha256(self) -> str | None:
        """The stream's sha256, if the manifest gives it."""
        if self.joined_sha256 or len(self.objects) != 1:
            return self.joined_sha256
        return self.objects[0].sha256

    @property
    def is_hashed(self) -> bool:
        return bool(self.joined_sha256) or all(part.digests for part in self.objects)

    @property
    def is_identifiable(self) -> bool:
        """Whether `identity` is sure to change when the content does."""
        return self.is_hashed or all(part.tag for part in self.objects)

    @property
    def verb(self) -> str:
        if isinstance(self.sink, Untar):
            return "extract"
        return "join" if len(self.objects) > 1 else "pull"

    @cached_property
    def identity(self) -> str:
        """Equal for two items that give the same files. Receipts store it: keep it stable."""
        sha256 = self.sha256
        if sha256 and type(self.sink) is Copy and not self.executable:  # the same text, sooner
            text = f'[{encode_basestring_ascii(self.path)}, "Copy", [], "{sha256}"]'
        else:
            content = sha256 or [part.digests or (part.size, part.tag) for part in self.objects]
            facts = [self.path, type(self.sink).__name__, [*vars(self.sink).values()], content]
            text = json.dumps(facts + ["executable"] * self.executable)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def identified(self) -> "Item":
        """Itself with `identity` worked out, which each copy from a long list then has too."""
        _ = self.identity
        return self


@dataclass(frozen=True)
class PieceListFile:
    """Where a manifest's piece digests are; see manifests/piece_list.py."""

    stored: SourceObject
    urls: tuple[str, ...] = field(repr=False)  # of its folder, tried in order; may hold secrets


@dataclass(frozen=True)
class Manifest:
    kind: Kind
    host: str  # or else the repository or URL
    created: str  # or else the revision, or the manifest's own digest
    items: Sequence[Item]  # shards come in the order of their samples
    data_urls: tuple[str, ...]  # where the objects are, tried in order; may hold secrets
    samples: int | None = None
    complete: bool = True  # False if the items cannot be known from the manifest alone
    wants_indexes: bool = False  # a transfer manifest asks for the loaders' indexes to be written
    # (path, content) of the source's own indexes, rewritten to fit the items. They are no items.
    fitted_indexes: tuple[tuple[str, bytes], ...] = ()
    stated_version: tuple[str, str] | None = None  # with its check; see manifests/version.py
    listing: Sequence[SourceObject] = ()  # all that a folder held, whatever the items make of it
    piece_list: PieceListFile | None = None
    # The size and sha256 of its file, if that alone says what the items are; or else None and a
    # sha256 of the items. A later sync knows it again by this; see staging/idle.py.
    source_digest: tuple[int | None, str] | None = field(default=None, compare=False)


class FileEntry(NamedTuple):
    """One staged file, link or folder, as a receipt keeps it."""

    path: str  # relative to the destination
    kind: Literal["file", "link", "folder"]
    size: int = 0
    mtime_ns: int = 0
    sha256: str | None = None
    pieces: str = ""  # the xxh3-64 of each piece, 16 hex digits each
    link_target: str | None = None
    offset: int | None = None  # of a member's bytes, if they lie as they are in a plain tarball
