"""The lists and look-ups that move to disk behave as those in memory do."""

import json
import pickle
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagein import spool
from stagein.errors import DestinationError
from stagein.spool import Index, Keys, Spool, Subset, json_list, sorted_spool

NAMES = st.lists(st.sampled_from(["", "a", "a\0b", "a/b", "é", "\udce9", "\ud800", "1"]))


@pytest.fixture(autouse=True, scope="module")
def small_pages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "MOST_IN_MEMORY", 7)
        patch.setattr(spool, "PAGE_VALUES", 3)
        yield


@given(st.lists(st.integers(), max_size=200), st.booleans(), st.data())
def test_a_spool_is_a_list(values, bulky, data):
    kept = Spool(values[:5], bulky)
    for value in values[5:]:
        kept.append(value)
    assert (list(kept), len(kept), kept) == (values, len(values), values)
    assert [kept[at] for at in range(-len(values), len(values))] == values * 2
    where = data.draw(st.slices(len(values)))
    assert list(kept[where]) == values[where]
    assert pickle.loads(pickle.dumps(kept)) == values
    assert Subset.where(kept, lambda value: value % 2) == [v for v in values if v % 2]
    assert "".join(json_list(kept)) == json.dumps(values)


@given(st.lists(st.booleans(), max_size=40))
def test_a_patch_changes_only_the_copy(changes):
    kept = Spool(range(len(changes)))
    copy = kept.patched((at, "new") for at, is_changed in enumerate(changes) if is_changed)
    assert list(copy) == ["new" if is_changed else at for at, is_changed in enumerate(changes)]
    assert list(kept) == list(range(len(changes)))


@given(st.lists(st.integers(0, 99), max_size=60))
def test_sorting_is_stable(values):
    for given_as in (values, sorted(values)):
        assert sorted_spool(given_as, lambda v: v // 10) == sorted(given_as, key=lambda v: v // 10)


@given(NAMES, NAMES)
def test_keys_are_a_set_with_positions(names, others):
    keys = Keys(names)
    assert (set(keys), len(keys), bool(keys)) == (set(names), len(set(names)), bool(names))
    assert set(set(others) & keys) == set(others) & set(names)
    places = {name: [at for at, each in enumerate(names) if each == name] for name in names}
    assert sorted(map(list, keys.repeats())) == sorted(p for p in places.values() if p[1:])
    index = Index(list(enumerate(names)), lambda pair: pair[1])
    for name in others:
        assert keys.positions(name) == places.get(name, [])
        assert index.get(name) == ((names.index(name), name) if name in names else None)


def test_only_a_long_list_needs_a_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert len(Spool(range(7))) == 7
    with pytest.raises(DestinationError, match="Set TMPDIR"):
        Spool(range(9))
