"""A first stage, beside the stock tools."""

from collections.abc import Mapping
from dataclasses import replace

from benchmarks.checks import check_json, remembered_sha256
from benchmarks.lab import HERE, Lab, hashing_alone, program, warm
from benchmarks.measure import BenchmarkError
from benchmarks.race import (
    Race,
    Runner,
    memory_of,
    speed_over,
    time_added,
    time_over,
    time_over_slowest,
)
from tests.support.command import STAGEIN
from tests.support.trees import Generated, tree_of

TRANSFER_MEGABYTES = 4000
SMALL_OBJECTS = 10_000
PREFIX_OBJECTS = 200_000
S5CMD_SETTINGS = [(8, 50), (16, 32), (32, 16), (64, 8)]
"""Ranges in flight for each object, and their size in MiB."""


def bare_copy(
    lab: Lab, name: str, command: list[object], generated: Generated, env: Mapping[str, str]
) -> Runner:
    """A download that checks, joins and extracts nothing."""
    return lab.writer(name, command, tree_of(generated.source, remembered_sha256), env, besides=())


def s5cmd(lab: Lab, url: str, *options: object) -> list[object]:
    return [program("s5cmd"), "--log", "error", "cp", *options, f"{url}/*", f"{lab.dest}/"]


def rclone(lab: Lab, url: str, *options: object) -> list[object]:
    remote = ["--config", "", "--s3-provider", "Minio", "--s3-env-auth"]
    remote += ["--s3-endpoint", lab.minio.endpoint, f":s3:{url.removeprefix('s3://')}"]
    return [program("rclone"), "copy", *options, *remote, lab.dest]


def by_hand(lab: Lab, tool: str, url: str, generated: Generated, env: Mapping[str, str]) -> Runner:
    program(tool)
    command = ["bash", HERE / "by_hand.sh", tool, url, lab.dest]
    return lab.writer(f"by hand with {tool}", command, generated.expected, env)


def minio(lab: Lab) -> Race:
    """4 GB from MinIO, with and without Prefect, beside by_hand.sh, s5cmd and rclone"""
    data = lab.inputs.transfer(TRANSFER_MEGABYTES)
    url, env = lab.in_minio(data), lab.minio.env
    ours = lab.sync(data, url, env)
    flow = lab.sync(data, url, env | lab.prefect.env, "stagein with Prefect")
    hand = by_hand(lab, "s5cmd", url, data, env)
    bare = bare_copy(lab, "s5cmd cp", s5cmd(lab, url, "--concurrency", 8), data, env)
    other = bare_copy(lab, "rclone copy", rclone(lab, url), data, env)
    by_parts, by_pieces = lab.sync_by_parts(data, url, env), lab.sync_by_pieces(data, url, env)
    floors = [
        hashing_alone(data.source / "manifest.json", way) for way in ("all", "parts", "pieces")
    ]
    return Race(
        f"{lab.gigabytes(TRANSFER_MEGABYTES)} from MinIO",
        [ours, by_parts, by_pieces, flow, hand, bare, other, *floors],
        [
            time_over_slowest([bare, floors[0]], ours, at_most=1.25),
            time_over_slowest([bare, floors[1]], by_parts, at_most=1.1),
            time_over_slowest([bare, floors[2]], by_pieces, at_most=1.1),
            speed_over(hand, ours, at_least=2.7),
            time_over(bare, ours, at_most=1.6),
            time_over(other, ours),
            time_added("Time that a running Prefect server adds", ours, flow, at_most=3),
            speed_over(hand, flow, at_least=1.8),
            memory_of(flow, at_most=600),
        ],
    )


def nginx(lab: Lab) -> Race:
    """4 GB from nginx, beside by_hand.sh with aria2c"""
    data = lab.inputs.transfer(TRANSFER_MEGABYTES)
    url = lab.nginx.serve(warm(data))
    ours, hand = lab.sync(data, url), by_hand(lab, "aria2c", url, data, {})
    title = f"{lab.gigabytes(TRANSFER_MEGABYTES)} from nginx"
    return Race(title, [ours, hand], [speed_over(hand, ours, at_least=2.5)])


def slow_link(lab: Lab) -> Race:
    """4 GB at 80 ms a request and 25 MB/s a connection, beside s5cmd at its best setting"""
    data = lab.inputs.transfer(TRANSFER_MEGABYTES)
    url, env = lab.in_minio(data), lab.slow_link()
    tuned = [
        bare_copy(
            lab, f"s5cmd cp -c {n} -p {size}", s5cmd(lab, url, "-c", n, "-p", size), data, env
        )
        for n, size in S5CMD_SETTINGS
    ]
    best = min(tuned, key=lambda runner: runner.run(lab.work, lab.patience).seconds)
    ours, by_pieces = lab.sync(data, url, env), lab.sync_by_pieces(data, url, env)
    floor = hashing_alone(data.source / "manifest.json", "pieces")
    title = f"{lab.gigabytes(TRANSFER_MEGABYTES)} at 80 ms a request, 25 MB/s a connection"
    figures = [time_over_slowest([best, floor], by_pieces, at_most=1.1), time_over(best, ours)]
    return Race(title, [ours, by_pieces, best, floor], figures)


def objects(lab: Lab) -> Race:
    """10,000 small objects from MinIO through the flow, beside rclone"""
    data = lab.inputs.objects(SMALL_OBJECTS)
    url, env = lab.in_minio(data), lab.minio.env
    ours = lab.sync(data, url, env | lab.prefect.env, "stagein with Prefect")
    command = rclone(lab, url, "--transfers", 32)
    peer = bare_copy(lab, "rclone copy --transfers 32", command, data, env)
    title = f"{lab.inputs.scaled(SMALL_OBJECTS):,} small objects from MinIO"
    return Race(title, [ours, peer], [time_over(peer, ours, at_most=1.2)])


def prefix(lab: Lab) -> Race:
    """200,000 small objects with no manifest from MinIO through the flow, beside rclone"""
    data = lab.inputs.objects(PREFIX_OBJECTS)
    url, env = f"{lab.in_minio(data)}/small", lab.minio.env
    expected = {path.removeprefix("small/"): sha256 for path, sha256 in data.expected.items()}
    command = [STAGEIN, "sync", "--no-manifest", url, lab.dest]
    ours = lab.writer("stagein with Prefect", command, expected, env | lab.prefect.env, ())
    command = rclone(lab, url, "--transfers", 32)
    peer = lab.writer("rclone copy --transfers 32", command, expected, env, ())
    title = f"A prefix of {lab.inputs.scaled(PREFIX_OBJECTS):,} small objects, with no manifest"
    return Race(title, [ours, peer], [time_over(peer, ours, at_most=1.5), memory_of(ours)])


def embedded(lab: Lab) -> Race:
    """what the embedded Prefect server adds to a small stage, after its first start"""
    data = lab.inputs.transfer(20)
    plain = lab.sync(data, warm(data))
    env = {"STAGEIN_HOME": str(lab.work / "home")}
    command = [STAGEIN, "sync", data.source, lab.dest, "--json"]
    flow = lab.writer("stagein with the embedded server", command, data.expected, env, ())

    def check(output: str) -> None:
        flow.check(output)
        if not check_json(output, ok=True)["flow_run_id"]:
            raise BenchmarkError("it did not run as a flow")

    ours = replace(flow, check=check)
    ours.run(lab.work, lab.patience)
    added = time_added("Time that the embedded server adds", plain, ours, at_most=8)
    return Race("The embedded server", [plain, ours], [added], charted=False)
