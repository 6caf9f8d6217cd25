"""Child processes, for work that the GIL would hold to one core.

multiprocessing is not used: forking is unsafe among threads, spawning runs the caller's main script
again, and its workers outlive a killed parent. These end the moment that their input closes.
"""

import errno
import os
import pickle
import select
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Any, TypeVar

from stagein import machine
from stagein.errors import Cancelled, StageinError
from stagein.runtime.threads import ThreadPool, spawn

Result = TypeVar("Result")
_CHILD_BYTES = 100 << 20
_LENGTH_BYTES = 8


class NotStarted(OSError):
    """No process took the work, so none of it was done, and the caller may do it."""


class Processes:
    """At most one for each core, each started when there is work for it."""

    def __init__(self, most: int | None = None) -> None:
        affordable = machine.memory_bytes() // 4 // _CHILD_BYTES
        self.width = max(1, min(most or sys.maxsize, machine.cores(), affordable))
        self.is_of_use = self.width > 1
        self._callers = ThreadPool(self.width)
        self._places = threading.Semaphore(2 * self.width)  # work that waits takes memory
        self._children: dict[int, subprocess.Popen[bytes]] = {}  # one for each caller
        self._lock = threading.Lock()
        self._is_closed = False

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """`function` is a module's. If its process dies at it, that is a ChildProcessError."""
        self._places.acquire()
        with self._lock:
            if self._is_closed:
                self._places.release()
                raise Cancelled
            future = self._callers.submit(self._call, function, arguments)
        future.add_done_callback(lambda _: self._places.release())
        return future

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            children = list(self._children.values())
        for child in children:
            child.kill()
        self._callers.shutdown()
        for child in children:
            _reap(child)

    def _call(self, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        try:
            child = self._child()
            _send((function, arguments), child.stdin)
        except (OSError, EOFError) as error:
            self._lose_child()
            self.is_of_use = False
            raise NotStarted from error
        try:
            outcome: Result | Exception = _receive(child.stdout)
        except EOFError:
            cause = f"a helper process ended with the status {self._lose_child()}"
            raise ChildProcessError(errno.ECHILD, cause) from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _child(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise Cancelled
            if child := self._children.get(threading.get_ident()):
                return child
            child = self._children[threading.get_ident()] = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        _receive(child.stdout)  # it is ready
        return child

    def _lose_child(self) -> int | None:
        with self._lock:
            if self._is_closed:
                raise Cancelled
            child = self._children.pop(threading.get_ident(), None)
        return _reap(child) if child else None


def serve() -> None:
    """A child's whole life."""
    requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    # A library that prints or prompts must not get at the pipes.
    os.dup2(nothing := os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(nothing, 1)
    spawn(lambda: _end_with_parent(requests))
    with suppress(EOFError, BrokenPipeError):
        _send("ready", replies)
        while True:
            function, arguments = _receive(requests)
            try:
                outcome = function(*arguments)
            except (StageinError, OSError) as error:
                outcome = error
            _send(outcome, replies)
    os._exit(0)


def _end_with_parent(requests: IO[bytes]) -> None:
    """A killed run loses its lock, so nothing of it may go on writing."""
    watch = select.poll()
    watch.register(requests, select.POLLHUP)
    watch.poll()
    os._exit(0)


def _send(value: object, pipe: IO[bytes] | None) -> None:
    assert pipe
    message = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    pipe.write(len(message).to_bytes(_LENGTH_BYTES) + message)
    pipe.flush()


def _receive(pipe: IO[bytes] | None) -> Any:
    assert pipe
    length = int.from_bytes(pipe.read(_LENGTH_BYTES))
    if not length or len(message := pipe.read(length)) < length:
        raise EOFError
    return pickle.loads(message)


def _reap(child: subprocess.Popen[bytes]) -> int:
    with suppress(BrokenPipeError), child:
        pass
    return child.wait()
