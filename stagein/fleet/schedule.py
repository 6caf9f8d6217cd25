"""A data set's cron schedule, as one node follows it."""

import random
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo

from cronsim import CronSim, CronSimError

from stagein.errors import UsageError

MOST_DEFAULT_JITTER = 600.0
_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
}


def parse_cron(text: str) -> str:
    cron = _ALIASES.get(text.lower(), " ".join(text.split()))
    try:
        next(CronSim(cron, datetime.now(UTC)))
    except (CronSimError, StopIteration) as error:
        cause = str(error).lower() or "it never comes"
        raise UsageError(
            f'{text!r} is not a schedule ({cause}). Write it like "0 3 * * *": '
            "minute, hour, day, month, weekday."
        ) from None
    return cron


@dataclass(frozen=True)
class Schedule:
    cron: str
    zone: tzinfo = UTC
    jitter: float | None = None  # by default a tenth of the period, up to MOST_DEFAULT_JITTER

    def next_after(self, moment: float, seed: str) -> float:
        """The next start, with its jitter, in seconds since 1970."""
        tick = self._tick_after(moment)
        return tick + self.jitter_at(tick, seed)

    def jitter_at(self, tick: float, seed: str) -> float:
        """How long after a time of the cron to start. Each `seed` keeps its own place."""
        period = self._tick_after(tick) - tick
        jitter = min(period / 10, MOST_DEFAULT_JITTER) if self.jitter is None else self.jitter
        return random.Random(seed).random() * min(jitter, period)

    def _tick_after(self, moment: float) -> float:
        return next(CronSim(self.cron, datetime.fromtimestamp(moment, self.zone))).timestamp()
