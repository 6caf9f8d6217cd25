"""A step that is allowed, but is more often a slip: a person is asked, and a script is warned."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from stagein.errors import UsageError

_log = logging.getLogger(__name__)
_ask: ContextVar[Callable[[str], bool] | None] = ContextVar("ask", default=None)


@contextmanager
def asking(ask: Callable[[str], bool] | None) -> Iterator[None]:
    """Lets the work inside put its questions to `ask`."""
    token = _ask.set(ask)
    try:
        yield
    finally:
        _ask.reset(token)


def confirm(warning: str) -> None:
    """Raises if a person is there and says no. With nobody to ask, it logs the warning."""
    if (ask := _ask.get()) is None:
        _log.warning("%s", warning)
    elif not ask(warning):
        raise UsageError("Not confirmed, so nothing was deleted.")
