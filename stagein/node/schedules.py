"""A node's schedules as the server has them: pauses and additions too.

The node keeps what it last saw in a file, and follows that while the server is down.
"""

import asyncio
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, TypedDict

from prefect.client.schemas.schedules import CronSchedule

from stagein.errors import UsageError
from stagein.fleet.config import Config, Dataset
from stagein.fleet.request import GUARDED, Action, RunRequest, default_parameters, parse_request
from stagein.fleet.schedule import Schedule

_SLUG = "config-"  # before the data set's name, for a schedule that comes from the config
log = logging.getLogger(__name__)


class DeploymentState(TypedDict):
    paused: bool
    parameters: dict[str, Any]
    schedules: list[dict[str, Any]]  # Prefect's: slug, schedule, active, parameters


States = dict[Action, DeploymentState]


@dataclass(frozen=True)
class Trigger:
    """An active schedule, and what it asks for."""

    request: RunRequest
    schedule: "Schedule | _UiSchedule"
    is_on_server: bool = True


@dataclass(frozen=True)
class _UiSchedule:
    """A cron, interval or RRule schedule that was made or edited in the UI. It has no jitter."""

    definition: dict[str, Any]

    def next_after(self, moment: float, seed: str) -> float:
        from prefect.server.schemas.schedules import SCHEDULE_TYPES
        from pydantic import TypeAdapter

        try:
            schedule: Any = TypeAdapter(SCHEDULE_TYPES).validate_python(self.definition)
            start = datetime.fromtimestamp(moment + 1, UTC)
            dates = asyncio.run(schedule.get_dates(n=1, start=start))
        except Exception as error:  # the server accepts some that never come, such as April 31
            log.warning("A schedule from the UI cannot be followed: %s", error)
            return math.inf
        return float(dates[0].timestamp()) if dates else math.inf

    def jitter_at(self, moment: float, seed: str) -> float:
        return 0


def with_config(config: Config, action: Action, seen: DeploymentState | None) -> DeploymentState:
    """What to register: the config's schedules, with the pauses and additions in `seen`."""
    before = seen["schedules"] if seen else []
    paused = {entry["slug"] for entry in before if not entry["active"]}
    own = [
        {
            "slug": _SLUG + name,
            "schedule": definition,
            "active": _SLUG + name not in paused,
            "parameters": {"datasets": [name]},
        }
        for name, dataset in config.datasets.items()
        if (definition := _definition(_schedule_of(dataset, action)))
    ]
    added = [entry for entry in before if not (entry["slug"] or "").startswith(_SLUG)]
    return {
        "paused": bool(seen and seen["paused"]),
        "parameters": default_parameters(config, action),
        "schedules": own + added,
    }


def triggers_of(config: Config, states: States) -> Iterator[Trigger]:
    for action, state in states.items():
        if state["paused"] or action in GUARDED:
            continue
        for entry in state["schedules"]:
            dataset = config.datasets.get((entry["slug"] or "").removeprefix(_SLUG))
            schedule = _schedule_of(dataset, action) if dataset else None
            own = entry["schedule"] == _definition(schedule) and schedule
            with suppress(UsageError):  # the server's run of it fails, and says why
                request = parse_request(config, action, state["parameters"] | entry["parameters"])
                request = replace(request, stages_absent=False)
                if entry["active"]:
                    yield Trigger(request, own or _UiSchedule(entry["schedule"]))
        for name, dataset in config.datasets.items():
            if (schedule := _schedule_of(dataset, action)) and not _definition(schedule):
                yield Trigger(RunRequest(action, (name,)), schedule, is_on_server=False)


def is_paused(states: States, dataset: str) -> bool:
    """Whether the deployment is, or the data set's own schedule, or else all that cover it."""
    state = states["stage"]
    own = [entry for entry in state["schedules"] if entry["slug"] == _SLUG + dataset]
    covering = own or [
        entry
        for entry in state["schedules"]
        if dataset in ((state["parameters"] | entry["parameters"]).get("datasets") or [dataset])
    ]
    return state["paused"] or (bool(covering) and not any(entry["active"] for entry in covering))


def _schedule_of(dataset: Dataset, action: Action) -> Schedule | None:
    return {"stage": dataset.schedule, "audit": dataset.audit_schedule}.get(action)


def _definition(schedule: Schedule | None) -> dict[str, Any] | None:
    """Its cron as a Prefect schedule. None for the few forms that Prefect lacks, such as LW."""
    if schedule:
        fields = schedule.cron.split()
        cron = " ".join(fields[-5:] + fields[:-5])  # Prefect has the seconds last
        with suppress(ValueError):
            zone = str(schedule.zone)
            return CronSchedule(cron=cron, timezone=zone).model_dump(mode="json")
    return None
