"""Child processes, for work that the interpreter's lock would hold to one core.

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
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import IO, Any, TypeVar

from stagein import machine
from stagein.errors import Cancelled, StageinError

Result = TypeVar("Result")
_POLL_SECONDS = 0.2
_CHILD_BYTES = 100 << 20
_LENGTH_BYTES = 8


class Processes:
    """At most one for each core, each started when there is work for it."""

    def __init__(self) -> None:
        self.width = max(1, min(machine.cores(), machine.memory_bytes() // 4 // _CHILD_BYTES))
        self._callers = ThreadPoolExecutor(self.width, "process")
        self._children: dict[int, subprocess.Popen[bytes]] = {}  # one for each caller
        self._lock = threading.Lock()
        self._is_closed = False

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """`function` is a module's. If its process dies, the result is a ChildProcessError."""
        with self._lock:
            if self._is_closed:
                raise Cancelled
            return self._callers.submit(self._call, function, arguments)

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
        child = self._child()
        assert child.stdin
        assert child.stdout
        try:
            _send((function, arguments), child.stdin)
            outcome: Result | Exception = _receive(child.stdout)
        except (EOFError, BrokenPipeError):
            with self._lock:
                if self._is_closed:
                    raise Cancelled from None
                del self._children[threading.get_ident()]
            cause = f"a helper process ended with the status {_reap(child)}"
            raise ChildProcessError(errno.ECHILD, cause) from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _child(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise Cancelled
            if (caller := threading.get_ident()) not in self._children:
                self._children[caller] = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ
                    | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                    start_new_session=True,  # Ctrl-C is the parent's to handle
                )
            return self._children[caller]


def awaited(future: Future[Result], checkpoint: Callable[[], None]) -> Result:
    """Its result, unless `checkpoint` raises meanwhile."""
    checkpoint()
    while not wait([future], _POLL_SECONDS).done:
        checkpoint()
    return future.result()


def serve() -> None:
    """A child's whole life."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    replies = open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)  # what a library prints must not pass for a reply
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = _receive(sys.stdin.buffer)
            try:
                outcome = function(*arguments)
            except (StageinError, OSError) as error:
                outcome = error
            _send(outcome, replies)
    os._exit(0)


def _end_with_parent() -> None:
    """A killed run loses its lock, so nothing of it may go on writing."""
    watch = select.poll()
    watch.register(sys.stdin, select.POLLHUP)
    watch.poll()
    os._exit(0)


def _send(value: object, pipe: IO[bytes]) -> None:
    message = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    pipe.write(len(message).to_bytes(_LENGTH_BYTES) + message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Any:
    length = int.from_bytes(pipe.read(_LENGTH_BYTES))
    if not length or len(message := pipe.read(length)) < length:
        raise EOFError
    return pickle.loads(message)


def _reap(child: subprocess.Popen[bytes]) -> int:
    with suppress(BrokenPipeError), child:
        pass
    return child.wait()
