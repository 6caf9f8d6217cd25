"""What the flows have in common: their options, their runs' names, and no secret in a parameter."""

import logging
import re
import socket
from pathlib import Path
from typing import Any, Self, TypeVar

import coolname.data
from prefect import Flow
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings

from stagein.errors import StageinError
from stagein.paths import printable
from stagein.sources import redact, scrub

F = TypeVar("F", bound=Flow[..., Any])
_SERVERS_ADJECTIVES = (
    "adjective",
    "adjective_first",
    "adjective_near",
    "noun_adjective",
    "prefix",
    "size",
)
_SERVERS_NOUNS = ("animal", "animal_breed", "animal_legendary")
_FORMS_NAME = re.compile("[A-Z][a-z]+-[A-Z][a-z]+")  # as the UI suggests one: Rustic-Onager
FLOW_OPTIONS: dict[str, Any] = {
    "retries": 0,  # the tasks retry
    "persist_result": False,
    # Or the server could name a default storage, which is a path to write to.
    "result_storage": get_current_settings().results.local_storage_path,
}


def unless_typed(name: str) -> str:
    """`name` for the current flow run, unless a person has given it one."""
    context = FlowRunContext.get()
    run = context and context.flow_run
    if run and run.deployment_id and not _is_generated(run.name):
        return run.name
    return printable(name)


def _is_generated(name: str) -> bool:
    """Whether it is an adjective and an animal of the server's, or looks like the form's."""
    first, _, last = name.partition("-")
    known: Any = coolname.data.config
    lists = {kind: found["words"] for kind, found in known.items() if "words" in found}
    is_adjective = any(first in lists[kind] for kind in _SERVERS_ADJECTIVES)
    is_servers = is_adjective and any(last in lists[kind] for kind in _SERVERS_NOUNS)
    return is_servers or bool(_FORMS_NAME.fullmatch(name))


def run_parameters() -> dict[str, Any]:
    context = FlowRunContext.get()
    return (context and context.parameters) or {}


def dest_on_node() -> str:
    given = run_parameters()
    return unless_typed(
        f"{Path(given['dest']).name} on {given.get('node') or socket.gethostname()}"
    )


def _is_news(record: logging.LogRecord) -> bool:
    """A run that has ended with one of our messages needs no traceback from Prefect's engine."""
    return not (record.exc_info and isinstance(record.exc_info[1], StageinError))


for _logger in ("prefect.engine", "prefect.flow_runs"):
    logging.getLogger(_logger).addFilter(_is_news)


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
    if isinstance(value, int | float | None):
        return value
    return printable(redact(value) if isinstance(value, str) else scrub(str(value)))
