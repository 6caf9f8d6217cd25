"""How time and memory follow the size of the work."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from benchmarks.checks import check_json
from benchmarks.lab import Lab, evict, warm
from benchmarks.measure import measure
from benchmarks.race import Figure, Race, Runner, memory_of, time_over, time_ratio
from tests.support.command import STAGEIN
from tests.support.trees import Generated

IN_PROPORTION = 12
FLAT = 1.5
"""The most that ten times the work may multiply time by, and memory."""
MOST_MEGABYTES = 400
"""The memory of a command on 1,300,000 files, with its children."""


def tenfold(title: str, small: Runner, large: Runner, more: Sequence[Figure] = ()) -> Race:
    def memory(turn):
        return turn[large.name].memory_bytes / turn[small.name].memory_bytes

    figures = [
        time_ratio("Time for ten times the work", large, small, at_most=IN_PROPORTION),
        Figure("Memory for ten times the work", "×", memory, at_most=FLAT),
        *more,
    ]
    return Race(title, [small, large], figures, runs=1, charted=False)


def disk_beyond(runner: Runner, generated: Generated) -> Figure:
    # The source's size stands for the staged size, less tar headers: a few parts in 100,000.
    size = sum(path.stat().st_size for path in generated.source.rglob("*") if path.is_file())

    def percent(turn):
        return 100 * (turn[runner.name].disk_bytes / size - 1)

    return Figure(f"Disk beyond the staged size of {runner.name}", "%", percent, at_most=2)


def grow_bytes(lab: Lab) -> Race:
    """time, memory and disk at 2 GB and at 20 GB, from nginx"""
    runners, figures = [], []
    for megabytes in (2000, 20_000):
        data = lab.inputs.transfer(megabytes)
        # The larger source fits in few page caches, so both are read from the disk.
        evict(data.source)
        name = f"stagein, {lab.gigabytes(megabytes)}"
        runners.append(lab.sync(data, lab.nginx.serve(data.source), name=name))
        figures += [memory_of(runners[-1], at_most=500), disk_beyond(runners[-1], data)]
    return tenfold("Ten times the bytes", *runners, figures)


def counted(lab: Lab, make: Callable[[int], Generated], count: int, noun: str) -> Runner:
    data = make(count)
    return lab.sync(data, warm(data), name=f"stagein, {lab.inputs.scaled(count):,} {noun}")


def in_proportion(small: Runner, large: Runner) -> list[Figure]:
    label = f"Time of {large.name} over a tenth of them"
    return [
        time_ratio(label, large, small, at_most=IN_PROPORTION),
        memory_of(small),
        memory_of(large, at_most=MOST_MEGABYTES),
    ]


def upkeep(lab: Lab, stage: Runner, tenth: Generated) -> tuple[list[Runner], list[Figure]]:
    """An idle sync, `check`, `find -printf` and `audit` of what `stage` leaves, and the figures."""

    def is_staged() -> None:
        measure(stage.command, {}, lab.work, flush=True)

    def look(name: str, command: list[object], **expected: object) -> Runner:
        return Runner(name, command, is_staged, lambda out: check_json(out, **expected), {}, False)

    idle = look("an idle sync", list(stage.command), ok=True, staged=0, bytes_fetched=0)
    check = look("check", [STAGEIN, "check", lab.dest, "--json"], ok=True, problems=[])
    script = 'find "$0" -printf "%p %y %s %T@\\n" >/dev/null'
    find = Runner("find -printf", ["sh", "-c", script, lab.dest], is_staged, writes=False)
    figures = [memory_of(runner, at_most=MOST_MEGABYTES) for runner in (idle, check)]
    figures += [time_over(find, runner, at_most=2) for runner in (idle, check)]

    small = replace(lab.audit(lab.staged(tenth, tenth.source, {})), name="audit of a tenth")
    large = replace(
        lab.audit(lab.dest), name="audit", prepare=lambda: (is_staged(), evict(lab.dest))
    )
    return [idle, check, find, small, large], figures + in_proportion(small, large)
