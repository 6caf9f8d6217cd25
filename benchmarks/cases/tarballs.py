"""Tarballs of many small files: a first stage, an update, and ten times the members."""

from dataclasses import replace

from benchmarks.cases.entries import COUNTS
from benchmarks.cases.growth import in_proportion, upkeep
from benchmarks.lab import Lab, program, warm
from benchmarks.measure import measure
from benchmarks.race import Race, Runner, time_over
from tests.support.trees import Generated

MEMBERS = 200_000


def tarball(lab: Lab) -> Race:
    """a tarball of 200,000 small files beside GNU tar, and its update beside its first stage"""
    data = lab.inputs.tarball(MEMBERS)
    ours = lab.sync(data, warm(data))

    def untar(name: str, generated: Generated) -> Runner:
        command = [program("tar"), "-xf", generated.source / "small.tar", "-C", lab.dest]
        return lab.writer(name, command, generated.expected)

    def after(first: Runner, then: Runner) -> Runner:
        def prepare() -> None:
            first.prepare()
            measure(first.command, {}, lab.work, flush=True)

        return replace(then, prepare=prepare)

    tar, updates = untar("tar -x", data), []
    for every, name in ((100, "one file in 100"), (1, "every file")):
        later = lab.inputs.tarball(MEMBERS, changed_every=every)
        update = lab.sync(later, warm(later), name=f"an update of {name}")
        updates.append(after(ours, update))
    tar_again = after(tar, untar("tar -x over the old files", later))
    figures = [time_over(tar, ours, at_most=1.3)]
    figures += [time_over(ours, update, at_most=1.5) for update in updates]
    figures += [time_over(tar_again, updates[-1])]
    title = f"A tarball of {lab.inputs.scaled(MEMBERS):,} small files"
    return Race(title, [ours, tar, *updates, tar_again], figures)


def grow_members(lab: Lab) -> Race:
    """sync 130,000 and 1,300,000 members named *.bin; then an idle sync, check and audit"""
    tarballs = [lab.inputs.tarball(count, ending="bin") for count in COUNTS]
    small, large = (
        lab.sync(data, warm(data), name=f"sync, {lab.inputs.scaled(count):,} members")
        for count, data in zip(COUNTS, tarballs, strict=True)
    )
    looks, of_looks = upkeep(lab, large, tarballs[0])
    figures = in_proportion(small, large) + of_looks
    title = "Ten times the members of a tarball"
    return Race(title, [small, large, *looks], figures, runs=1, charted=False)
