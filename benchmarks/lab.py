"""What a case works with: inputs, servers that start on first use, and a place to write."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from benchmarks.checks import check_catalog, check_json, check_tree
from benchmarks.inputs import Inputs, with_piece_list
from benchmarks.measure import BenchmarkError, measure
from benchmarks.race import Runner
from stagein.destination.durable import remove_tree
from tests.support import servers
from tests.support.command import STAGEIN, find
from tests.support.trees import Generated, entries_of

HERE = Path(__file__).parent


def program(name: str) -> str:
    if path := find(name):
        return path
    raise BenchmarkError(f"{name} is not on PATH")


def loaders(*args: object) -> list[object]:
    if python := os.environ.get("STAGEIN_LOADERS_PYTHON"):
        return ["env", "-C", HERE.parent, python, "-m", "benchmarks.loaders", *args]
    raise BenchmarkError("the loaders are not installed: run `make loaders`")


def hashing_alone(manifest: Path, verify: str = "all") -> Runner:
    command = [sys.executable, HERE / "hashing.py", manifest, verify]
    name = "its hashes alone" if verify == "all" else f"the hashes of {verify} alone"
    return Runner(name, command, writes=False)


def loader_start_up(output: str) -> float:
    return json.loads(output)["start_up"]


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache."""
    os.sync()
    for _, entry in entries_of(folder):
        if entry.is_file(follow_symlinks=False):
            with open(entry, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_all(folder: Path) -> list[object]:
    """A command that reads every file of the data, and keeps nothing."""
    script = 'find "$0" -name .stagein -prune -o -type f -exec cat {} + >/dev/null'
    return ["sh", "-c", script, folder]


def warm(generated: Generated) -> Path:
    """The source's folder, read once so that the first runner does not pay for it."""
    subprocess.run(read_all(generated.source), check=True)
    return generated.source


class Lab(contextlib.ExitStack):
    """One for each case. On exit it stops its servers and deletes what the runners wrote."""

    def __init__(self, scratch: Path, scale: float) -> None:
        super().__init__()
        self.scratch = scratch
        self.inputs = Inputs(scratch / "inputs", scale)
        self.patience = 3 * min(1, scale)
        self.work = scratch / "work"
        self.dest = self.work / "dest"
        remove_tree(self.work, ignore_errors=True)
        self.work.mkdir(parents=True)
        self.callback(remove_tree, self.work)

    @cached_property
    def minio(self) -> servers.S3:
        program("minio")
        return self.enter_context(servers.s3_server(self.scratch / "minio"))

    @cached_property
    def nginx(self) -> servers.Nginx:
        program("nginx")
        return self.enter_context(servers.nginx_server(self.work / "nginx"))

    @cached_property
    def prefect(self) -> servers.PrefectServer:
        return self.enter_context(servers.prefect_server(self.scratch / "prefect"))

    def gigabytes(self, megabytes: int) -> str:
        return f"{self.inputs.scaled(megabytes) / 1000:g} GB"

    def slow_link(self) -> dict[str, str]:
        """The environment that reaches MinIO through the proxy."""
        port = servers.free_port()
        endpoint = f"http://127.0.0.1:{port}"
        command = [sys.executable, HERE / "proxy.py", port, self.minio.endpoint.rpartition(":")[2]]
        health = f"{endpoint}/minio/health/live"
        self.enter_context(servers.running(command, health, self.work / "proxy.log"))
        return self.minio.env | {"AWS_ENDPOINT_URL": endpoint, "S3_ENDPOINT_URL": endpoint}

    def over_https(self, folder: Path) -> tuple[str, dict[str, str]]:
        """The folder's URL at an nginx with TLS, and the environment that trusts it."""
        program("nginx")
        certificate, key = servers.self_signed(self.work)
        address = f"127.0.0.1:{servers.free_port()}"
        tls = f'listen {address} ssl; ssl_certificate "{certificate}"; ssl_certificate_key "{key}";'
        nginx = self.enter_context(servers.nginx_server(self.work / "nginx-tls", tls))
        url = replace(nginx, url=f"https://{address}").serve(folder)
        return url, {"REQUESTS_CA_BUNDLE": str(certificate)}

    def in_minio(self, generated: Generated) -> str:
        """The source's URL. It is uploaded the first time only."""
        url = f"s3://{self.minio.bucket}/{generated.root.name}"
        uploaded = self.scratch / "minio" / f"{generated.root.name}.uploaded"
        if not uploaded.exists():
            print(f"  uploading {url}", flush=True)
            command = [program("s5cmd"), "--numworkers", 8, "cp", f"{generated.source}/", f"{url}/"]
            measure(command, self.minio.env, self.work, flush=True)
            uploaded.touch()
        return url

    def staged(self, generated: Generated, source: object, env: Mapping[str, str]) -> Path:
        """A destination that is ready before the race begins."""
        dest = self.work / f"staged-{generated.root.name}"
        measure([STAGEIN, "sync", source, dest, "--no-prefect"], env, self.work, flush=True)
        check_tree(dest, generated.expected)
        return dest

    def empty_dest(self) -> None:
        remove_tree(self.dest, ignore_errors=True)
        self.dest.mkdir()

    def writer(
        self,
        name: str,
        command: Sequence[object],
        expected: Mapping[str, str],
        env: Mapping[str, str] | None = None,
        besides: Collection[str] = ("manifest.json",),
    ) -> Runner:
        """A command that must leave `expected` in an empty `dest`."""

        def check(_output: str) -> None:
            check_tree(self.dest, expected, besides)

        return Runner(name, command, self.empty_dest, check, env or {})

    def sync(
        self,
        generated: Generated,
        source: object,
        env: Mapping[str, str] | None = None,
        name: str = "stagein",
        besides: Collection[str] = (),
        options: Sequence[object] = (),
    ) -> Runner:
        """A first stage: through the flow if `env` names a Prefect server."""
        through_flow = "PREFECT_API_URL" in (env or {})
        command = [STAGEIN, "sync", source, self.dest, "--json", *options]
        command += [] if through_flow else ["--no-prefect"]
        runner = self.writer(name, command, generated.expected, env, besides)

        def check(output: str) -> None:
            result = check_json(output, ok=True, cached=0)
            if through_flow and not result["flow_run_id"]:
                raise BenchmarkError("it did not run as a flow")
            runner.check(output)

        return replace(runner, check=check)

    def sync_by_parts(
        self, generated: Generated, source: object, env: Mapping[str, str] | None = None
    ) -> Runner:
        return self.sync(generated, source, env, "stagein by parts", (), ["--verify", "parts"])

    def sync_by_pieces(
        self, generated: Generated, source: object, env: Mapping[str, str] | None = None
    ) -> Runner:
        manifest, name = with_piece_list(generated), "stagein by pieces"
        return self.sync(generated, manifest, env, name, (), ["--from", source])

    def index(self, generated: Generated, samples: int) -> Runner:
        """`index` on links to the source's shards, with no earlier index or catalog."""

        def prepare() -> None:
            self.empty_dest()
            for name, entry in entries_of(generated.source):
                if name != "manifest.json":
                    os.link(entry, self.dest / name)

        def check(output: str) -> None:
            check_json(output, ok=True, samples=samples)
            check_catalog(self.dest, samples)

        warm(generated)
        return Runner("stagein index", [STAGEIN, "index", self.dest, "--json"], prepare, check)

    def audit(self, dest: Path, *options: str) -> Runner:
        def check(output: str) -> None:
            check_json(output, ok=True, problems=[])

        command = [STAGEIN, "audit", dest, *options, "--no-prefect", "--json"]
        name = " ".join(["stagein audit", *options])
        return Runner(name, command, lambda: evict(dest), check, writes=False)
