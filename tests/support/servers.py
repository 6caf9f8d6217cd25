"""Real servers on loopback, as context managers. Each keeps its files in the folder it is given."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.support.command import find
from tests.support.trees import entries_of

NO_TELEMETRY = {"DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
ACCESS_KEY, SECRET_KEY = "stagein-test", "stagein-test-secret"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def self_signed(folder: Path) -> tuple[Path, Path]:
    """A certificate for loopback, and its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*words.split(), *files], check=True, capture_output=True)
    return certificate, key


def answers(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(url, timeout=2).close()
    except urllib.error.HTTPError as error:
        error.close()
        return False
    except OSError:
        return False
    return True


@contextlib.contextmanager
def running(
    command: Sequence[object],
    health: str | Callable[[], object],
    log: Path,
    env: Mapping[str, str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a server in a process group of its own, from when `health` answers or is true."""
    is_up = health if callable(health) else partial(answers, health)
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        deadline = time.monotonic() + 240
        while not is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.05)
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


class S3:
    """A client of the test server. Objects are named by their `s3://` URL."""

    bucket = "stagein"

    def __init__(self, endpoint: str, is_minio: bool) -> None:
        import boto3  # slow to import, and most tests have no use for it

        self.endpoint, self.is_minio = endpoint, is_minio
        self.client = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
            "s3", endpoint_url=endpoint
        )
        self._prefixes = (f"source-{number}" for number in itertools.count())
        with contextlib.suppress(self.client.exceptions.BucketAlreadyOwnedByYou):
            self.client.create_bucket(Bucket=self.bucket)

    @property
    def env(self) -> dict[str, str]:
        """What a client needs to reach this server."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_REGION": "us-east-1",
            "S3_ENDPOINT_URL": self.endpoint,
        }

    def new_url(self) -> str:
        """A prefix that holds nothing yet."""
        return f"s3://{self.bucket}/{next(self._prefixes)}"

    def upload(self, folder: Path, url: str | None = None) -> str:
        """Copy a folder to `url`, or to a new prefix, and return that URL."""
        url = url or self.new_url()
        names = [name for name, entry in entries_of(folder) if entry.is_file()]

        def copy(name: str) -> None:
            self.put(f"{url}/{name}", Path(folder, name).read_bytes())

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(copy, names))
        return url

    def put(self, url: str, content: bytes, **options: str) -> None:
        self.client.put_object(**self._address(url), Body=content, **options)

    def get(self, url: str) -> bytes:
        return self.client.get_object(**self._address(url))["Body"].read()

    def delete(self, url: str) -> None:
        self.client.delete_object(**self._address(url))

    @staticmethod
    def _address(url: str) -> dict[str, str]:
        bucket, _, key = url.removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": key}


@contextlib.contextmanager
def s3_server(folder: Path) -> Iterator[S3]:
    """MinIO where it is installed, and moto's server otherwise."""
    address = f"127.0.0.1:{free_port()}"
    if minio := find("minio"):
        command = [minio, "server", folder / "data", "--quiet", "--address", address]
        command += ["--certs-dir", folder / "certs"]
        health = "/minio/health/cluster"
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1"]
        command += ["-p", address.partition(":")[2]]
        health = "/moto-api/data.json"
    env = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CI_CD": "1",
        "MINIO_SCANNER_SPEED": "slowest",
    }
    with running(command, f"http://{address}{health}", folder / "server.log", env):
        s3 = S3(f"http://{address}", is_minio=minio is not None)
        with contextlib.closing(s3.client):
            yield s3


@dataclass(frozen=True)
class Nginx:
    url: str
    root: Path
    access_log: Path

    def serve(self, folder: Path) -> str:
        """The URL of a folder. Later changes to the folder show there."""
        name = f"source-{len(os.listdir(self.root))}"
        (self.root / name).symlink_to(Path(folder).resolve())
        return f"{self.url}/{name}"


@contextlib.contextmanager
def nginx_server(folder: Path, locations: str = "") -> Iterator[Nginx]:
    """`locations` is more configuration for the server block."""
    port = free_port()
    nginx = Nginx(f"http://127.0.0.1:{port}", folder / "root", folder / "access.log")
    nginx.root.mkdir(parents=True)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    # One process, so that it reads files as the user who started it, root included.
    (folder / "nginx.conf").write_text(f"""
        daemon off;
        master_process off;
        pid "{folder}/nginx.pid";
        events {{ worker_connections 1000; }}
        http {{
            {" ".join(f'{kind}_temp_path "{folder}/temp";' for kind in kinds)}
            access_log "{nginx.access_log}";
            sendfile on;
            server {{
                listen 127.0.0.1:{port};
                root "{nginx.root}";
                location = /health {{ access_log off; return 200; }}
                {locations}
            }}
        }}
    """)
    command = [find("nginx"), "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf"]
    with running(command, f"{nginx.url}/health", folder / "server.log"):
        yield nginx


@dataclass(frozen=True)
class PrefectServer:
    url: str
    process: subprocess.Popen[bytes]

    @property
    def api_url(self) -> str:
        return f"{self.url}/api"

    @property
    def env(self) -> dict[str, str]:
        """What a client needs to reach this server."""
        return {"PREFECT_API_URL": self.api_url}


@contextlib.contextmanager
def prefect_server(
    home: Path, env: Mapping[str, str] | None = None, port: int | None = None
) -> Iterator[PrefectServer]:
    """`env` holds more settings, such as a database's URL or a password."""
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "prefect", "server", "start"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    settings = NO_TELEMETRY | {
        "PREFECT_HOME": str(home),
        "PREFECT_API_URL": f"{url}/api",
        "PREFECT_SERVER_UI_ENABLED": "false",
        **(env or {}),
    }
    with running(command, f"{url}/api/health", home / "server.log", settings) as process:
        yield PrefectServer(url, process)
