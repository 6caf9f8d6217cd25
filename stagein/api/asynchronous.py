"""Calls from asyncio."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

from stagein.runtime.cancellation import cancel_scope
from stagein.runtime.threads import spawn

P = ParamSpec("P")
R = TypeVar("R")


async def run_async(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls a function of stagein in a thread, and stops it if the awaiting task is cancelled.

    The task ends only once the call has, so that the destination is free for the next one.
    `asyncio.to_thread` would leave the call running.
    """
    with cancel_scope() as stop:
        call = asyncio.wrap_future(spawn(lambda: function(*args, **kwargs)))
    try:
        await asyncio.wait([call])
    except asyncio.CancelledError:
        stop.set()
        while not call.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([call])
        call.exception()  # or asyncio logs that nobody has seen it
        raise
    return call.result()
