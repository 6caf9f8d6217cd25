"""How time and memory follow the number of a manifest's entries."""

from dataclasses import replace

from benchmarks.cases.growth import in_proportion, upkeep
from benchmarks.checks import check_json
from benchmarks.lab import Lab, warm
from benchmarks.race import Race, Runner
from tests.support.command import STAGEIN

COUNTS = 130_000, 1_300_000


def grow_files(lab: Lab) -> Race:
    """sync and plan at 130,000 and 1,300,000 entries; then an idle sync, check and audit"""
    plans, flows, stages = [], [], []
    for count in COUNTS:
        data, entries = lab.inputs.tiny_objects(count), f"{lab.inputs.scaled(count):,} entries"
        command = [STAGEIN, "plan", warm(data), lab.work / "absent", "--json"]
        plan = Runner(f"plan, {entries}", command, writes=False)
        plans.append(replace(plan, check=lambda output: check_json(output, ok=True, warnings=[])))
        flows.append(lab.sync(data, data.source, lab.prefect.env, f"sync with Prefect, {entries}"))
        stages.append(lab.sync(data, data.source, name=f"sync, {entries}"))
    figures = [figure for pair in (stages, flows, plans) for figure in in_proportion(*pair)]
    looks, of_looks = upkeep(lab, stages[-1], lab.inputs.tiny_objects(COUNTS[0]))
    runners = [*plans, *flows, *stages, *looks]
    title = "Ten times the entries of a manifest"
    return Race(title, runners, figures + of_looks, runs=1, charted=False)
