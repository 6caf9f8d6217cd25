"""Using every core: threads, and child processes for work that the interpreter's lock would bind.

multiprocessing is not used: forking is unsafe among threads, spawning runs the caller's main script
again, and its workers outlive a killed parent. These end when their input closes.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, Self, TypeVar

from stagein.errors import Cancelled, DestinationError, StageinError
from stagein.machine import cores

Given = TypeVar("Given")
Result = TypeVar("Result")
_POLL_SECONDS = 0.2


class Workers:
    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self._closed = False
        self._width = cores()
        self._threads = ThreadPoolExecutor(self._width, "index")
        self._children: dict[int, subprocess.Popen[bytes]] = {}  # one for each thread that asks
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._closed = True
        for child in self._children.values():
            child.kill()
        self._threads.shutdown(cancel_futures=True)
        for child in self._children.values():
            with suppress(BrokenPipeError), child:
                pass

    def check_stop(self) -> None:
        if self._stop.is_set() or self._closed:
            raise Cancelled

    def map(self, function: Callable[[Given], Result], values: Iterable[Given]) -> Iterator[Result]:
        """In threads and in order, with few results waiting in memory."""
        running: deque[Future[Result]] = deque()
        for value in values:
            running.append(self._threads.submit(function, value))
            if len(running) > 2 * self._width:
                yield self._result(running.popleft())
        while running:
            yield self._result(running.popleft())

    def in_process(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a module's function in this thread's child process."""
        child = self._child()
        assert child.stdin
        assert child.stdout
        try:
            child.stdin.write(pickle.dumps((function, arguments)))
            child.stdin.flush()
            outcome: Result | Exception = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.check_stop()
            raise DestinationError(
                f"The process that read {arguments[0]} ended with the status {child.wait()}. "
                "Check the node's disk and memory, then run the same command."
            ) from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _result(self, future: Future[Result]) -> Result:
        self.check_stop()
        while not wait([future], _POLL_SECONDS).done:
            self.check_stop()
        return future.result()

    def _child(self) -> subprocess.Popen[bytes]:
        with self._lock:
            self.check_stop()
            if (thread := threading.get_ident()) not in self._children:
                self._children[thread] = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"import {__name__} as workers; workers.serve()"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ
                    | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                    start_new_session=True,  # Ctrl-C is the parent's to handle
                )
            return self._children[thread]


def serve() -> None:
    """A child's whole life."""
    with suppress(EOFError, BrokenPipeError), open(1, "wb", closefd=False) as replies:
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                outcome = function(*arguments)
            except (StageinError, OSError) as error:
                outcome = error
            pickle.dump(outcome, replies)
            replies.flush()
