"""The services of docker/compose.yaml, run as processes on loopback with the same commands."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import httpx
import psutil

from stagein.destination.layout import Destination
from stagein.destination.readiness import check
from stagein.fleet.status import from_artifact
from tests.support import servers
from tests.support.command import STAGEIN, require
from tests.support.environment import NOTHING_LISTENS
from tests.support.trees import CHECKOUT
from tests.support.users import server_as_nobody

PASSWORD = secrets.token_hex(12)


def until(condition, seconds=150):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false: {condition.__code__}"
        time.sleep(0.3)
    return value


def is_ready(dest):
    return not check(Destination.at(dest)).problems


def version_of(dest):
    receipt = check(Destination.at(dest)).receipt
    return receipt and receipt.version


def picture(page, name, height):
    if folder := os.environ.get("STAGEIN_SCREENSHOTS"):
        page.set_viewport_size({"width": 1360, "height": height})
        page.wait_for_timeout(3000)
        page.screenshot(path=Path(folder, f"{name}.png"))


def compose_services():
    command = [require("docker-compose"), "-f", CHECKOUT / "docker/compose.yaml", "config"]
    env = {**os.environ, "STAGEIN_PASSWORD": PASSWORD}
    done = subprocess.run([*command, "--format", "json"], env=env, capture_output=True, check=True)
    assert not done.stderr
    return json.loads(done.stdout)["services"]


@contextlib.contextmanager
def postgres(user, password):
    """Yields its port. It refuses to run as root."""
    programs, port = Path(require("initdb")).resolve().parent, servers.free_port()
    with tempfile.TemporaryDirectory(prefix="stagein-postgres-") as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        user_change = [] if os.geteuid() else server_as_nobody()
        Path(folder, "password").write_text(password)
        init = ["-D", "data", "-U", user, "--pwfile=password", "--auth=scram-sha-256"]
        init += ["--no-sync", "--encoding=UTF8", "--locale=C"]
        subprocess.run([*user_change, programs / "initdb", *init], check=True, **options)
        start = ["-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F", "--jit=off"]
        with subprocess.Popen([*user_change, programs / "postgres", *start], **options) as server:
            try:
                address = ["-h", "127.0.0.1", "-p", str(port), "-U", user]
                ask = [programs / "pg_isready", "-q", *address]
                until(lambda: subprocess.run(ask, check=False).returncode == 0)
                env = {**os.environ, "PGPASSWORD": password}
                subprocess.run([programs / "createdb", *address, user], env=env, check=True)

                def client(program, *arguments):
                    command = [programs / program, *address, *arguments, user]
                    return subprocess.check_output(command, env=env, text=True)

                yield port, client
            finally:
                server.send_signal(signal.SIGQUIT)


class Fleet:
    def __init__(self, folder, s3, stack):
        self.folder, self._stack = folder, stack
        self._services = compose_services()
        self._port = servers.free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.env = self._services["node-1"]["environment"]
        self.env |= s3.env if s3 else {"AWS_ENDPOINT_URL": NOTHING_LISTENS}
        self.env["PREFECT_API_URL"] = f"{self.url}/api"
        auth = tuple(self.env["PREFECT_API_AUTH_STRING"].split(":"))
        client = httpx.Client(base_url=f"{self.url}/api", auth=auth, timeout=60, trust_env=False)
        client.headers["Connection"] = "close"
        self._api = stack.enter_context(client)
        self._processes, self.niceness = {}, 0
        stack.callback(self._stop_all)

    def start_server(self, on_sqlite=False):
        port = None
        if not on_sqlite:
            given = self._services["postgres"]["environment"]
            database = postgres(given["POSTGRES_USER"], given["POSTGRES_PASSWORD"])
            port, self.database = self._stack.enter_context(database)
        service = self._services["prefect"]
        here = {
            "0.0.0.0": "127.0.0.1",
            "4200": str(self._port),
            "/home/stagein/ui": str(self.folder / "ui"),
        }
        command = [here.get(word, word) for word in service["command"]]
        env = {
            name: here.get(value, value).replace("postgres:5432", f"127.0.0.1:{port}")
            for name, value in service["environment"].items()
        }
        if on_sqlite:
            del env["PREFECT_SERVER_DATABASE_CONNECTION_URL"]
        env["PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS"] = "5"  # a minute by default
        env["PREFECT_HOME"] = str(self.folder / "server")
        for setting in ("TIMEOUT", "CONNECTION_TIMEOUT"):  # for a loaded machine
            env[f"PREFECT_SERVER_DATABASE_{setting}"] = "60"
        command = [require(*service["entrypoint"]), *command]
        health, log = f"{self.url}/api/health", self.folder / "server.log"
        self._stack.enter_context(servers.running(command, health, log, env))

    def start_node(self, name, config, **env):
        file = self.folder / f"{name}.toml"
        file.write_text(f'root = "{name}"\n{config}')
        here = {"/etc/stagein/node.toml": str(file), "node-1": name}
        self._start(
            name, [here.get(word, word) for word in self._services["node-1"]["command"]], env
        )

    def start_serving(self):
        self._start("fleet", self._services["fleet"]["command"])

    def stop(self, name, how=signal.SIGTERM):
        process = self._processes.pop(name)
        process.send_signal(how)
        process.wait(60)

    def kill(self, name):
        """Ends a node and its worker at once, as a power cut would."""
        workers = psutil.Process(self._processes[name].pid).children(recursive=True)
        self.stop(name, signal.SIGKILL)
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()

    @property
    def running(self):
        return list(self._processes)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def api(self, method, path, body=None):
        for _ in range(10):  # SQLite may be busy
            if (response := self._api.request(method, path, json=body)).status_code != 503:
                break
        assert response.is_success, response.text
        return response.json() if response.content else None

    def deployment(self, name):
        def found():
            response = self._api.get(f"/deployments/name/{name}")
            return response.is_success and response.json()

        return until(found)

    def ask(self, deployment, parameters=None, **more):
        """Makes a run as the UI does, and returns its id."""
        path = f"/deployments/{self.deployment(deployment)['id']}/create_flow_run"
        return self.api("POST", path, {"parameters": parameters or {}, **more})["id"]

    def state(self, run_id):
        return self.api("GET", f"/flow_runs/{run_id}")["state"]

    def ending(self, run_id, seconds=150):
        final = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")
        return until(lambda: (state := self.state(run_id))["type"] in final and state, seconds)

    def runs(self, node, *states):
        wanted = {"deployments": {"name": {"any_": [node]}}, "sort": "EXPECTED_START_TIME_ASC"}
        found = self.api("POST", "/flow_runs/filter", wanted)
        return [run for run in found if not states or run["state_type"] in states]

    def of_run(self, kind, run_id):
        """Its task_runs or its artifacts."""
        return self.api("POST", f"/{kind}/filter", {"flow_runs": {"id": {"any_": [run_id]}}})

    def told(self, node, dataset):
        """What the node has last told the server of a data set."""
        wanted = {"artifacts": {"key": {"like_": f"stagein-node-{node}-"}}}
        tables = self.api("POST", "/artifacts/latest/filter", wanted)
        rows = [asdict(row) for table in tables for row in from_artifact(table["data"])]
        return next((row for row in rows if row["dataset"] == dataset), {})

    def log_in(self, page):
        page.goto(self.url)
        page.get_by_placeholder("admin:pass").fill(f"admin:{PASSWORD}")
        page.get_by_role("button", name="Login").click()
        page.get_by_role("link", name="Deployments").first.wait_for()

    def await_idle(self, node):
        def is_busy():
            runs = self.runs(node, "SCHEDULED", "PENDING", "RUNNING", "CANCELLING")
            return any(
                run["state_type"] != "SCHEDULED" or not run["auto_scheduled"] for run in runs
            )

        until(lambda: not is_busy())

    def _start(self, name, arguments, more=()):
        env = {
            **os.environ,
            **self.env,
            **dict(more),
            "PREFECT_HOME": str(self.folder / f"{name}-home"),
        }
        command = ["nice", "-n", str(self.niceness), STAGEIN, *arguments]
        with (self.folder / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _stop_all(self):
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
