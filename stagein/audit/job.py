"""What to audit, and how."""

import os
import socket
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from stagein.destination.layout import Destination
from stagein.errors import UsageError

if TYPE_CHECKING:
    from stagein.staging.job import SyncOptions


@dataclass(frozen=True)
class AuditJob:
    """`source` and `options` are for a repair, since the receipt keeps URLs without their secrets.

    Of `options`, a repair takes `mirrors`, `overwrite`, `min_free`, `limit_rate` and
    `stall_timeout`. What is staged, and so every other option, is the receipt's to say.
    """

    dest: str | os.PathLike[str]
    _: KW_ONLY
    sha256: bool = False
    repair: bool = False
    node: str = field(default_factory=socket.gethostname)
    source: str | None = field(default=None, repr=False)
    options: "SyncOptions | None" = None

    def __post_init__(self) -> None:
        if not self.node.strip():
            raise UsageError("The node's name is empty. Leave --node out to use the host name.")

    @cached_property
    def destination(self) -> Destination:
        return Destination.at(self.dest)
