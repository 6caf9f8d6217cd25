"""A parallel map that keeps its order and a bounded amount of work in flight."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, wait
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def map_ahead(
    pool: Executor, work: Callable[[_In], _Out], inputs: Iterable[_In], most: int
) -> Generator[_Out, None, None]:
    """At most `most` results exist at once, with the one in use. Closing waits for the rest."""
    flying: deque[Future[_Out]] = deque()
    try:
        for value in inputs:
            flying.append(pool.submit(work, value))
            if len(flying) == most:
                yield flying.popleft().result()
        while flying:
            yield flying.popleft().result()
    finally:
        wait([future for future in flying if not future.cancel()])
