"""What to stage, where to, and how."""

import os
import socket
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from stagein.destination.layout import Destination
from stagein.destination.part import parse_split
from stagein.destination.readiness import require_version
from stagein.errors import UsageError
from stagein.model import PIECE_BYTES, VERIFY_CHOICES, Copy, Item, Untar
from stagein.sources import ReadPolicy, absolute_url, redact
from stagein.sources.base import DEFAULT_STALL_TIMEOUT
from stagein.sources.redaction import is_mistyped_url
from stagein.sources.urls import LOCAL, protocol_of
from stagein.units import parse_duration, parse_size

# Jobs that use a staged Hub cache as HF_HOME rewrite its refs.
DEFAULT_MUTABLE = tuple(
    f"{above}{kind}--*/refs" for kind in ("models", "datasets", "spaces") for above in ("", "*/")
)


@dataclass(frozen=True, kw_only=True)
class SyncOptions:
    """The options of `stagein sync`. `mirrors` is --from."""

    mirrors: tuple[str, ...] = field(default=(), repr=False)
    node: str = field(default_factory=socket.gethostname)
    no_manifest: bool = False
    require_hashes: bool = False
    extract: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    split: str | None = None  # "I/N"
    first: tuple[str, ...] = ()
    force: bool = False
    prune: bool = False
    overwrite: bool = False
    replace: bool = False
    allow_older: bool = False
    allow_damage: bool = False
    keep_compressed: bool = False
    decompress: bool = False
    mutable: tuple[str, ...] = ()  # besides DEFAULT_MUTABLE
    min_free: int = 0
    limit_rate: int | None = None
    stall_timeout: float = DEFAULT_STALL_TIMEOUT
    retry_for: float = 900.0
    wait: float = 0.0
    drain: bool = False
    keep_previous: bool = False
    expect: str | None = None
    keep_mtimes: bool = False
    requester_pays: bool = False
    dask: str | None = field(default=None, repr=False)
    verify: str | None = None  # one of VERIFY_CHOICES; the first by default

    def __post_init__(self) -> None:
        if not self.node.strip():
            raise UsageError("The node's name is empty. Leave --node out to use the host name.")
        if self.limit_rate is not None and self.limit_rate < 1:
            raise UsageError("--limit-rate must be above 0. Leave it out for no limit.")
        if not 0 < self.stall_timeout < float("inf"):
            raise UsageError("--stall-timeout must be a number of seconds above 0.")
        if not self.retry_for >= 0:
            raise UsageError("--retry-for must be a length of time, such as 15m, or 0.")
        if self.split is not None:
            parse_split(self.split)
        if not self.wait >= 0:
            raise UsageError("--wait must be a length of time, such as 2h, or 0.")
        if self.drain and not self.wait:
            raise UsageError("--drain needs --wait, which says how long jobs may be kept waiting.")
        if self.expect is not None:
            require_version(self.expect)
        if self.verify not in (None, *VERIFY_CHOICES):
            raise UsageError(
                f"--verify {self.verify!r} is not known. Choose from {', '.join(VERIFY_CHOICES)}."
            )
        if self.decompress and self.keep_compressed:
            raise UsageError("--decompress and --keep-compressed contradict each other. Give one.")

    @classmethod
    def from_keywords(cls, **given: Any) -> Self:
        """From values as people give them: `"50G"` for a size, one text or a list for a tuple.

        None leaves an option at its default.
        """
        kinds = {option.name: option.type for option in fields(cls)}
        if unknown := given.keys() - kinds.keys():
            raise UsageError(f"There is no option {min(unknown)}. Choose from {', '.join(kinds)}.")
        return cls(**{k: _converted(v, kinds[k]) for k, v in given.items() if v is not None})

    def read_policy(self, on_bytes: Callable[[int], None] | None = None) -> ReadPolicy:
        """With `on_bytes` it is for the data, which is counted and held to the rate limit."""
        policy = ReadPolicy(
            self.stall_timeout, requester_pays=self.requester_pays, allow_damage=self.allow_damage
        )
        return (
            replace(policy, limit_rate=self.limit_rate, on_bytes=on_bytes) if on_bytes else policy
        )

    @property
    def mutable_globs(self) -> list[str]:
        return [*DEFAULT_MUTABLE, *self.mutable]


def _converted(value: Any, kind: object) -> Any:
    if kind == tuple[str, ...]:
        return tuple(map(os.fspath, [value] if isinstance(value, str | os.PathLike) else value))
    if isinstance(value, str) and kind in (int, int | None, float):
        return parse_duration(value) if kind is float else parse_size(value)
    return value


class Job:
    """One sync's source, destination and options. `repr` and `shown_source` hold no secret."""

    is_repair = False  # it is to give the staged version again, whatever else the source now has

    def __init__(
        self,
        source: str | os.PathLike[str],
        dest: str | os.PathLike[str],
        options: SyncOptions | None = None,
    ) -> None:
        self.source = source_url(source)
        self.destination = Destination.at(dest)
        self.options = options or SyncOptions()
        self.mirrors = [source_url(url) for url in self.options.mirrors]
        is_local_folder = self.options.no_manifest and protocol_of(self.source) == LOCAL
        if is_local_folder and self.destination.root.is_relative_to(os.path.realpath(self.source)):
            raise UsageError(
                f"{self.destination.root} lies in {self.source}, so it would be staged into "
                "itself. Choose a destination beside it."
            )

    @classmethod
    def from_keywords(
        cls, source: str | os.PathLike[str], dest: str | os.PathLike[str], **options: Any
    ) -> Self:
        return cls(source, dest, SyncOptions.from_keywords(**options))

    @property
    def keywords(self) -> dict[str, Any]:
        """What `from_keywords` and the flow `stage` take."""
        return {"source": self.source, "dest": str(self.destination.root), **asdict(self.options)}

    def with_options(self, **changes: Any) -> Self:
        return type(self)(self.source, self.destination.root, replace(self.options, **changes))

    @property
    def shown_source(self) -> str:
        return redact(self.source)

    def can_resume(self, item: Item) -> bool:
        """Whether a later run can go on in the middle of this item.

        A stream that is decompressed on the way cannot be taken up there, and whether an archive is
        shows only in its first bytes. Without a hash, only one source's tag shows that the two
        halves belong together.
        """
        provable = item.is_hashed or (item.is_identifiable and len(self.mirrors) <= 1)
        return provable and isinstance(item.sink, Copy | Untar) and (item.size or 0) > PIECE_BYTES

    def __repr__(self) -> str:
        return f"Job({self.shown_source!r}, {str(self.destination.root)!r})"


def source_url(source: str | os.PathLike[str]) -> str:
    text = os.fspath(source)
    if not text.strip():
        raise UsageError("The source is empty. Give a manifest's path or URL, or its folder's.")
    url = absolute_url(text.strip() if "://" in text else text)
    if protocol_of(url) == LOCAL and is_mistyped_url(url):
        raise UsageError(
            f"{redact(url)} is no file, and its query is not shown. If it is a URL, start it "
            "with https:// or the like."
        )
    return url
