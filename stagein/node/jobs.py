"""The node's side of on-demand staging: which data sets jobs wait for, and which they hold.

`stagein.destination.demand` is the job's side.
"""

import json
import logging
import os
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stagein.destination.demand import short_address, socket_of
from stagein.destination.hold import is_held
from stagein.destination.last_use import make_use_recordable, record_use
from stagein.fleet.config import Config, Dataset
from stagein.runtime.threads import repeating

log = logging.getLogger(__name__)

_LOOK_EVERY_SECONDS = 1.0
_PAUSE_SECONDS = 0.002  # so that no user can keep a core busy
_MOST_JOBS = 512  # so that descriptors are left for staging. A job beyond them connects again
_LONGEST_ERROR = 8000


@dataclass
class _Job:
    dataset: str
    has_asked: bool = False


class JobListener:
    """Listens on a socket for each on-demand data set. Any thread may call it."""

    def __init__(self, config: Config) -> None:
        self._selector, self._lock = selectors.DefaultSelector(), threading.Lock()
        self._listeners: dict[tuple[str, Path], socket.socket] = {}
        self._jobs: dict[socket.socket, _Job] = {}  # oldest first
        self._newly_asked: set[str] = set()
        self._warned_of: set[Path] = set()
        self.follow(config)

    def follow(self, config: Config) -> None:
        self._datasets = [one for one in config.datasets.values() if one.on_demand]
        self._look_at = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        try:
            with repeating(self._serve, _PAUSE_SECONDS, join=False):
                yield
        finally:
            with self._lock:
                self._datasets = []
                self._listen_on(set())

    def awaited(self) -> frozenset[str]:
        """The data sets that a job is about to hold, or waits for."""
        with self._lock:
            return frozenset(job.dataset for job in self._jobs.values())

    def asked_for(self) -> dict[str, bool]:
        """Those that a waiting job has found not ready, each with whether that is news."""
        with self._lock:
            news, self._newly_asked = self._newly_asked, set()
            return {j.dataset: j.dataset in news for j in self._jobs.values() if j.has_asked}

    def refuse(self, dataset: str, error: str) -> None:
        """Tells the jobs that have asked for it why they cannot have it."""
        answer = json.dumps({"format": 1, "error": error[:_LONGEST_ERROR]}).encode()
        with self._lock:
            for connection, job in list(self._jobs.items()):
                if job.dataset == dataset and job.has_asked:
                    with suppress(OSError):
                        connection.send(answer)
                    self._drop(connection)

    def _serve(self) -> None:
        if time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + _LOOK_EVERY_SECONDS
            self._look()
        for key, _ in self._selector.select(_LOOK_EVERY_SECONDS):
            ready = key.fileobj
            assert isinstance(ready, socket.socket)
            with self._lock, suppress(BlockingIOError):
                if ready in self._jobs:
                    self._hear(ready)
                elif ready in self._listeners.values():
                    self._accept(ready, key.data)

    def _accept(self, listener: socket.socket, dataset: str) -> None:
        connection, _ = listener.accept()
        if len(self._jobs) >= _MOST_JOBS:
            connection.close()
            return
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ)
        self._jobs[connection] = _Job(dataset)

    def _hear(self, connection: socket.socket) -> None:
        job = self._jobs[connection]
        with suppress(ConnectionError):
            if connection.recv(256) and not job.has_asked:  # a job says no more than once
                job.has_asked = True
                self._newly_asked.add(job.dataset)
                return
        for dataset in (one for one in self._datasets if one.name == job.dataset):
            _note_use(dataset)
        self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        self._jobs.pop(connection, None)
        connection.close()

    def _look(self) -> None:
        for dataset in filter(is_in_use, self._datasets):
            _note_use(dataset)
        with self._lock:
            self._listen_on({(one.name, socket_of(one.job.destination)) for one in self._datasets})

    def _listen_on(self, wanted: set[tuple[str, Path]]) -> None:
        """Also makes a socket again that a purge has removed."""
        for name, file in list(self._listeners):
            if (name, file) not in wanted or not os.path.lexists(file):
                self._drop(self._listeners.pop((name, file)))
            if (name, file) not in wanted:
                with suppress(OSError):
                    file.unlink()
                for connection in [one for one, job in self._jobs.items() if job.dataset == name]:
                    self._drop(connection)
        for name, file in wanted - self._listeners.keys():
            try:
                self._listeners[name, file] = listener = _listener_at(file)
                self._selector.register(listener, selectors.EVENT_READ, name)
            except OSError as error:
                if file not in self._warned_of:
                    advice = "Let this user write in that folder, on a file system with sockets."
                    log.warning("Jobs cannot ask for %s: %s: %s. %s", name, file, error, advice)
                self._warned_of.add(file)


def is_in_use(dataset: Dataset) -> bool:
    """Whether a job holds it. If that cannot be told, the next run says what is wrong."""
    with suppress(OSError):
        return is_held(dataset.job.destination)
    return False


def _note_use(dataset: Dataset) -> None:
    """A job notes only its start, and not even that on a read-only mount."""
    make_use_recordable(dataset.job.destination)
    record_use(dataset.job.destination)


def _listener_at(file: Path) -> socket.socket:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, short_address(file) as address:
        listener.bind(address)
        file.chmod(0o666)  # whatever the umask
        listener.listen(_MOST_JOBS)
        listener.setblocking(False)
        return listener.dup()
