"""A flow to be run, described without Prefect."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from stagein.errors import StageinError

R = TypeVar("R")


@dataclass(frozen=True)
class FlowCall(Generic[R]):
    name: str
    dest: Path
    node: str
    source: str  # shown in the UI, so without secrets
    body: Callable[[], R]
    failure: Callable[[R], StageinError | None]


class ServerUnusable(Exception):
    """The flow's body has not run, and never will."""
