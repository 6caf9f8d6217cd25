"""What to audit, and how."""

import os
import socket
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Self

from stagein.destination.layout import Destination
from stagein.errors import UsageError
from stagein.options import InRepair, option, options_of, parse_keywords
from stagein.staging.job import SYNC_OPTIONS, SyncOptions

REPAIR_OPTIONS = {
    name: one for name, one in SYNC_OPTIONS.items() if one.in_repair is InRepair.ASKED
}


@dataclass(frozen=True)
class AuditJob:
    """`source` and `options` are for a repair, since the receipt keeps URLs without their secrets.

    A repair takes the REPAIR_OPTIONS. What is staged, and so every other option, is the
    receipt's to say.
    """

    dest: str | os.PathLike[str]
    _: KW_ONLY
    sha256: bool = option(
        False, "compute each file's sha256, in place of its pieces' hashes; slower on large files"
    )
    repair: bool = option(False, "fetch what is damaged, and mend it")
    node: str = option(socket.gethostname, "this node (default: the host name)", "NAME")
    source: str | None = option(
        None, "the manifest, if it has moved or its URL holds a secret", "URL", secret=True
    )
    options: SyncOptions | None = None
    read_rate: int | None = option(None, "bytes a second from the disk, such as 200M")

    def __post_init__(self) -> None:
        if not self.node.strip():
            raise UsageError("The node's name is empty. Leave --node out to use the host name.")
        if self.read_rate is not None and self.read_rate < 1:
            raise UsageError("--read-rate must be above 0. Leave it out for no limit.")

    @classmethod
    def from_keywords(cls, dest: str | os.PathLike[str], **given: Any) -> Self:
        """None leaves an option at its default."""
        own = parse_keywords(AUDIT_OPTIONS | REPAIR_OPTIONS, given)
        for_repair = {name: own.pop(name) for name in REPAIR_OPTIONS if name in own}
        if any(value is not False and value != () for value in for_repair.values()):
            own["options"] = SyncOptions(**for_repair)
        return cls(dest, **own)

    @property
    def keywords(self) -> dict[str, Any]:
        """What `from_keywords` and the flow `audit` take."""
        own = {name: getattr(self, name) for name in AUDIT_OPTIONS}
        for_repair = {name: getattr(self.options, name) for name in REPAIR_OPTIONS if self.options}
        return {"dest": str(self.destination.root), **own, **for_repair}

    @cached_property
    def destination(self) -> Destination:
        return Destination.at(self.dest)


AUDIT_OPTIONS = options_of(AuditJob)
