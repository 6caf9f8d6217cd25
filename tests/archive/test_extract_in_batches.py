"""Small files are written out of turn, by several processes. The result must not show it."""

import os
import random
from contextlib import closing

import pytest

from stagein import machine
from stagein.errors import DataError
from stagein.processes import Processes
from stagein.transfer import untar_batches
from tests.archive.tars import folder, hard_link, link, member, tar_of, unpack
from tests.archive.test_extract import assert_listed, describe


@pytest.fixture(scope="module")
def processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "cores", lambda: 3)
        patch.setattr(untar_batches, "FILES_BEFORE_PROCESSES", 0)
        patch.setattr(untar_batches, "BATCH_FILES", 3)
        with closing(Processes()) as pool:
            yield pool


def tangle(seed):
    """Few names, so that members replace, link to and lie under those still on their way."""
    rng = random.Random(seed)
    members, files = [], []
    for number in range(60):
        name = f"{rng.choice('abc')}/{rng.randrange(25)}"
        draw = rng.random()
        if draw < 0.03:
            members.append(link(name, "elsewhere"))
        elif draw < 0.06 and files:
            members.append(hard_link(name, rng.choice(files)))
        elif draw < 0.07:
            members.append(folder(name))
        elif draw < 0.08:
            members.append(member(f"{name}/below", b"x"))
        else:
            members.append(member(name, b"%d" % number))
            files.append(name)
    return tar_of(*members)


def outcome(archive, root, **options):
    try:
        entries = unpack(archive, root, **options)
    except DataError:
        assert not os.listdir(root)
        return None
    assert_listed(entries, root, archive)
    return [entry for entry in entries if entry.kind != "folder"], describe(root)


def test_the_result_is_that_of_writing_one_by_one(processes, tmp_path, monkeypatch):
    refused = 0
    for seed in range(80):
        archive = tangle(seed)
        in_batches = outcome(archive, tmp_path / f"batches-{seed}", processes=processes)
        with monkeypatch.context() as patch:
            patch.setattr(untar_batches, "BATCH_FILES", 1)
            assert in_batches == outcome(archive, tmp_path / f"alone-{seed}"), seed
        refused += in_batches is None
    assert 10 < refused < 70


def test_a_refusal_names_its_own_member_and_spares_others_files(processes, tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    (root / "4").write_text("another item's")
    with pytest.raises(DataError, match="member '4' has the same path as another file"):
        unpack(tar_of(*(member(str(n), b"x") for n in range(30))), root, processes=processes)
    assert {file.name: file.read_text() for file in root.iterdir()} == {"4": "another item's"}


def test_a_cut_leaves_nothing_of_the_batches_on_their_way(processes, tmp_path):
    archive = tar_of(*(member(f"d/{n}", b"x") for n in range(30)))
    with pytest.raises(DataError, match="cut short"):
        unpack(archive[: 1024 * 20 + 100], tmp_path / "root", processes=processes)
    assert not os.listdir(tmp_path / "root")
