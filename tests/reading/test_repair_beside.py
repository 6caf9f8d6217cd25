"""A repair gives the staged version, whatever lies beside its manifest."""

import pytest

import stagein as api
from tests.reading.test_beside import WRONG, as_mds, as_sums, sums
from tests.reading.test_staging_lists import flip_a_byte, sync
from tests.shards.helpers import put
from tests.support.trees import tree_of


@pytest.mark.parametrize("describe", [as_sums, as_mds])
@pytest.mark.parametrize("is_lost", [False, True])
def test_a_repair_needs_no_exclude_for_what_the_sync_left_out(describe, is_lost, tmp_path):
    source, dest = tmp_path / "source", tmp_path / "dest"
    _, name = describe(source)
    put(source / "other.tar", WRONG)
    sums(source / f"{name}.md5", {name: WRONG}, "md5")
    sync(source, dest, exclude=["other.tar", "*.md5"])
    whole = tree_of(dest)
    if is_lost:
        (dest / name).unlink()
    else:
        flip_a_byte(dest / name, -1)
    assert api.audit(dest, repair=True, no_prefect=True)
    assert tree_of(dest) == whole
