"""Results as JSON, which grows case by case, and as Markdown tables."""

import json
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from stagein.reports.markup import markdown_table
from stagein.reports.model import Cell, Span, Table

FORMAT = 1
Results = dict[str, dict[str, Any]]


def has_sha_instructions() -> bool:
    return bool(re.search(r"\bsha(_ni|2)\b", Path("/proc/cpuinfo").read_text()))


def machine() -> str:
    cpu = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpu)
    sha = "with" if has_sha_instructions() else "without"
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()} "
        f"{sha} SHA instructions, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}"
    )


def load(path: Path) -> Results:
    stored = json.loads(path.read_text()) if path.exists() else {}
    return stored["cases"] if stored.get("format") == FORMAT else {}


def save(path: Path, results: Results) -> None:
    path.write_text(json.dumps({"format": FORMAT, "cases": results}, indent=1) + "\n")


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def spread(values: Sequence[float]) -> str:
    return f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else "one run"


def figure_row(figure: dict[str, Any]) -> list[Cell]:
    unit = figure["unit"] if figure["unit"] in "×%" else f" {figure['unit']}"
    row = [figure["label"], number(median(figure["values"])) + unit, spread(figure["values"])]
    if "target" not in figure:
        return [*row, "", ""]
    return [*row, figure["target"] + unit, "met" if figure["met"] else Span("missed", "bad")]


def runner_row(name: str, runs: list[dict[str, float]]) -> list[str]:
    seconds = [run["seconds"] for run in runs]
    return [
        name,
        f"{number(median(seconds))} s",
        spread(seconds),
        f"{number(median(run['cpu_seconds'] for run in runs))} s",
        f"{max(run['memory_bytes'] for run in runs) / 1e6:,.0f} MB",
        f"{max(run['disk_bytes'] for run in runs) / 1e6:,.0f} MB",
    ]


def section(case: dict[str, Any]) -> str:
    runners = Table(
        ["Command", "Time", "Spread", "CPU", "Peak memory", "Peak disk"],
        [runner_row(name, runs) for name, runs in case["runners"].items()],
    )
    rows = list(map(figure_row, case["figures"]))
    figures = Table(["Figure", "Median", "Spread", "Target", ""], rows, case["title"])
    tables = [figures, runners] if case["runners"] else [figures]
    return "\n\n".join(map(markdown_table, tables)) + "\n"


def markdown(results: Results) -> str:
    machines = list(dict.fromkeys(case["machine"] for case in results.values()))
    head = (
        f"# Benchmark results\n\nWritten by `make bench` on {machines[0]}, unless a case names "
        "another machine. Servers share those cores. "
        "Commands run in turns, and a ratio is taken within each turn. Times include a flush to "
        "disk, and every result is checked afterwards. CPU and memory are those of the command's "
        "process tree. The loaders' imports are left out of their time, but not of their CPU.\n"
    )
    sections = (
        section(case) + ("" if case["machine"] == machines[0] else f"\nOn {case['machine']}.\n")
        for case in results.values()
    )
    return "\n".join([head, *sections])
