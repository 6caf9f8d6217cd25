import pytest

from tests.auditing.helpers import JOINED_BYTES, PART_BYTES, noise, small_files, stage, write_source


@pytest.fixture
def staged(tmp_path):
    """Files, links and folders of every sort, from a plain tarball that is split."""
    source = write_source(tmp_path / "source", small_files(), split={"tree.tar": 20_000})
    return stage(source, tmp_path / "dest", mutable=("zipped/log",))


@pytest.fixture
def joined(tmp_path):
    """`big.bin`, of three pieces in two parts."""
    files, split = {"big.bin": noise(JOINED_BYTES)}, {"big.bin": PART_BYTES}
    return stage(write_source(tmp_path / "source", files, split), tmp_path / "dest")
