"""A real node with metrics, and a webhook that keeps what it is sent."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support import servers
from tests.support.command import STAGEIN
from tests.support.trees import CHECKOUT

SHIPPED = CHECKOUT / "deployments/monitoring"


def get(url, **params):
    return httpx.get(url, params=params, trust_env=False, timeout=60)


def write_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the bytes of {name}")


class RunningNode:
    def __init__(self, folder, datasets):
        self.address, self.root = f"127.0.0.1:{servers.free_port()}", folder / "data"
        self.config, self.log = folder / "node.toml", folder / "node.log"
        top = f'node = "monitored"\nroot = "data"\nmetrics = "{self.address}"\n'
        self.config.write_text(top + datasets)
        self._env = {"STAGEIN_HOME": str(folder / "home")}

    def running(self, **env):
        command, health = [STAGEIN, "node", self.config], f"http://{self.address}/healthz"
        return servers.running(command, health, self.log, self._env | env)

    def metric(self, name, **labels):
        text = get(f"http://{self.address}/metrics").text
        samples = (one for family in text_string_to_metric_families(text) for one in family.samples)
        wanted = (s for s in samples if s.name == name and labels.items() <= s.labels.items())
        return next((sample.value for sample in wanted), None)


@contextlib.contextmanager
def webhook():
    """Yields its URL, and the list of the JSON that it was sent."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.headers["Content-Type"] == "application/json":
                received.append(json.loads(body))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hook", received
        finally:
            server.shutdown()
