"""Commands on data that is already staged."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.cases.entries import COUNTS
from benchmarks.cases.growth import in_proportion
from benchmarks.cases.staging import SMALL_OBJECTS, TRANSFER_MEGABYTES
from benchmarks.checks import check_json
from benchmarks.lab import Lab, evict, read_all, warm
from benchmarks.measure import measure
from benchmarks.race import Figure, Race, Runner, time_over
from tests.support.command import STAGEIN


def audit(lab: Lab) -> Race:
    """audit 4 GB, beside reading the same files from a cold cache"""
    data = lab.inputs.transfer(TRANSFER_MEGABYTES)
    dest = lab.staged(data, data.source, {})
    ours = lab.audit(dest)
    # cat's exit code is its check: it fails unless it has read every file to the end.
    peer = Runner("cat", read_all(dest), prepare=lambda: evict(dest), writes=False)
    title = f"Auditing {lab.gigabytes(TRANSFER_MEGABYTES)} from a cold cache"
    return Race(title, [ours, peer], [time_over(peer, ours, at_most=1.3)])


def idle(lab: Lab) -> Race:
    """sync with nothing to do and no server, and check, on a transfer source and 10,000 files"""
    sources = {
        "a transfer source": lab.inputs.transfer(TRANSFER_MEGABYTES),
        f"{lab.inputs.scaled(SMALL_OBJECTS):,} files": lab.inputs.objects(SMALL_OBJECTS),
    }
    limits = []
    for name, data in sources.items():
        url = lab.in_minio(data)
        dest = lab.staged(data, url, lab.minio.env)
        sync = Runner(
            f"stagein sync, {name}",
            [STAGEIN, "sync", url, dest, "--json"],
            check=lambda output: check_json(output, ok=True, staged=0, bytes_fetched=0),
            env=lab.minio.env,
            writes=False,
        )
        check = Runner(
            f"stagein check, {name}",
            [STAGEIN, "check", dest, "--json"],
            check=lambda output: check_json(output, ok=True, problems=[]),
            writes=False,
        )
        limits += [(sync, 2), (check, 0.3)]
    runners = [runner for runner, _ in limits]
    figures = [time_of(runner, limit) for runner, limit in limits]
    return Race("Nothing to do", runners, figures, runs=5, charted=False)


def grow_pack(lab: Lab) -> Race:
    """pack 130,000 and 1,300,000 files, and again: one by one and with --tar; then manifest"""
    out, cache = lab.dest, lab.work / "cache"
    env, packed_by = {"XDG_CACHE_HOME": str(cache)}, []

    def forget(command: list[object]) -> None:
        packed_by[:] = command
        lab.empty_dest()
        shutil.rmtree(cache, ignore_errors=True)

    def pack_once(command: list[object]) -> None:
        if packed_by != command:  # or else the runner before this one has done it
            forget(command)
            measure(command, env, lab.work, flush=True)

    def runners_of(count: int) -> Iterator[Runner]:
        folder = warm(lab.inputs.tiny_objects(count)) / "small"
        files = lab.inputs.scaled(count)

        def runner(name: str, command: list[object], **expected: object) -> Runner:
            check = partial(check_json, ok=True, **expected)
            return Runner(f"{name}, {files:,} files", command, partial(forget, command), check, env)

        for name, options in (("pack", []), ("pack --tar", ["--tar", "."])):
            command = [STAGEIN, "pack", folder, out, *options, "--json"]
            yield runner(name, command, **({} if options else {"objects": files}))
            again = runner(f"{name} again", command, bytes_written=0)
            yield replace(again, prepare=partial(pack_once, command))
        command = [STAGEIN, "manifest", folder, "-o", out / "manifest.json", "--json"]
        yield runner("manifest", command, files=files)

    small, large = (list(runners_of(count)) for count in COUNTS)
    figures = [one for pair in zip(small, large, strict=True) for one in in_proportion(*pair)]
    return Race("Packing ten times the files", [*small, *large], figures, runs=1, charted=False)


def time_of(runner: Runner, limit: float) -> Figure:
    label = f"Time of {runner.name}"
    return Figure(label, "s", lambda turn: turn[runner.name].seconds, at_most=limit)
