"""Every thread starts here, with its starter's context: its cancel scope, progress and flow run."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from typing import ParamSpec, TypeVar

from stagein import machine
from stagein.errors import Cancelled
from stagein.runtime.cancellation import POLL_SECONDS, cancel_scope, raise_if_cancelled

P = ParamSpec("P")
In = TypeVar("In")
Out = TypeVar("Out")


def io_threads() -> int:
    """How many threads keep a disk or a link busy: each needs several requests waiting."""
    return max(8, machine.cores())


class ThreadPool(ThreadPoolExecutor):
    def submit(self, fn: Callable[P, Out], /, *args: P.args, **kwargs: P.kwargs) -> Future[Out]:
        return super().submit(copy_context().run, lambda: fn(*args, **kwargs))

    def imap(
        self, function: Callable[[In], Out], values: Iterable[In], ahead: float = math.inf
    ) -> Generator[Out, None, None]:
        """Yields the results in order. At most `ahead` exist at once, with the one in use.

        The first error, or closing the generator, cancels the other calls and waits for them.
        """
        abort, errors = threading.Event(), []

        def call(value: In) -> Out:
            with cancel_scope(abort):
                try:
                    raise_if_cancelled()
                    return function(value)
                except BaseException as error:
                    errors.append(error)
                    abort.set()
                    raise

        running: deque[Future[Out]] = deque()
        try:
            for value in values:
                running.append(self.submit(call, value))
                if len(running) >= ahead:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        except Cancelled as cancelled:
            raise errors[0] if errors else cancelled from None
        finally:
            abort.set()
            wait([future for future in running if not future.cancel()])


def parallel_map(
    function: Callable[[In], Out], values: Iterable[In], width: int, ahead: float = math.inf
) -> Generator[Out, None, None]:
    """`ThreadPool.imap`, on `width` threads that end with it."""
    with ThreadPool(width) as pool:
        yield from pool.imap(function, values, ahead)


def cpu_map(function: Callable[[In], Out], values: Iterable[In]) -> Generator[Out, None, None]:
    """`parallel_map` with a thread for each core, and few results waiting in memory."""
    return parallel_map(function, values, machine.cores(), ahead=2 * machine.cores() + 1)


def spawn(function: Callable[[], Out]) -> Future[Out]:
    """Calls `function` in a thread that, unlike a pool's, does not keep the process alive."""
    future: Future[Out] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return future


@contextmanager
def in_background(function: Callable[[], Out]) -> Iterator[Future[Out]]:
    """Calls `function` beside the block, whose end cancels the call and waits for it."""
    with cancel_scope() as ended:
        outcome = spawn(function)
    try:
        yield outcome
    finally:
        ended.set()
        wait([outcome])


def result_of(
    future: Future[Out],
    checkpoint: Callable[[], None] = raise_if_cancelled,
    timeout: float = math.inf,
) -> Out:
    """Waits for the result, unless `checkpoint` raises or the time is up."""
    deadline = time.monotonic() + timeout
    while not wait([future], POLL_SECONDS).done:
        checkpoint()
        if time.monotonic() > deadline:
            raise TimeoutError(f"no answer for {timeout:g} s")
    return future.result()


def interruptibly(
    call: Callable[[], Out], timeout: float = math.inf, discard: Callable[[], object] = lambda: None
) -> Out:
    """Makes a blocking call cancellable, by making it in a thread that can be left behind.

    If no result is returned, `discard` runs once the call has ended.
    """
    raise_if_cancelled()
    outcome = spawn(call)
    try:
        return result_of(outcome, timeout=timeout)
    except BaseException:
        outcome.add_done_callback(lambda _: discard())
        raise


@contextmanager
def repeating(action: Callable[[], object], seconds: float, join: bool = True) -> Iterator[None]:
    """Calls `action` in the background at this interval, for as long as the block lasts.

    Without `join`, a call that hangs is left behind.
    """
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            try:
                action()
            except Exception as error:  # or it would end for good, and unseen
                logging.getLogger(__name__).warning("A background job failed: %r", error)

    thread = spawn(repeat)
    try:
        yield
    finally:
        ended.set()
        if join:
            wait([thread])
