"""One download for the whole fleet: real nodes that feed each other, and the server under load."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.checks import check_json, check_tree
from benchmarks.fleet.simulation import simulate
from benchmarks.lab import Lab, program
from benchmarks.measure import BenchmarkError, measure, settle
from benchmarks.race import Figure
from stagein.fleet.request import POLL_SECONDS
from tests.fleet.rig import Fleet, until
from tests.fleet.sharing import TOKEN, SharingFleet, size_of
from tests.support.command import STAGEIN
from tests.support.trees import CHECKOUT, Generated

RATE, MDS_RATE = 5_000_000, 2_000_000  # of the origin and of each peer
MEGABYTES, MDS_MEGABYTES = 400, 1100  # the shards are 400 MB when compressed
REAL_NODES, STAND_INS, SIMULATED_NODES = 16, 200, 1000
REAL_SIZE = 89_600_000_000  # of the data set that the transfer source is shaped after
PATIENCE_SECONDS = 900


@dataclass(frozen=True)
class Scenario:
    """Stands in for a race, where the figures come from one long run."""

    title: str
    figures: Callable[[], Iterator[Figure]]

    def run(self, folder: Path, patience: float, runs: int | None) -> dict[str, Any]:
        figures = [figure.over([{}]) for figure in self.figures()]
        return {"title": self.title, "charted": False, "runners": {}, "figures": figures}


def figure(label: str, value: float, unit: str, **target: float) -> Figure:
    print(f"  {value:9.2f} {unit:5} {label}", flush=True)
    return Figure(label, unit, lambda _: value, **target)


def start_server(lab: Lab) -> Fleet:
    for name in ("initdb", "docker-compose"):
        program(name)
    fleet = Fleet(lab.work, None, lab)
    fleet.start_server()
    # The server and the origin stand for machines of their own. Where Linux shares the cores by
    # session, as between the nodes' runs, a nice value counts only within one.
    fleet.niceness = 10
    for process in (psutil.Process(), *psutil.Process().children()):
        with suppress(OSError):
            Path(f"/proc/{process.pid}/autogroup").write_text("-15")
    return fleet


def peers(lab: Lab) -> Scenario:
    """sixteen real nodes that feed each other: together, with faults, and a day later"""
    sources = {
        "mds": lab.inputs.shards("mds", MDS_MEGABYTES),
        "transfer": lab.inputs.transfer(MEGABYTES),
    }
    return real_nodes(lab, sources, RATE, has_faults=True)


def peers_mds(lab: Lab) -> Scenario:
    """the same for MDS alone, at a rate at which two cores can decompress for sixteen nodes"""
    return real_nodes(lab, {"mds": lab.inputs.shards("mds", MDS_MEGABYTES)}, MDS_RATE)


def real_nodes(
    lab: Lab, sources: dict[str, Generated], rate: int, has_faults: bool = False
) -> Scenario:
    nodes = [f"gpu-{number:02d}" for number in range(max(4, lab.inputs.scaled(REAL_NODES)))]

    def figures() -> Iterator[Figure]:
        sharing = SharingFleet(start_server(lab), lab, list(sources), rate)
        sharing.start("alone", port=None)
        for node in nodes:
            sharing.start(node)
        sharing.await_ready(["alone", *nodes], PATIENCE_SECONDS)
        for name, generated in sources.items():
            yield from together(lab, sharing, nodes, name, generated)
        if has_faults:
            yield from with_faults(sharing, nodes, sources)

    title = f"{len(nodes)} real nodes; the origin and each peer send {rate / 1e6:g} MB/s"
    return Scenario(title, figures)


def check_nodes(fleet: Fleet, nodes: Sequence[str], dataset: str, generated: Generated) -> None:
    for node in nodes:
        check_tree(fleet.folder / node / dataset, generated.expected, ["index.json"])


def cpu_seconds() -> float:
    """Of this process and all that it has started."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def together(
    lab: Lab, sharing: SharingFleet, nodes: list[str], name: str, generated: Generated
) -> Iterator[Figure]:
    """One node that does not share, then all that do. Each is timed as `fleet sync` takes."""
    fleet, size = sharing.fleet, size_of(generated)

    def sync(chosen: Sequence[str]) -> tuple[float, float]:
        settle(lab.patience)
        sharing.publish(name, generated)
        command = [STAGEIN, "fleet", "sync", "--node", ",".join(chosen), "--dataset", name]
        began = time.time()
        return began, measure(command, fleet.env, lab.work, flush=False)[0].seconds

    clock = time.time() - time.monotonic()
    began, alone = sync(["alone"])
    first_request = clock + sharing.origin.data_requests()[0].at - began
    after_last_byte = alone - first_request - size / sharing.rate
    check_nodes(fleet, ["alone"], name, generated)
    yield figure(f"{name}, {size / 1e6:.0f} MB: one node", alone, "s")

    used_before = cpu_seconds()
    began, seconds = sync(nodes)
    busy = 100 * (cpu_seconds() - used_before) / seconds / len(os.sched_getaffinity(0))
    check_nodes(fleet, nodes, name, generated)
    yield figure(f"{name}: all nodes", seconds, "s")
    yield figure(f"{name}: time of all over one", seconds / alone, "×", at_most=2)
    served = sharing.origin.data_bytes / size
    for node in nodes if served > 1 else ():  # who turned to the origin, and why
        print(f"  {node}:\n{fleet.log(node)}")
    yield figure(f"{name}: the origin's bytes over the data", served, "×", at_most=1.1)
    yield figure(f"{name}: the cores' load", busy, "%")
    joined_at = [posted - began for posted in sharing.offers(name, began).values()]
    yield figure(f"{name}: until the last node has started its run", max(joined_at), "s")
    simulated = simulate(joined_at, size, sharing.rate).seconds + after_last_byte
    yield figure(f"{name}: simulated time of all over measured", simulated / seconds, "×")


