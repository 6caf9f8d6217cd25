"""Starts a Prefect server and three nodes on loopback, and runs until Ctrl-C."""

import argparse
import os
import random
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

NODES = ("node-1", "node-2", "node-3")
DATASETS = {"tokens": 6, "images": 3}  # with their numbers of files
_STAGEIN = (sys.executable, "-m", "stagein")
_READY_WITHIN_SECONDS = 300
_GUIDE = """
Prefect UI   {url}
Password     {auth}

Under Deployments, run stage/node-1 after deleting a file in {folder}/node-1/tokens.
Or, in another terminal:

  export PREFECT_API_URL={url}/api PREFECT_API_AUTH_STRING={auth}
  stagein fleet audit --report fleet.html
  kill {pid}    # stops node-3, which the fleet calls offline after 30 s

Ctrl-C stops everything and removes {folder}."""


class Demo:
    def __init__(self, folder: Path, port: int, stack: ExitStack) -> None:
        self._folder, self._port, self._stack = folder, port, stack
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._is_up = False
        self._url, self._auth = f"http://127.0.0.1:{port}", f"admin:{secrets.token_hex(6)}"
        self._env = {
            **{key: value for key, value in os.environ.items() if not key.startswith("PREFECT_")},
            "DO_NOT_TRACK": "1",
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "STAGEIN_HOME": str(folder / "state"),
            "PREFECT_HOME": str(folder / "prefect"),
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
            "PREFECT_API_URL": f"{self._url}/api",
            "PREFECT_API_AUTH_STRING": self._auth,
            "PREFECT_SERVER_API_AUTH_STRING": self._auth,
        }

    def start(self) -> None:
        print("Starting a Prefect server and three nodes, which takes about a minute.", flush=True)
        server = ("server", "start", "--host", "127.0.0.1", "--port", str(self._port))
        self._start("server", sys.executable, "-m", "prefect", *server)
        config = "".join(self._make_source(name, files) for name, files in DATASETS.items())
        for _ in self._tries():
            with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
                break
        for node in NODES:
            Path(self._folder, f"{node}.toml").write_text(f'root = "{node}"\n{config}')
            self._start(node, *_STAGEIN, "node", f"{node}.toml", "--node", node)
        self._start("fleet", *_STAGEIN, "fleet", "serve")
        for _ in self._tries():
            status = self._run("fleet", "status", "--node", ",".join(NODES))
            if status.returncode == 0:
                print(f"\n{status.stdout}", end="")
                break
        self._is_up, pid = True, self._processes[NODES[-1]].pid
        print(
            _GUIDE.format(url=self._url, auth=self._auth, folder=self._folder, pid=pid), flush=True
        )

    def require_running(self) -> None:
        """A node may be stopped, to see what the fleet then says. The rest may not."""
        for name, process in list(self._processes.items()):
            if process.poll() is not None and name in NODES and self._is_up:
                del self._processes[name]
                command = f"cd {self._folder} && stagein node {name}.toml --node {name}"
                print(
                    f"{name} has stopped. With the variables above, `{command}` starts it.",
                    flush=True,
                )
            elif process.poll() is not None:
                sys.exit(f"{name} has ended:\n{self._log(name).read_text()[-2000:]}")

    def _make_source(self, name: str, files: int) -> str:
        """Returns its part of a config."""
        data = self._folder / "originals" / name
        data.mkdir(parents=True)
        for number in range(files):
            content = random.Random(f"{name}{number}").randbytes(2_000_000)
            (data / f"part-{number}.dat").write_bytes(content)
        if (packed := self._run("pack", str(data), f"sources/{name}")).returncode:
            sys.exit(packed.stderr)
        return f'[datasets.{name}]\nsource = "sources/{name}"\ncron = "*/5 * * * *"\n'

    def _tries(self) -> Iterator[None]:
        deadline = time.monotonic() + _READY_WITHIN_SECONDS
        while time.monotonic() < deadline:
            self.require_running()
            time.sleep(2)
            yield
        logs = (f"{name}:\n{self._log(name).read_text()[-500:]}" for name in self._processes)
        sys.exit("\n".join(["The fleet did not get ready.", *logs]))

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [*_STAGEIN, *arguments]
        return subprocess.run(
            command, cwd=self._folder, env=self._env, capture_output=True, text=True, check=False
        )

    def _start(self, name: str, *command: str) -> None:
        with self._log(name).open("wb") as log:
            process = subprocess.Popen(
                command,
                cwd=self._folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes[name] = self._stack.enter_context(_ended_afterwards(process))

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"


@contextmanager
def _ended_afterwards(process: subprocess.Popen[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(5)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _free_port(wanted: int) -> int:
    try:
        listener = socket.create_server(("127.0.0.1", wanted))
    except (OSError, OverflowError):
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return int(listener.getsockname()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=4200, help="if it is free (default: 4200)")
    port = _free_port(parser.parse_args().port)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(prefix="stagein-fleet-", ignore_cleanup_errors=True)
        demo = Demo(Path(stack.enter_context(folder)), port, stack)
        demo.start()
        while True:
            time.sleep(1)
            demo.require_running()


if __name__ == "__main__":
    main()
