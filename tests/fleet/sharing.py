"""Nodes that feed each other, from an origin that counts its bytes. The benchmark uses this too."""

import secrets
import signal
import threading
import time
from dataclasses import dataclass
from datetime import datetime

from tests.fleet.rig import until
from tests.fleet.sources import write_version
from tests.support import faults, servers
from tests.support.faulty import FileServer, S3Proxy

TOKEN = secrets.token_hex(16)
SLICE_BYTES = 256 << 10


class LimitedOrigin(FileServer):
    """Its connections share one rate, as they would a link. With None there is no limit."""

    def __init__(self, folder, rate):
        super().__init__(folder)
        self.rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

        class Handler(self.RequestHandlerClass):
            def send_part(self, request, reply, part):
                for at in range(0, len(part), SLICE_BYTES):
                    piece = memoryview(part)[at : at + SLICE_BYTES]
                    self.server.await_turn(len(piece))
                    super().send_part(request, reply, piece)

        self.RequestHandlerClass = Handler

    def await_turn(self, size):
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - 0.05) + (size / self.rate if self.rate else 0)
            pause = self._free_at - now
        time.sleep(max(0, pause))

    def data_requests(self):
        manifests = ("manifest.json", "index.json")
        return [r for r in self.script.requests() if r.served and not r.name.endswith(manifests)]

    @property
    def data_bytes(self):
        return sum(request.served for request in self.data_requests())


def size_of(generated):
    files = [path for path in generated.source.rglob("*") if path.is_file()]
    return sum(f.stat().st_size for f in files if f.name not in ("manifest.json", "index.json"))


@dataclass
class Havoc:
    survivors: list[str]
    takeover_seconds: float
    rotted_replies: int


class SharingFleet:
    """Each data set begins as one byte, so that the nodes are idle when `publish` replaces it."""

    def __init__(self, fleet, stack, datasets, rate):
        self.fleet, self._stack, self.datasets, self.rate = fleet, stack, datasets, rate
        self._folder = fleet.folder / "origin"
        write_version(self._folder / "first", {"first": b"1"})
        for name in datasets:
            (self._folder / name).symlink_to("first")
        self.origin = stack.enter_context(LimitedOrigin(self._folder, rate))

    def publish(self, dataset, generated):
        (self._folder / dataset).unlink()
        (self._folder / dataset).symlink_to(generated.source)
        self.origin.script.clear()

    def start(self, node, datasets=None, port=0, more=""):
        """With `port` None it does not share."""
        lines = ["prune = true", "allow_older = true", more]
        if port is not None:
            lines.append(f'share = "127.0.0.1:{port}"')
            lines += [f"share_rate = {self.rate}"] if self.rate else []
        for name in datasets or self.datasets:
            lines.append(f'[datasets.{name}]\nsource = "{self.origin.url}/{name}"')
        self.fleet.start_node(node, "\n".join(lines), STAGEIN_SHARE_TOKEN=TOKEN)

    def await_ready(self, nodes, seconds=150):
        def is_ready(node):
            told = [self.fleet.told(node, name) for name in self.datasets]
            return any(told) and all(t["state"] == "ready" for t in told if t)

        for node in nodes:
            until(lambda node=node: is_ready(node), seconds)
            self.fleet.await_idle(node)

    def offers(self, dataset, since=0):
        """From each node to the time at which it posted its offer, earliest first."""
        wanted = {"variables": {"tags": {"all_": ["stagein-peer"]}}, "sort": "CREATED_DESC"}
        found = self.fleet.api("POST", "/variables/filter", wanted)
        return {
            offer["value"]["node"]: posted
            for offer in reversed(found)
            if offer["value"]["dataset"] == dataset
            if (posted := datetime.fromisoformat(offer["created"]).timestamp()) > since
        }

    def start_rotten(self, node):
        """Starts a node that others reach through a proxy, in which `wreak_havoc` rots a byte."""
        port = servers.free_port()
        self._proxy = self._stack.enter_context(S3Proxy(f"http://127.0.0.1:{port}"))
        self.start(node, port=port, more=f'share_url = "{self._proxy.url}"')

    def wreak_havoc(self, dataset, generated, nodes, patience=150):
        """Syncs `nodes`, and kills the one at the origin and another on the way.

        The second of them is the rotten one: it serves one byte wrong, whenever it is asked for.
        """
        rotted, size = [], size_of(generated)

        def rot(request, reply):
            place = request.name, request.query, request.headers.get("range")
            if len(reply.body) >= 8 << 20 and place == next(iter(rotted), place):
                rotted.append(place)
                faults.flip_byte(1000).after(request, reply)

        self._proxy.script.add(faults.Fault(rot, lasting=True))
        self.publish(dataset, generated)
        began, runs, rate = time.time(), {}, self.origin.rate
        self.origin.rate = 200_000  # until all have joined, however slow the machine is
        for group in (nodes[:1], nodes[1:2], nodes[2:]):
            runs |= {n: self.fleet.ask(f"stage/{n}", {"datasets": [dataset]}) for n in group}
            until(lambda group=group: set(group) <= set(self.offers(dataset, began)))
        self.origin.rate = rate
        order = list(self.offers(dataset, began))
        killed = order[0], order[len(order) // 2]

        until(lambda: self.origin.data_bytes > size / 2, patience)
        self.fleet.kill(killed[0])
        killed_at = time.monotonic()
        until(lambda: any(request.at > killed_at for request in self.origin.data_requests()))
        taken_at = min(r.at for r in self.origin.data_requests() if r.at > killed_at)
        self.fleet.kill(killed[1])

        survivors = [node for node in nodes if node not in killed]
        for node in survivors:
            ending = self.fleet.ending(runs[node], patience)
            assert ending["type"] == "COMPLETED", ending["message"]
        return Havoc(survivors, taken_at - killed_at, len(rotted))

    def let_a_day_pass(self, living, dead):
        """Restarts the `living` without a rate limit, and makes all that the server knows old."""
        for node in dead:
            self.fleet.kill(node)
        self.rate = None
        for node in living:
            self.fleet.stop(node, signal.SIGTERM)
            self.start(node)
        for dataset in self.datasets:
            until(lambda dataset=dataset: set(living) <= set(self.offers(dataset)))
        day = "interval '1 day'"
        names = ", ".join(f"'{node}'" for node in living)
        self.fleet.database(
            "psql",
            "-c",
            f"UPDATE variable SET created = created - {day} "
            f"- CASE WHEN value->>'node' IN ({names}) THEN {day} ELSE 0 * {day} END;"
            f"UPDATE deployment SET last_polled = last_polled - {day} WHERE name NOT IN ({names})",
        )
        self.origin.script.clear()