def with_faults(
    sharing: SharingFleet, nodes: list[str], sources: dict[str, Generated]
) -> Iterator[Figure]:
    fleet, transfer = sharing.fleet, sources["transfer"]
    fleet.stop("alone")
    fleet.stop(nodes[1])
    sharing.start_rotten(nodes[1])
    until(lambda: nodes[1] in sharing.offers("transfer"))
    for node in nodes:
        shutil.rmtree(fleet.folder / node / "transfer")
    until(lambda: not sharing.offers("transfer"))
    havoc = sharing.wreak_havoc("transfer", transfer, nodes, PATIENCE_SECONDS)
    check_nodes(fleet, havoc.survivors, "transfer", transfer)
    if not havoc.rotted_replies:
        raise BenchmarkError("the rotted byte was never served")
    served = sharing.origin.data_bytes / size_of(transfer)
    label = "Two kills and a rotted byte"
    yield figure(f"{label}: the origin's bytes over the data", served, "×", at_most=1.5)
    yield figure(
        f"{label}: until another is at the origin", havoc.takeover_seconds, "s", at_most=30
    )

    sharing.let_a_day_pass(havoc.survivors[-2:], havoc.survivors[:-2])
    sharing.start("late")
    sharing.await_ready(["late"], PATIENCE_SECONDS)
    for name, generated in sources.items():
        check_nodes(fleet, ["late"], name, generated)
    label = "A node that joins a day later: data from the origin"
    yield figure(label, sharing.origin.data_bytes, "bytes", at_most=0)


def tracker(lab: Lab) -> Scenario:
    """200 stand-in nodes at a server on PostgreSQL, and a simulation of 1,000 nodes"""

    def figures() -> Iterator[Figure]:
        yield from stand_ins(lab, start_server(lab), max(2, lab.inputs.scaled(STAND_INS)))
        yield from simulated()

    return Scenario("The server with many nodes, and a simulated fleet", figures)


def stand_ins(lab: Lab, fleet: Fleet, count: int) -> Iterator[Figure]:
    command = [sys.executable, "-m", "benchmarks.fleet.stand_ins", str(count), str(REAL_SIZE)]
    env = {**os.environ, **fleet.env, "STAGEIN_SHARE_TOKEN": TOKEN}
    env["STAGEIN_HOME"] = str(lab.work / "stand-ins")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, cwd=CHECKOUT, **pipes) as process:
        if not (line := process.stdout.readline()):
            raise BenchmarkError("the stand-in nodes failed")
        status = [STAGEIN, "fleet", "status", "--json"]
        listing, output = measure(status, fleet.env, lab.work, flush=False)
    if len(check_json(output, ok=True)["nodes"]) != count:
        raise BenchmarkError("`fleet status` left out some nodes")
    assigned, label = json.loads(line), f"{count} stand-in nodes"
    yield figure(f"{label}: all ask at once and are assigned", assigned["seconds"], "s")
    yield figure(f"{label}: `fleet status` lists them", listing.seconds, "s")
    yield figure(f"{label}: both", assigned["seconds"] + listing.seconds, "s", at_most=10)
    yield figure(f"{label}: sent to the origin", assigned["at_origin"], "nodes", at_most=1)
    yield figure(f"{label}: most children of one", assigned["most_children"], "nodes", at_most=2)


def simulated() -> Iterator[Figure]:
    """The nodes join evenly over the time between two of a node's requests for runs."""
    joined_at = [POLL_SECONDS * rank / SIMULATED_NODES for rank in range(SIMULATED_NODES)]
    for size, rate in ((REAL_SIZE, 125e6), (REAL_SIZE, 1250e6), (MEGABYTES * 10**6, RATE)):
        one, many = simulate([0], size, rate), simulate(joined_at, size, rate)
        label = f"Simulated, {SIMULATED_NODES:,} nodes, {size / 1e9:g} GB at {rate / 1e6:g} MB/s"
        yield figure(f"{label}: time", many.seconds, "s")
        yield figure(f"{label}: time over one node", many.seconds / one.seconds, "×", at_most=2)
        served = many.origin_bytes / size
        yield figure(f"{label}: the origin's bytes over the data", served, "×", at_most=1.1)
