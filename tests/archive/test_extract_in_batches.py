"""Small files are written out of turn, by several processes. The result must not show it."""

import random
import sys
from contextlib import closing

import pytest

from stagein import machine
from stagein.errors import DataError
from stagein.runtime.processes import Processes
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


def test_a_refusal_names_its_own_member(processes, tmp_path):
    files = [member(str(number), b"x") for number in range(30)]
    with pytest.raises(DataError, match="member '4' has the name of a folder"):
        unpack(tar_of(folder("4"), *files), tmp_path / "root", processes=processes)


@pytest.mark.usefixtures("processes")
@pytest.mark.parametrize("python", ["/bin/false", "/no/such/program"])
def test_where_no_process_starts_the_files_are_written_all_the_same(python, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    archive = tar_of(*(member(str(number), b"x") for number in range(30)))
    with closing(Processes()) as pool:
        entries = unpack(archive, tmp_path / "root", processes=pool)
        assert not pool.is_of_use
    assert len(entries) == 30
    assert_listed(entries, tmp_path / "root", archive)
