"""The read window: its size on different links, and how much of it a stream takes."""

import threading
from concurrent.futures import Future
from contextlib import closing
from unittest.mock import Mock

import pytest

from stagein.model import PIECE_BYTES, Item, SourceObject
from stagein.transfer.stream import Stream
from stagein.transfer.window import SMALLEST, Window


@pytest.fixture
def window():
    with closing(Window()) as opened:
        opened.note_demand(starved=True)
        yield opened


@pytest.mark.parametrize("lucky", [0.01, 0.4])
def test_one_quick_piece_does_not_keep_the_window_small(window, lucky):
    window.note_piece(lucky)
    for _ in range(200):
        window.note_piece(1.0)
    assert window.size == window.largest


def test_the_window_shrinks_when_pieces_slow_each_other_down(window):
    for seconds in [0.1] * 50 + [0.5] * 100:
        window.note_piece(seconds)
    assert window.size == SMALLEST


@pytest.mark.parametrize("is_link_full", [True, False])
def test_for_peers_the_window_grows_only_while_that_helps(window, is_link_full):
    window.feed_peers()
    for _ in range(100):
        window.note_piece(window.size if is_link_full else 1.0)
    assert window.size == (4 if is_link_full else window.largest)


def stream_through(window, fill, pieces):
    item = Item("large.tar", (SourceObject("large.tar", pieces * PIECE_BYTES),))
    reader = Mock(item=item, context=Mock(window=window), fill=fill)
    return closing(Stream(reader, Mock(parts=range(1), updaters=[]), lambda _: None))


def test_a_slow_sink_gets_no_more_buffers_when_the_window_grows(window):
    (read := Future()).set_result(None)
    window.readers = Mock(submit=Mock(return_value=read))  # every piece is there at once
    ahead = []
    with stream_through(window, None, 60) as stream:
        for piece in stream.pieces:
            ahead.append(window.readers.submit.call_count - piece.number)
            window.size = window.largest
    assert max(ahead) == SMALLEST


def test_a_sink_that_waits_gets_all_that_the_window_has_grown_to(window):
    together = threading.Barrier(window.largest, timeout=60)

    def fill(_):
        window.note_piece(1.0)
        together.wait()

    with stream_through(window, fill, window.largest) as stream:
        assert len([piece.number for piece in stream.pieces]) == window.largest
