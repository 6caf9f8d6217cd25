"""A race: commands that run in turns, and the figures that compare them."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.measure import BenchmarkError, Measurement, measure, settle

Turn = Mapping[str, Measurement]


@dataclass(frozen=True)
class Runner:
    name: str
    command: Sequence[object]
    prepare: Callable[[], object] = lambda: None
    check: Callable[[str], object] = lambda _output: None
    """Given the command's output, raises if its result is wrong."""
    env: Mapping[str, str] = field(default_factory=dict)
    writes: bool = True
    """If so, its time includes a flush to disk."""
    uncounted: Callable[[str], float] = lambda _output: 0
    """Given the command's output, the seconds to leave out of its time."""

    def run(self, folder: Path, patience: float) -> Measurement:
        self.prepare()
        settle(patience)
        measured, output = measure(self.command, self.env, folder, flush=self.writes)
        try:
            self.check(output)
        except BenchmarkError as error:
            raise BenchmarkError(f"{self.name}: {error}") from None
        measured = replace(measured, seconds=measured.seconds - self.uncounted(output))
        print(f"  {measured.seconds:7.2f} s  {self.name}", flush=True)
        return measured


@dataclass(frozen=True)
class Figure:
    """A number worked out for each turn. Its median is held against the target, if it has one."""

    label: str
    unit: str
    value: Callable[[Turn], float]
    at_least: float | None = None
    at_most: float | None = None

    def over(self, turns: Sequence[Turn]) -> dict[str, Any]:
        values = [self.value(turn) for turn in turns]
        median = statistics.median(values)
        result = {"label": self.label, "unit": self.unit, "values": values}
        if self.at_least is not None:
            result |= {"target": f"≥ {self.at_least:g}", "met": median >= self.at_least}
        if self.at_most is not None:
            result |= {"target": f"≤ {self.at_most:g}", "met": median <= self.at_most}
        return result


def time_ratio(label: str, above: Runner, below: Runner, **target: float) -> Figure:
    return Figure(label, "×", lambda t: t[above.name].seconds / t[below.name].seconds, **target)


def speed_over(peer: Runner, ours: Runner, **target: float) -> Figure:
    return time_ratio(f"Speed of {ours.name} over {peer.name}", peer, ours, **target)


def time_over(peer: Runner, ours: Runner, **target: float) -> Figure:
    return time_ratio(f"Time of {ours.name} over {peer.name}", ours, peer, **target)


def time_over_slowest(peers: Sequence[Runner], ours: Runner, **target: float) -> Figure:
    def ratio(turn: Turn) -> float:
        return turn[ours.name].seconds / max(turn[peer.name].seconds for peer in peers)

    names = " and ".join(peer.name for peer in peers)
    return Figure(f"Time of {ours.name} over the larger of {names}", "×", ratio, **target)


def time_added(label: str, plain: Runner, ours: Runner, **target: float) -> Figure:
    return Figure(label, "s", lambda t: t[ours.name].seconds - t[plain.name].seconds, **target)


def memory_of(runner: Runner, **target: float) -> Figure:
    label = f"Peak memory of {runner.name}"
    return Figure(label, "MB", lambda turn: turn[runner.name].memory_bytes / 1e6, **target)


@dataclass(frozen=True)
class Race:
    title: str
    runners: Sequence[Runner]
    figures: Sequence[Figure]
    runs: int = 3
    charted: bool = True

    def run(self, folder: Path, patience: float, runs: int | None) -> dict[str, Any]:
        turns = []
        for number in range(runs or self.runs):
            # Each turn starts with another runner, so that none always goes first.
            first = number % len(self.runners)
            order = [*self.runners[first:], *self.runners[:first]]
            turns.append({runner.name: runner.run(folder, patience) for runner in order})
        return {
            "title": self.title,
            "charted": self.charted,
            "runners": {r.name: [asdict(turn[r.name]) for turn in turns] for r in self.runners},
            "figures": [figure.over(turns) for figure in self.figures],
        }
