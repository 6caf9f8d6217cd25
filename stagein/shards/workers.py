"""Scans shards on every core, and keeps their order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

from stagein.errors import Cancelled
from stagein.machine import cores
from stagein.processes import Processes, awaited

Given = TypeVar("Given")
Result = TypeVar("Result")


class Workers:
    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self._closed = False
        self._width = cores()
        self._threads = ThreadPoolExecutor(self._width, "index")
        self.processes = Processes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._closed = True
        self.processes.close()
        self._threads.shutdown(cancel_futures=True)

    def check_stop(self) -> None:
        if self._stop.is_set() or self._closed:
            raise Cancelled

    def map(self, function: Callable[[Given], Result], values: Iterable[Given]) -> Iterator[Result]:
        """In threads and in order, with few results waiting in memory."""
        running: deque[Future[Result]] = deque()
        for value in values:
            running.append(self._threads.submit(function, value))
            if len(running) > 2 * self._width:
                yield awaited(running.popleft(), self.check_stop)
        while running:
            yield awaited(running.popleft(), self.check_stop)
