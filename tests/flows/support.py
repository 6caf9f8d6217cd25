"""Reading what a Prefect server has recorded, and cutting the line to it."""

import base64
import contextlib
import json
import socket
import socketserver
import threading
import time
import urllib.request
from urllib.parse import urlsplit

ENDED = {"COMPLETED", "FAILED", "CANCELLED", "CRASHED"}


def eventually(look, seconds=120):
    """The first true value of `look()`."""
    deadline = time.monotonic() + seconds
    while not (seen := look()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.1)
    return seen


def warnings_of(result):
    return [line for line in result.stderr.splitlines() if line.startswith("warning:")]


class Api:
    def __init__(self, url, auth=None):
        self.url, self.auth = url, auth

    def ask(self, path, body=None):
        headers = {"content-type": "application/json"}
        if self.auth:
            headers["authorization"] = f"Basic {base64.b64encode(self.auth.encode()).decode()}"
        data = None if body is None else json.dumps(body).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(self.url + path, data, headers)) as reply:
            return json.load(reply)

    def flow_run(self, run_id):
        return self.ask(f"/flow_runs/{run_id}")

    def latest_run_for(self, dest):
        runs = self.ask("/flow_runs/filter", {"sort": "EXPECTED_START_TIME_DESC"})
        return next((run for run in runs if run["parameters"].get("dest") == str(dest)), None)

    def task_runs(self, run_id):
        return self.ask("/task_runs/filter", {"flow_runs": {"id": {"any_": [run_id]}}})

    def ended_tasks(self, run_id, count):
        """By name, once the server has worked through its queue."""

        def look():
            ended = [run for run in self.task_runs(run_id) if run["state_type"] in ENDED]
            return len(ended) >= count and {run["name"]: run for run in ended}

        return eventually(look)

    def states(self, run_id, count):
        return {name: run["state_name"] for name, run in self.ended_tasks(run_id, count).items()}

    def artifacts(self, run_id):
        found = self.ask("/artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run_id]}}})
        return {artifact["type"]: artifact["data"] for artifact in found}

    def logs(self, run_id):
        found = self.ask("/logs/filter", {"logs": {"flow_run_id": {"any_": [run_id]}}})
        return "\n".join(line["message"] for line in found)


class Line(socketserver.ThreadingTCPServer):
    """Passes connections on to a server, until it seems to have died or frozen."""

    daemon_threads = True

    def __init__(self, api_url):
        super().__init__(("127.0.0.1", 0), None)
        self.target = ("127.0.0.1", urlsplit(api_url).port)
        self.env = {"PREFECT_API_URL": f"http://127.0.0.1:{self.server_address[1]}/api"}
        self.is_frozen = False
        self.connections = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, request, client_address):
        with contextlib.suppress(OSError), socket.create_connection(self.target) as onward:
            self.connections += [request, onward]
            back = threading.Thread(target=self._copy, args=(onward, request), daemon=True)
            back.start()
            self._copy(request, onward)
            back.join()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if not self.is_frozen:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def freeze(self):
        self.is_frozen = True

    def die(self):
        self.shutdown()
        self.server_close()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
