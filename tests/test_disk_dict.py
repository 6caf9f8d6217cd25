"""The dict that moves to disk behaves as the one in memory does."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagein import disk_dict
from stagein.disk_dict import DiskDict

KEYS = ["", "a", "a\0b", "a/b", "a.b", "é", "\udce9", "\ud800", "\uffff", "\U00010000", "1"]


@pytest.fixture(autouse=True, scope="module")
def small_pages():
    with mock.patch.multiple(disk_dict, MOST_IN_MEMORY=3, _READ_AT_ONCE=2):
        yield


@given(st.lists(st.tuples(st.sampled_from(KEYS), st.none() | st.integers())))
def test_it_is_a_dict(changes):
    kept, plain = DiskDict(), {}
    for key, value in changes:
        if value is None:
            assert kept.pop(key, None) == plain.pop(key, None)
        else:
            kept[key] = plain[key] = value
    assert [(kept.get(key), key in kept) for key in KEYS] == [
        (plain.get(key), key in plain) for key in KEYS
    ]
    assert (bool(kept), len(kept)) == (bool(plain), len(plain))
    assert list(kept.items()) == list(plain.items())
    assert list(kept.sorted_items()) == sorted(plain.items())
    for key, value in kept.items():
        kept[key] = value + 1
    assert list(kept.values()) == [value + 1 for value in plain.values()]
