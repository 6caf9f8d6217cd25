"""Commands on data that is already staged."""

from benchmarks.cases.staging import SMALL_OBJECTS, TRANSFER_MEGABYTES
from benchmarks.checks import check_json
from benchmarks.lab import Lab, evict, read_all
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


def time_of(runner: Runner, limit: float) -> Figure:
    label = f"Time of {runner.name}"
    return Figure(label, "s", lambda turn: turn[runner.name].seconds, at_most=limit)
