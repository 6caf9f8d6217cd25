"""Which stages gain from more cores, and where the GIL would end that."""

import os
import shlex
from dataclasses import replace

from benchmarks.cases.growth import counted
from benchmarks.cases.shards import MDS_MEGABYTES, index_tars, stage_mds
from benchmarks.cases.staging import SMALL_OBJECTS, TRANSFER_MEGABYTES
from benchmarks.lab import Lab, program, warm
from benchmarks.measure import BenchmarkError
from benchmarks.race import Figure, Race, Runner, time_ratio
from tests.support.command import WITH_CHILDREN

MEMBERS = 100_000
SAMPLES_A_SECOND = 100


def cores(lab: Lab) -> Race:
    """each stage on one core and on two, from a folder unless it names a protocol"""
    cpus = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))]
    if len(cpus) < 2:
        raise BenchmarkError("it needs two cores")
    transfer = lab.inputs.transfer(2000)
    stages = {
        "a transfer source": lab.sync(transfer, warm(transfer)),
        "the same by parts": lab.sync_by_parts(transfer, transfer.source),
        "the same by pieces": lab.sync_by_pieces(transfer, transfer.source),
        "the same by pieces, over HTTP": lab.sync_by_pieces(
            transfer, lab.nginx.serve(transfer.source)
        ),
        "the same by pieces, over HTTPS": lab.sync_by_pieces(
            transfer, *lab.over_https(transfer.source)
        ),
        "small files": counted(lab, lab.inputs.objects, SMALL_OBJECTS, "files"),
        "a tarball of small files": counted(lab, lab.inputs.tarball, MEMBERS, "members"),
        "MDS": stage_mds(lab),
        "index": index_tars(lab),
        "audit": lab.audit(lab.staged(transfer, transfer.source, {})),
    }
    runners, figures = [], []
    for stage, runner in stages.items():
        one, two = (
            replace(
                runner,
                name=f"{stage}, {name}",
                command=[program("taskset"), "-c", ",".join(cpus[:count]), *runner.command],
            )
            for count, name in ((1, "one core"), (2, "two cores"))
        )
        runners += [one, two]
        figures.append(time_ratio(f"Speed on two cores over one: {stage}", one, two))
    return Race("From one core to two", runners, figures, runs=1, charted=False)


def lock(lab: Lab) -> Race:
    """the rate at which each stage would keep the run's interpreter lock busy, by py-spy"""
    transfer, objects = lab.inputs.transfer(TRANSFER_MEGABYTES), lab.inputs.objects(SMALL_OBJECTS)
    plain, secure = lab.nginx.serve(warm(transfer)), lab.over_https(transfer.source)
    small = lab.in_minio(objects), lab.minio.env
    stages = [
        (lab.sync(transfer, plain, name="large items over HTTP"), TRANSFER_MEGABYTES, "MB/s"),
        (lab.sync(transfer, *secure, name="large items over HTTPS"), TRANSFER_MEGABYTES, "MB/s"),
        (replace(stage_mds(lab), name="MDS"), MDS_MEGABYTES, "MB/s"),
        (lab.sync(objects, *small, name="small objects"), SMALL_OBJECTS, "objects/s"),
        (
            replace(
                counted(lab, lab.inputs.tarball, MEMBERS, "members"),
                name="a tarball of small files",
            ),
            MEMBERS,
            "members/s",
        ),
    ]
    runners, figures = zip(*(sampled(lab, *stage) for stage in stages), strict=True)
    return Race("The GIL", runners, figures, runs=1, charted=False)


def sampled(lab: Lab, runner: Runner, amount: int, unit: str) -> tuple[Runner, Figure]:
    """The work, over the time for which the first process held its lock, less imports."""
    samples = lab.work / "samples.txt"
    py_spy = shlex.quote(program("py-spy"))
    record = f"{py_spy} record --gil --nonblocking --format raw -r {SAMPLES_A_SECOND}"
    spy = ["sh", "-c", f'"$@" & sleep 0.3; {record} -o "$0" --pid $! >&2; wait $!', samples]
    rates = []

    def check(output: str) -> None:
        runner.check(output)
        stacks = [line for line in samples.read_text().splitlines() if "importlib" not in line]
        samples.unlink()
        held = max(1, sum(int(line.rpartition(" ")[2]) for line in stacks)) / SAMPLES_A_SECOND
        rates.append(lab.inputs.scaled(amount) / held)

    figure = Figure(f"Most that the lock allows: {runner.name}", unit, lambda _: rates.pop(0))
    env = dict([WITH_CHILDREN], **runner.env)  # as on a node with more cores
    return replace(runner, command=[*spy, *runner.command], check=check, env=env), figure
