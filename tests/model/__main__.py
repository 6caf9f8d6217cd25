"""Runs the model test for a number of steps, and prints how often each rule and outcome came."""

import argparse
import logging
import multiprocessing
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis.stateful import run_state_machine_as_test

from tests.model.machine import COUNTS, Staging
from tests.support.environment import isolate

RUNS_IN_A_BATCH = 10  # after so many, Hypothesis mostly repeats a run with small changes
STEPS_IN_A_RUN = 40


def steps_in(counts):
    """The names of what is no step start with a space."""
    return sum(count for (name, _), count in counts.items() if not name.startswith(" "))


def run_steps(steps, seed, shrink):
    """The counts, and the report of a failure if there was one."""
    logging.disable(logging.WARNING)
    settings = hypothesis.settings(
        max_examples=RUNS_IN_A_BATCH,
        stateful_step_count=STEPS_IN_A_RUN,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        derandomize=False,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    # Or each command that a job is in the way of would first wait a second for it.
    impatient = mock.patch("stagein.destination.hold._PATIENCE_SECONDS", 0)
    with tempfile.TemporaryDirectory() as home, impatient:
        isolate(Path(home))
        while (left := steps - steps_in(COUNTS)) > 0:
            try:
                machine = hypothesis.seed(f"{seed} {left}")(lambda: Staging())  # noqa: PLW0108
                run_state_machine_as_test(machine, settings=settings)
            except Exception:
                return COUNTS, traceback.format_exc()
    return COUNTS, None


def print_counts(counts):
    rows = defaultdict(list)
    for (name, outcome), count in counts.most_common():
        rows[name].append((count, outcome))
    for name in sorted(rows, key=lambda name: (name.startswith(" "), name)):
        outcomes = ", ".join(f"{count} {outcome}" for count, outcome in rows[name])
        print(f"{name:28}{sum(count for count, _ in rows[name]):6}  {outcomes}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="at least so many in all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--no-shrink", action="store_true", help="report a failure at once")
    args = parser.parse_args()
    started, each = time.monotonic(), -(-args.steps // args.processes)
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("fork")) as pool:
        seeds = (f"{args.seed} {number}" for number in range(args.processes))
        runs = [pool.submit(run_steps, each, seed, not args.no_shrink) for seed in seeds]
        results = [run.result() for run in runs]
    counts = sum((counts for counts, _ in results), Counter())
    print_counts(counts)
    failures = [failure for _, failure in results if failure]
    verdict = "FAILED" if failures else "all clean"
    seconds = time.monotonic() - started
    print(*failures, sep="\n")
    print(f"{steps_in(counts)} steps with seed {args.seed} in {seconds:.0f} s: {verdict}")
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
