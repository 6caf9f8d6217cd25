"""A flow to be run, described without Prefect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from stagein.errors import StageinError

R = TypeVar("R")


@dataclass(frozen=True)
class FlowCall(Generic[R]):
    name: str
    run_name: str
    parameters: Mapping[str, str]  # shown in the UI, so without secrets
    body: Callable[[], R]
    failure: Callable[[R], StageinError | None]


class ServerUnusable(Exception):
    """The flow's body has not run, and never will."""
