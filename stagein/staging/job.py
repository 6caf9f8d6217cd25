"""What to stage, where to, and how."""

import os
import socket
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from stagein.destination.layout import Destination
from stagein.destination.part import parse_split
from stagein.destination.readiness import require_version
from stagein.errors import UsageError
from stagein.model import PIECE_BYTES, VERIFY_CHOICES, Copy, Item, Untar
from stagein.options import InRepair, Role, option, options_of, parse_keywords
from stagein.sources import ReadPolicy, absolute_url, redact
from stagein.sources.base import DEFAULT_STALL_TIMEOUT
from stagein.sources.redaction import is_mistyped_url
from stagein.sources.urls import LOCAL, protocol_of

# Jobs that use a staged Hub cache as HF_HOME rewrite its refs.
DEFAULT_MUTABLE = tuple(
    f"{above}{kind}--*/refs" for kind in ("models", "datasets", "spaces") for above in ("", "*/")
)


@dataclass(frozen=True, kw_only=True)
class SyncOptions:
    """The options of `stagein sync`, each declared here and nowhere else."""

    mirrors: tuple[str, ...] = option(
        (),
        "where the data is, if not beside the manifest; mirrors are tried in order",
        "URL",
        key="from",
        in_repair=InRepair.ASKED,
        secret=True,
    )
    node: str = option(
        socket.gethostname, "this node (default: the host name)", "NAME", in_repair=InRepair.STAGED
    )
    no_manifest: bool = option(
        False,
        "stage all that lies under SOURCE, which is a folder or a prefix",
        in_repair=InRepair.STAGED,
    )
    require_hashes: bool = option(
        False, "refuse files that no hash of the source proves", in_repair=InRepair.INHERITED
    )
    extract: tuple[str, ...] = option(
        (), "unpack the archives that match, each in its own folder", in_repair=InRepair.STAGED
    )
    only: tuple[str, ...] = option((), "only the items that match", in_repair=InRepair.STAGED)
    exclude: tuple[str, ...] = option(
        (), "leave out the items that match", in_repair=InRepair.STAGED
    )
    split: str | None = option(
        None,
        "only the Ith of N shares of the shards, counted from 0",
        "I/N",
        in_repair=InRepair.STAGED,
    )
    first: tuple[str, ...] = option(
        (), "publish these items as soon as they have verified, before the rest"
    )
    force: bool = option(False, "stage again, cached or not", role=Role.GUARD)
    prune: bool = option(
        False, "delete the files that a version drops, in place of setting them aside"
    )
    overwrite: bool = option(
        False,
        "move someone else's file that is in the way to .stagein/displaced/",
        role=Role.GUARD,
        in_repair=InRepair.ASKED,
    )
    replace: bool = option(
        False,
        "let another data set or a part take the place of what is staged, and delete "
        "the old files first if both do not fit",
    )
    allow_older: bool = option(
        False, "accept an older `created` from the same `host`", role=Role.GUARD
    )
    allow_damage: bool = option(
        False, "stage damaged shards, and pages or pointers in the data's place"
    )
    keep_compressed: bool = option(
        False, "keep MDS shards compressed, in place of raw", in_repair=InRepair.STAGED
    )
    decompress: bool = option(
        False,
        "decompress the MDS shards of a packed set, a folder or a list",
        in_repair=InRepair.STAGED,
    )
    mutable: tuple[str, ...] = option((), "files that jobs may change", in_repair=InRepair.STAGED)
    min_free: int = option(
        0, "disk to leave free, such as 50G", role=Role.TUNING, in_repair=InRepair.ASKED
    )
    limit_rate: int | None = option(
        None,
        "bytes a second over all connections, such as 200M",
        role=Role.TUNING,
        in_repair=InRepair.ASKED,
    )
    stall_timeout: float = option(
        DEFAULT_STALL_TIMEOUT,
        "drop a connection that makes no progress for this long (default: 30)",
        role=Role.TUNING,
        in_repair=InRepair.ASKED,
    )
    retry_for: float = option(
        900.0,
        "wait this long for a source that has answered and then goes down (default: 15m)",
        role=Role.TUNING,
        in_repair=InRepair.ASKED,
    )
    wait: float = option(
        0.0,
        "wait this long for jobs that hold DEST, such as 2h",
        role=Role.TUNING,
        in_repair=InRepair.INHERITED,
    )
    drain: bool = option(
        False,
        "with --wait: new jobs wait for the update, so that they cannot put it off",
        role=Role.TUNING,
        in_repair=InRepair.INHERITED,
    )
    keep_previous: bool = option(
        False,
        "keep what an update replaces or prunes, for `stagein rollback`",
        role=Role.TUNING,
        in_repair=InRepair.INHERITED,
    )
    expect: str | None = option(
        None,
        "refuse to publish any other version",
        "VERSION",
        role=Role.GUARD,
        in_repair=InRepair.INHERITED,
    )
    keep_mtimes: bool = option(
        False,
        "give a tarball's members the archive's times, not the time of staging",
        in_repair=InRepair.INHERITED,
    )
    requester_pays: bool = option(
        False,
        "accept the charges of a requester-pays S3 bucket",
        role=Role.ACCESS,
        in_repair=InRepair.ASKED,
    )
    dask: str | None = option(
        None,
        "spread the items over the Dask cluster at this address, whose workers all see DEST",
        "ADDRESS",
        role=Role.TUNING,
        secret=True,
    )
    verify: str | None = option(
        None,
        "pieces (default): by the source's piece digests if it has them, or else by every "
        "hash; parts: a join by its parts' hashes alone, on all cores; all: every hash and digest",
        choices=VERIFY_CHOICES,
    )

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
        return cls(**parse_keywords(SYNC_OPTIONS, given))

    def with_roles(self, *roles: Role) -> dict[str, Any]:
        """The values of the options that have one of these roles."""
        return {
            name: getattr(self, name) for name, one in SYNC_OPTIONS.items() if one.role in roles
        }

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


SYNC_OPTIONS = options_of(SyncOptions)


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
