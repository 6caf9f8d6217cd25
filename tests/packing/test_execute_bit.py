import json

import pytest

from tests.packing.folders import fill
from tests.support.handmade import MIB, noise

pytestmark = pytest.mark.slow
FILES = {"run.sh": b"#!/bin/sh\n", "joined": noise(3 * MIB), "large": noise(MIB + 1), "data": b"d"}
PROGRAMS = {"run.sh", "joined", "large"}


@pytest.fixture
def data(tmp_path):
    fill(tmp_path / "data", FILES)
    for name in PROGRAMS:
        (tmp_path / "data" / name).chmod(0o744)
    return tmp_path / "data"


@pytest.fixture
def pack_and_sync(stagein, tmp_path, data, dest):
    def run(**options):
        out, env = tmp_path / "out", {"XDG_CACHE_HOME": tmp_path}
        stagein("pack", data, out, "--part-bytes", "2MiB", env=env)
        return stagein("sync", out, dest, "--no-prefect", "--json", **options).json

    return run


def programs(dest):
    return {name for name in FILES if (dest / name).stat().st_mode & 0o111}


def test_the_bit_is_kept_as_the_umask_allows(pack_and_sync, dest):
    pack_and_sync(umask=0o027)
    modes = {name: (dest / name).stat().st_mode & 0o777 for name in FILES}
    assert modes == dict.fromkeys(PROGRAMS, 0o750) | {"data": 0o640}


def test_a_change_of_the_bit_alone_reaches_the_node(pack_and_sync, data, dest):
    version = pack_and_sync()["version"]
    (data / "run.sh").chmod(0o644)
    (data / "data").chmod(0o755)
    result = pack_and_sync()
    assert (result["staged"], result["version"]) == (2, version)
    assert programs(dest) == {"joined", "large", "data"}


def test_the_manifest_only_gains_a_key_where_the_bit_is_set(pack_and_sync, stagein, tmp_path):
    pack_and_sync()
    file = tmp_path / "out/manifest.json"
    manifest = json.loads(file.read_text())
    entries = manifest["files"] | manifest["joins"]
    assert {name for name, entry in entries.items() if "executable" in entry} == PROGRAMS
    entries["run.sh"]["executable"] = "yes"
    file.write_text(json.dumps(manifest))
    assert (
        "executable is 'yes', but must be true or false" in stagein("plan", file, expect=2).stderr
    )


def test_a_repair_keeps_the_bit(pack_and_sync, stagein, dest):
    pack_and_sync()
    for name in ("run.sh", "joined", "data"):
        (dest / name).unlink()
    (dest / "large").write_bytes(bytes(MIB + 1))
    stagein("audit", dest, "--repair", "--no-prefect")
    assert programs(dest) == PROGRAMS


def test_an_adopted_file_gets_the_bit(pack_and_sync, dest):
    fill(dest, FILES)
    assert pack_and_sync()["bytes_fetched"] == 0
    assert programs(dest) == PROGRAMS


def test_a_staged_file_gains_the_bit_without_a_fetch(pack_and_sync, stagein, data, dest):
    pack_and_sync()
    (data / "data").chmod(0o755)
    assert pack_and_sync()["bytes_fetched"] == 0
    assert programs(dest) == set(FILES)
    stagein("check", dest)
