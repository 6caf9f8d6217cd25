"""The read window, fed with the times that pieces take on different links."""

from contextlib import closing

import pytest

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
