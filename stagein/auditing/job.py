"""What to audit, and how."""

import os
import socket
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from stagein.destination.layout import Destination
from stagein.errors import UsageError
from stagein.units import parse_size

if TYPE_CHECKING:
    from stagein.staging.job import SyncOptions

_OWN_OPTIONS = ("sha256", "repair", "node", "source", "read_rate")
REPAIR_OPTIONS = (
    "mirrors",
    "overwrite",
    "min_free",
    "limit_rate",
    "stall_timeout",
    "retry_for",
    "requester_pays",
)


@dataclass(frozen=True)
class AuditJob:
    """`source` and `options` are for a repair, since the receipt keeps URLs without their secrets.

    A repair takes the REPAIR_OPTIONS. What is staged, and so every other option, is the
    receipt's to say.
    """

    dest: str | os.PathLike[str]
    _: KW_ONLY
    sha256: bool = False
    repair: bool = False
    node: str = field(default_factory=socket.gethostname)
    source: str | None = field(default=None, repr=False)
    options: "SyncOptions | None" = None
    read_rate: int | None = None  # bytes a second from the disk

    def __post_init__(self) -> None:
        if not self.node.strip():
            raise UsageError("The node's name is empty. Leave --node out to use the host name.")
        if self.read_rate is not None and self.read_rate < 1:
            raise UsageError("--read-rate must be above 0. Leave it out for no limit.")

    @classmethod
    def from_keywords(cls, dest: str | os.PathLike[str], **given: Any) -> Self:
        """None leaves an option at its default."""
        own = {name: given.pop(name, None) for name in _OWN_OPTIONS}
        if isinstance(own["read_rate"], str):
            own["read_rate"] = parse_size(own["read_rate"])
        if unknown := given.keys() - set(REPAIR_OPTIONS):
            known = ", ".join([*own, *REPAIR_OPTIONS])
            raise UsageError(f"There is no option {min(unknown)}. Choose from {known}.")
        if any(
            value is not None and value is not False and value != () for value in given.values()
        ):
            from stagein.staging.job import SyncOptions  # a plain audit does not wait for it

            own["options"] = SyncOptions.from_keywords(**given)
        return cls(dest, **{name: value for name, value in own.items() if value is not None})

    @property
    def keywords(self) -> dict[str, Any]:
        """What `from_keywords` and the flow `audit` take."""
        given = asdict(self.options) if self.options else {}
        own = {name: getattr(self, name) for name in _OWN_OPTIONS}
        return {"dest": str(self.destination.root), **own} | {
            name: given[name] for name in REPAIR_OPTIONS if name in given
        }

    @cached_property
    def destination(self) -> Destination:
        return Destination.at(self.dest)
