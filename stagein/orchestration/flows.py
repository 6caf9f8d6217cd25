"""What the flows have in common: their options, their runs' names, and no secret in a parameter."""

import socket
from pathlib import Path
from typing import Any, Self, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings

from stagein.paths import printable
from stagein.sources import redact

F = TypeVar("F", bound=Flow[..., Any])
FLOW_OPTIONS: dict[str, Any] = {
    "retries": 0,  # the tasks retry
    "persist_result": False,
    # Or the server could name a default storage, which is a path to write to.
    "result_storage": get_current_settings().results.local_storage_path,
}


def dest_on_node() -> str:
    context = FlowRunContext.get()
    given = (context and context.parameters) or {}
    return printable(f"{Path(given['dest']).name} on {given.get('node') or socket.gethostname()}")


def hiding_secrets(flow: F) -> F:
    """Makes a flow take passwords and tokens out of the parameters that it sends to the server."""
    flow.__class__ = _RedactingFlow  # type: ignore[assignment]
    return flow


class _RedactingFlow(Flow[..., Any]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return {name: _shown(value) for name, value in parameters.items()}

    def with_options(self, **options: Any) -> Self:
        return hiding_secrets(super().with_options(**options))  # type: ignore[return-value]


def _shown(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_shown, value))
    return value if isinstance(value, int | float | None) else printable(redact(str(value)))
