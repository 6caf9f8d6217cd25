"""The first release and this one, each on what the other has written."""

import pytest

from stagein.errors import DestinationError
from stagein.packing import cuts
from tests.packing.folders import fill, packed, synced, whole_tree
from tests.support.handmade import noise

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def released(release):
    return release("ca5ae7c")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(cuts, "LEAST_BYTES", 4096)
    files = {f"deep/set/{number:02}": noise(700, number) for number in range(30)}
    files |= {"big": noise(50_000), "small": b"small", "link": "big", "deep/set/link": "00"}
    return fill(tmp_path / "data", files | {"manifest.json": b"mine", "empty": None})


def test_it_stages_a_first_pack_and_an_update(released, s3, data, dest):
    url = s3.new_url()
    packed(data, url, tarred=["deep/set"], part_bytes=4000)
    released("sync", url, dest, "--no-prefect")
    assert whole_tree(dest) == whole_tree(data)

    (data / "deep/set/20").unlink()
    fill(data, {"big": noise(50_000) + b"more", "small": b"other", "copy": b"small"})
    fill(data, {"twin": b"mine", "deep/set/10": noise(20_000), "deep/set/\udcff": b"odd"})
    update = packed(data, url)
    released("sync", url, dest, "--no-prefect", "--prune")
    released("check", dest, "--expect", update.version)
    assert whole_tree(dest) == whole_tree(data)


def test_what_it_packed_is_not_written_again(released, machine, data, out, dest):
    released("pack", data, out, "--tar", "deep/set", "--part-bytes", 4000)
    staged = synced(out, dest)
    machine("b")
    same = packed(data, out)
    assert (same.bytes_written, same.version) == (0, staged.version)
    assert same.created == staged.receipt.origin.created
    assert packed(fill(data, {"big": noise(50_000) + b"more"}), out).written == {"big": 2004}
    machine("a")
    with pytest.raises(DestinationError, match="has changed since"):  # as its log shows
        packed(fill(data, {"small": b"other"}), out)

    machine("b")
    assert len(packed(fill(data, {"deep/set/10": b"splits the tarball"}), out).written) > 5
    assert len(packed(fill(data, {"deep/set/20": b"moves one"}), out).written) == 1
    assert synced(out, dest).left_over == 0
    assert whole_tree(dest) == whole_tree(data)


@pytest.mark.parametrize("is_finished", [True, False])
def test_its_log_still_says_what_is_this_machines(released, is_finished, data, out):
    released("pack", data, out, "--part-bytes", 4000)
    if not is_finished:
        (out / "manifest.json").unlink()
    result = packed(fill(data, {"small": b"other"}), out, part_bytes=4000)
    assert result.written == {"small": 5}
