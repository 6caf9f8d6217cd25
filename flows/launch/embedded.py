"""The server for those who have none: one for each user of a node, shared by their commands.

Three locks, which the kernel frees however a process ends:

    door.lock    held by a command while it finds the server or starts one (released commands
                 take it by this name)
    server.lock  held by the server, so that only one process opens or migrates the database
    users.lock   shared by the commands; the server ends when it can have it alone
"""

import fcntl
import json
import os
import secrets
import socket
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

from stagein.runtime.cancellation import poll, raise_if_cancelled
from stagein.runtime.threads import spawn

_ADDRESS_FORMAT = 1
_START_SECONDS = 180.0
_EXIT_SECONDS = 0.5


class ServerUnusable(Exception):
    """The flow's body has not run, and never will."""


@dataclass(frozen=True)
class Embedded:
    url: str
    auth: str = field(repr=False)
    log: Path


def home() -> Path:
    """Its folder. Not under ~, which clusters share over NFS, where SQLite is unsafe."""
    if chosen := os.environ.get("STAGEIN_HOME"):
        return Path(chosen).expanduser().absolute()
    lasting = "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(lasting, f"stagein-{os.getuid()}")


@contextmanager
def embedded_server() -> Iterator[Embedded]:
    """Joins the server, or starts it. It yields at once, and `await_start` does the waiting."""
    with ExitStack() as stack:
        try:
            server = _join(_private(_private_home() / "prefect"), stack)
        except (OSError, ValueError) as error:
            raise ServerUnusable(f"{error}; set STAGEIN_HOME to a local folder") from None
        with _past_any_proxy(server.url):
            yield server


def await_start(server: Embedded) -> None:
    """Waits for a first answer. The socket listens from the start, so one request is enough."""
    address = urlsplit(server.url)
    deadline = time.monotonic() + _START_SECONDS
    with (
        suppress(OSError),
        socket.create_connection((address.hostname, address.port or 0)) as probe,
    ):
        probe.settimeout(0.1)
        probe.sendall(b"GET /api/health HTTP/1.0\r\n\r\n")
        while time.monotonic() < deadline:
            raise_if_cancelled()
            with suppress(TimeoutError):
                if probe.recv(1024):
                    return
                break
    raise ServerUnusable(f"it did not start; see {server.log}")


def _join(folder: Path, stack: ExitStack) -> Embedded:
    users = stack.enter_context((folder / "users.lock").open("ab"))
    with (
        (folder / "door.lock").open("ab") as starting,
        (folder / "server.lock").open("ab") as server_lock,
    ):
        _wait_for(starting, fcntl.LOCK_EX)
        _wait_for(users, fcntl.LOCK_SH)  # a server that is ending has it
        if _take(server_lock, fcntl.LOCK_EX):
            ended = spawn(_start(folder, server_lock).wait)
            stack.callback(wait, [ended], _EXIT_SECONDS)  # other commands may still be using it
            stack.callback(users.close)
        address = json.loads((folder / "address.json").read_text())
    return Embedded(address["url"], address["auth"], folder / "server.log")


@contextmanager
def _past_any_proxy(url: str) -> Iterator[None]:
    """Exempts `url` from http_proxy, to which Prefect's clients would hand the password."""
    before = os.environ.get("no_proxy")
    exempt = os.environ.get("NO_PROXY", "") if before is None else before
    if exempt != "*":
        os.environ["no_proxy"] = ",".join(filter(None, (exempt, urlsplit(url).netloc)))
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("no_proxy", None)
        else:
            os.environ["no_proxy"] = before


def _private_home() -> Path:
    folder = home()
    if os.environ.get("STAGEIN_HOME"):
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    return _private(folder)


def _private(folder: Path) -> Path:
    """Makes sure that the folder is this user's alone, since it holds the password."""
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise PermissionError(f"{folder} is not a folder of yours")
    folder.chmod(0o700)
    return folder


def _take(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _wait_for(file: BinaryIO, kind: int) -> None:
    if not any(_take(file, kind) for _ in poll(0.05, 30)):
        raise TimeoutError(f"another process keeps {file.name} locked")


def _start(folder: Path, server_lock: BinaryIO) -> subprocess.Popen[bytes]:
    """Starts the server. It inherits its lock and socket, so nobody can take them between."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        auth = f"stagein:{secrets.token_urlsafe(24)}"
        address = {"format": _ADDRESS_FORMAT, "url": url, "auth": auth}
        (folder / "address.json").write_text(json.dumps(address))
        inherited = listener.fileno(), server_lock.fileno()
        own = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        with (folder / "server.log").open("wb") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "stagein.flows.launch.embedded_main", *map(str, inherited)],
                cwd=folder,  # away from any .env or prefect.toml
                env=own | _settings(folder, auth),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=inherited,
                start_new_session=True,  # Ctrl-C is for one command, not for all
            )


def _settings(folder: Path, auth: str) -> dict[str, str]:
    return {
        "DO_NOT_TRACK": "1",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_API_AUTH_STRING": auth,
        "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "0.2",
        "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
    }
