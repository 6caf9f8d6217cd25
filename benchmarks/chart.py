"""The README's chart: a group of bars for each race against another tool."""

from pathlib import Path
from statistics import median

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.report import Results, number

OURS, THEIRS, INK, FAINT = "#0b6e99", "#b9c0c7", "#1f2328", "#59636e"
STYLE = {"svg.hashsalt": "stagein", "font.size": 9, "text.color": INK}
ROW_INCHES = 0.235


@mpl.rc_context(STYLE)
def draw(results: Results, path: Path) -> None:
    """The file's ending chooses the format. Each group has a scale of its own."""
    cases = [case for case in results.values() if case["charted"]]
    if not cases:
        return
    rows = sum(len(case["runners"]) + 1.5 for case in cases) + 1.5
    figure = Figure(figsize=(8, rows * ROW_INCHES), facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.42, 1.14), ylim=(rows, -0.5))
    axes.set_axis_off()
    row = 0.4
    for case in cases:
        mark = "" if case["machine"] == cases[0]["machine"] else " (on another machine)"
        axes.text(-0.39, row, case["title"] + mark, weight="bold", va="center")
        times = {name: [run["seconds"] for run in runs] for name, runs in case["runners"].items()}
        longest = max(map(max, times.values()))
        for name, seconds in sorted(times.items(), key=lambda item: median(item[1])):
            row += 1
            colour = OURS if name.startswith("stagein") else THEIRS
            least, most = min(seconds) / longest, max(seconds) / longest
            axes.barh(row, median(seconds) / longest, height=0.72, color=colour)
            axes.plot([least, most], [row, row], color=INK, linewidth=0.8)
            axes.text(-0.015, row, name, ha="right", va="center")
            axes.text(most + 0.015, row, f"{number(median(seconds))} s", va="center")
        row += 1.5
    note = "Median and range; shorter is better; each group has its own scale.\n"
    note += cases[0]["machine"]
    axes.text(-0.39, row + 0.1, note, color=FAINT, fontsize=8, va="center")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
