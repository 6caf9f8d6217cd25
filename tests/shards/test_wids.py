"""wids has a tar reader of its own. stagein warns of just those shards that it misreads."""

import io
import json
import tarfile

import pytest

from tests.support import loaders

PAX, GNU, USTAR = tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT


def pairs(*keys):
    return [f"{key}.{field}" for key in keys for field in ("jpg", "txt")]


# Each has three samples.
READ = {
    "plain": (PAX, pairs("a", "b", "c")),
    "100-bytes": (PAX, pairs(*("k" * 95 + end for end in "abc"))),
    "utf-8-in-the-header": (GNU, pairs("東", "京", "é")),
    "readme": (PAX, ["README", *pairs("a", "b", "c")]),
}
MISREAD = {
    "not-ascii": (PAX, pairs("東", "京", "é")),
    "101-bytes": (PAX, pairs(*("k" * 96 + end for end in "abc"))),
    "long": (PAX, pairs(*("k" * 120 + end for end in "abc"))),
    "gnu-long": (GNU, pairs(*("k" * 120 + end for end in "abc"))),
    "ustar-prefix": (USTAR, pairs(*(start * 120 + "/k" for start in "abc"))),
    "latin-1": (GNU, pairs("a", "b", "caf\udce9")),
    "repeated": (PAX, pairs("a", "b", "a")),
    "macos": (PAX, ["._a.jpg", *pairs("a", "b", "c")]),
}


@pytest.mark.server
def test_the_warning_names_each_shard_that_wids_misreads(sync, tmp_path, dest):
    source, shards = tmp_path / "source", READ | MISREAD
    source.mkdir()
    for name, (dialect, members) in shards.items():
        with tarfile.open(source / f"{name}.tar", "w", format=dialect) as tar:
            for member in members:
                tar.addfile(tarfile.TarInfo(member), io.BytesIO())
    listed = [{"file": f"{name}.tar", "pairs": 3} for name in shards]
    (source / "manifest.json").write_text(json.dumps({"shards": listed}))
    sync(source)
    warnings = json.loads((dest / ".stagein/receipt").read_text())["warnings"]
    assert {text.split(".tar:")[0] for text in warnings if " wids " in text} == set(MISREAD)

    jobs = [(f"{job}_fields", dest / f"{n}.tar") for n in shards for job in ("webdataset", "wids")]
    answers = loaders.ask(*jobs)
    agree = map(list.__eq__, answers[::2], answers[1::2])
    assert {name for name, same in zip(shards, agree, strict=True) if same is True} == set(READ)
