"""Reads an object as a transfer does: in pieces, several at once."""

import random
import threading
import time
from contextlib import closing

import pytest

from stagein.errors import Cancelled
from stagein.runtime.cancellation import cancel_scope
from stagein.runtime.threads import ThreadPool

NAME = "object.bin"
PIECE = 100_000
CONTENT = random.Random(0).randbytes(8 * PIECE + 123)
OTHER_CONTENT = CONTENT[::-1]
PIECES = 9
ODD_NAMES = ["a[1].bin", "a1.bin", "*", "w?.x", "n#1", "100%", "a%20b", "a+b", "a b", "ü/名.bin"]


def read_at(reader, offset, length=PIECE):
    buffer = bytearray(length)
    reader.read_into(offset, memoryview(buffer))
    return buffer


def fetch(source, stored=None, threads=4):
    stored = stored or source.stat([NAME])[NAME]
    with closing(source.open(stored)) as reader, ThreadPool(threads) as pool:
        offsets = range(0, stored.size, PIECE)
        return b"".join(
            pool.map(lambda at: read_at(reader, at, min(PIECE, stored.size - at)), offsets)
        )


def assert_stops(action, once):
    """Cancels when `once()` holds. Nothing else would end `action` in the time allowed."""
    with cancel_scope() as stop, ThreadPool(1) as pool:
        outcome = pool.submit(action)
        while not once() and not outcome.done():
            time.sleep(0.01)
        threading.Timer(0.1, stop.set).start()
        with pytest.raises(Cancelled):
            outcome.result(timeout=5)
