"""Child processes, for work that the GIL would hold to one core.

multiprocessing is not used: forking is unsafe among threads, spawning runs the caller's main script
again, and its workers outlive a killed parent. These end the moment that their input closes.

A child has a socket and a thread for each call that it can take at once.
"""

import errno
import os
import pickle
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, TypeVar, cast

from stagein import machine
from stagein.errors import Cancelled, StageinError
from stagein.runtime.ownership import own_this_process
from stagein.runtime.threads import ThreadPool, result_of, spawn

Result = TypeVar("Result")
_CHILD_BYTES = 100 << 20
_LENGTH_BYTES = 8
_STOP_SECONDS = 2.0  # for a call to end when it is told to, before the children are killed
_NO_BLAS_THREADS = {"OPENBLAS_NUM_THREADS": "1"}  # or numpy spins one for each core, in each child
_channel: ContextVar[socket.socket] = ContextVar("channel")


class NotStarted(OSError):
    """No process took the work, so none of it was done, and the caller may do it."""


@dataclass
class _Note:
    content: Any


class _Child:
    def __init__(self, calls: int) -> None:
        pairs = [socket.socketpair() for _ in range(calls)]
        self.idle = [ours for ours, _ in pairs]
        for end in chain.from_iterable(pairs):
            end.setblocking(True)  # whatever default time-out the host program has set
        self.unready = set(self.idle)
        self.busy = 0
        theirs = [end.fileno() for _, end in pairs]
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs})"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=theirs,
                env=os.environ | _NO_BLAS_THREADS | {"PYTHONPATH": path},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        except OSError:
            self._close_idle()
            raise
        finally:
            for _, end in pairs:
                end.close()

    def reap(self) -> int:
        self._close_idle()
        with self.process:
            return self.process.wait()

    def _close_idle(self) -> None:
        while self.idle:
            self.idle.pop().close()


class Processes:
    """At most one for each core, each started when there is work for it."""

    def __init__(self, most: int | None = None, calls_each: int = 1) -> None:
        """`calls_each` above 1 is for work that mostly waits, or runs outside the GIL."""
        affordable = machine.memory_bytes() // 4 // _CHILD_BYTES
        self.width = max(1, min(most or sys.maxsize, machine.cores(), affordable))
        self.is_of_use = self.width > 1
        self._calls_each = calls_each
        self._callers = ThreadPool(self.width * calls_each)
        # Work that waits takes memory.
        self._places = threading.Semaphore(2 * self.width * calls_each)
        self._children: list[_Child] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def submit(
        self,
        function: Callable[..., Result],
        *arguments: Any,
        answer: Callable[[Any], bool] = lambda _: True,
    ) -> Future[Result]:
        """`function` is a module's. If its process dies at it, that is a ChildProcessError.

        `answer` gets what it passes to `tell_parent`, and says whether it is still wanted.
        """
        self._places.acquire()
        with self._lock:
            if self._is_closed:
                self._places.release()
                raise Cancelled
            future = self._callers.submit(self._call, function, arguments, answer)
        future.add_done_callback(lambda _: self._places.release())
        return future

    def call(
        self,
        function: Callable[..., Result],
        *arguments: Any,
        on_note: Callable[[Any], None],
        checkpoint: Callable[[], None],
    ) -> Result:
        """Calls a function that uses `tell_parent`. It has ended when this returns or raises."""
        is_unwanted = threading.Event()

        def answer(note: Any) -> bool:
            on_note(note)
            return not is_unwanted.is_set()

        future = self.submit(function, *arguments, answer=answer)
        try:
            return result_of(future, checkpoint)
        finally:
            is_unwanted.set()
            if not (future.cancel() or wait([future], _STOP_SECONDS).done):
                self.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed, self.is_of_use = True, False
            children = list(self._children)
        for child in children:
            child.process.kill()
        self._callers.shutdown()
        with self._lock:
            while self._children:
                self._children.pop().reap()

    def _call(
        self,
        function: Callable[..., Result],
        arguments: tuple[Any, ...],
        answer: Callable[[Any], bool],
    ) -> Result:
        request = pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)
        try:
            child, channel = self._take_channel()
        except OSError as error:
            self.is_of_use = False
            raise NotStarted from error
        try:
            if channel in child.unready:
                _receive(channel)
                child.unready.remove(channel)
            _send_pickled(request, channel)
        except (OSError, EOFError) as error:
            self._lose(child, channel)
            self.is_of_use = False
            raise NotStarted from error
        try:
            while isinstance(outcome := _receive(channel), _Note):
                _send(answer(outcome.content), channel)
        except (ConnectionError, EOFError):
            cause = f"a helper process ended with the status {self._lose(child, channel)}"
            raise ChildProcessError(errno.ECHILD, cause) from None
        with self._lock:
            child.busy -= 1
            if child in self._children:
                child.idle.append(channel)
            else:
                channel.close()
        if isinstance(outcome, Exception):
            raise outcome
        return cast("Result", outcome)

    def _take_channel(self) -> tuple[_Child, socket.socket]:
        """Of the child with the fewest calls. A new child comes before a second call."""
        with self._lock:
            if self._is_closed:
                raise Cancelled
            child = min(self._children, key=lambda child: child.busy, default=None)
            if not child or (child.busy and len(self._children) < self.width):
                self._children.append(child := _Child(self._calls_each))
            child.busy += 1
            return child, child.idle.pop()

    def _lose(self, child: _Child, channel: socket.socket) -> int:
        channel.close()
        with self._lock:
            if self._is_closed:
                raise Cancelled
            if child in self._children:
                self._children.remove(child)
            return child.reap()


def tell_parent(note: object) -> bool:
    """In a child, for `Processes.call`. Returns whether the call is still wanted."""
    _send(_Note(note), channel := _channel.get())
    return bool(_receive(channel))


def serve(descriptors: list[int]) -> None:
    """A child's whole life. A killed run loses its lock, so nothing of it may go on writing."""
    own_this_process()
    parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # for a library that prompts
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
        spawn(partial(_serve_calls, socket.socket(fileno=descriptor)))
    os.read(parent, 1)
    os._exit(0)


def _serve_calls(channel: socket.socket) -> None:
    _channel.set(channel)
    try:
        with suppress(EOFError, ConnectionError):
            _send("ready", channel)
            while True:
                function, arguments = _receive(channel)
                try:
                    outcome = function(*arguments)
                except (StageinError, OSError) as error:
                    outcome = error
                _send(outcome, channel)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _send(value: object, channel: socket.socket) -> None:
    _send_pickled(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), channel)


def _send_pickled(message: bytes, channel: socket.socket) -> None:
    channel.sendall(len(message).to_bytes(_LENGTH_BYTES))
    channel.sendall(message)


def _receive(channel: socket.socket) -> Any:
    return pickle.loads(_exactly(int.from_bytes(_exactly(_LENGTH_BYTES, channel)), channel))


def _exactly(count: int, channel: socket.socket) -> bytes:
    received = b""
    while len(received) < count:
        if not (more := channel.recv(count - len(received), socket.MSG_WAITALL)):
            raise EOFError
        received += more
    return received
