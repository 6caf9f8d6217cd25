"""The metrics, and their server. A scrape reads memory only, so it is cheap and never hangs."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stagein import __version__
from stagein.destination.part import Part
from stagein.errors import UsageError
from stagein.node.monitoring.facts import Facts
from stagein.node.monitoring.totals import OUTCOMES
from stagein.paths import printable


class Disk(NamedTuple):
    mountpoint: str
    size: int
    free: int

    @classmethod
    def holding(cls, folder: Path) -> Self:
        """The file system that holds `folder`, or will."""
        mountpoint = next(filter(os.path.ismount, (folder, *folder.parents)))
        usage = shutil.disk_usage(mountpoint)
        return cls(printable(str(mountpoint)), usage.total, usage.free)


class Snapshot(NamedTuple):
    node: str
    is_healthy: bool
    datasets: Sequence[Facts]
    disks: Mapping[str, Disk]  # by data set


# A value of None is left out.
_DATASET_GAUGES: dict[str, tuple[str, Callable[[Facts], float | None]]] = {
    "ready": ("1 if a job can use it.", lambda one: one.status.ready),
    "expected": ("0 if it is absent on purpose.", lambda one: one.is_expected),
    "failing": ("1 if its last sync failed.", lambda one: one.is_failing),
    "damaged_files": ("Files that are missing or changed.", lambda one: one.damaged_files),
    "files": ("Files of the staged version.", lambda one: one.status.files),
    "size_bytes": ("Size of the staged version.", lambda one: one.status.size),
    "published_timestamp_seconds": ("When that was staged.", lambda one: one.status.published_at),
    "last_success_timestamp_seconds": ("When a sync last succeeded.", lambda one: one.last_success),
    "sync_due_timestamp_seconds": ("Its next scheduled sync after that.", lambda o: o.sync_due_at),
    "last_audit_timestamp_seconds": ("When it was audited.", lambda one: one.status.audited_at),
}


class NodeCollector(Collector):
    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        now = self._snapshot()
        info = GaugeMetricFamily("stagein_node_info", "Always 1.", labels=["name", "version"])
        info.add_metric([now.node, __version__], 1)
        yield info
        purpose = "0 if its loop or one of its disks hangs."
        yield GaugeMetricFamily("stagein_node_healthy", purpose, now.is_healthy)
        is_refused = any(one.status.config_error for one in now.datasets)
        purpose = "1 while it keeps its old config, since the changed one is bad."
        yield GaugeMetricFamily("stagein_node_config_refused", purpose, is_refused)
        yield from _dataset_gauges(now.datasets)
        yield from _counters(now.datasets)
        yield from _disk_gauges(now)


def _dataset_gauges(datasets: Sequence[Facts]) -> Iterator[Metric]:
    for name, (purpose, read) in _DATASET_GAUGES.items():
        gauge = GaugeMetricFamily(f"stagein_dataset_{name}", purpose, labels=["dataset"])
        for one in datasets:
            if (value := read(one)) is not None:
                gauge.add_metric([one.dataset.name], value)
        yield gauge
    labels = ["dataset", "version", "part"]
    info = GaugeMetricFamily("stagein_dataset_info", "1 for what is staged.", labels=labels)
    for one in datasets:
        if version := one.status.version:
            options = one.dataset.job.options
            part = Part.of(options.only, options.exclude, options.split)
            info.add_metric([one.dataset.name, version, part.flags], 1)
    yield info


def _counters(datasets: Sequence[Facts]) -> Iterable[Metric]:
    def counter(name: str, purpose: str, *labels: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"stagein_{name}", purpose, labels=["dataset", *labels])

    fetched = counter("fetched_bytes", "Bytes fetched, from peers or the origin.", "from")
    retries = counter("retries", "Requests and steps that were tried again.")
    runs = counter("runs", "Runs that have ended.", "outcome")
    for one in datasets:
        name, totals = one.dataset.name, one.totals
        fetched.add_metric([name, "origin"], totals.bytes_from_origin)
        fetched.add_metric([name, "peers"], totals.bytes_from_peers)
        retries.add_metric([name], totals.retries)
        for outcome in OUTCOMES:
            runs.add_metric([name, outcome], totals.runs.get(outcome, 0))
    return fetched, retries, runs


def _disk_gauges(now: Snapshot) -> Iterable[Metric]:
    def gauge(name: str, purpose: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"stagein_disk_{name}_bytes", purpose, labels=["mountpoint"])

    size = gauge("size", "Size of a file system that data sets go to.")
    free = gauge("free", "Its free space.")
    evictable = gauge("evictable", "What on-demand data sets take of it.")
    mountpoints = {name: disk.mountpoint for name, disk in now.disks.items()}
    for mountpoint, disk in {disk.mountpoint: disk for disk in now.disks.values()}.items():
        here = (one for one in now.datasets if mountpoints.get(one.dataset.name) == mountpoint)
        size.add_metric([mountpoint], disk.size)
        free.add_metric([mountpoint], disk.free)
        on_demand = (one.status.size or 0 for one in here if one.dataset.on_demand)
        evictable.add_metric([mountpoint], sum(on_demand))
    return size, free, evictable


@contextmanager
def serving_metrics(
    address: str, snapshot: Callable[[], Snapshot], is_alive: Callable[[], bool]
) -> Iterator[int]:
    """Serves /metrics and /healthz at HOST:PORT. Yields the port."""
    registry = CollectorRegistry()
    registry.register(NodeCollector(snapshot))
    ProcessCollector(registry=registry)
    metrics = make_wsgi_app(registry)

    def answer(request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if (path := request["PATH_INFO"].rstrip("/")) in ("", "/metrics"):
            body: Iterable[bytes] = metrics(request, start)
            return body
        status, text = "404 Not Found", "Ask for /metrics or /healthz."
        if path == "/healthz":
            stuck = "503 Service Unavailable", "The node's loop stands still."
            status, text = ("200 OK", "ok") if is_alive() else stuck
        start(status, [("Content-Type", "text/plain")])
        return [f"{text}\n".encode()]

    host, _, port = address.rpartition(":")
    try:
        server, _ = start_http_server(int(port), host.strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"metrics: cannot listen on {address}: {getattr(error, 'strerror', error)}. "
            "Give an address of this machine and a free port."
        ) from None
    with server:
        server.set_app(answer)
        try:
            yield server.server_port
        finally:
            server.shutdown()
