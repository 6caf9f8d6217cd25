"""`stagein audit` on every kind of data set."""

import functools
import json

import pytest

from stagein.model import PIECE_BYTES
from tests.auditing.helpers import flip, stage
from tests.support.faulty import FileServer
from tests.support.make_shards import make_shards
from tests.support.make_transfer import TOKENS, make_transfer
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow


def test_rot_is_found_by_name_and_mended_with_few_bytes_from_the_server(stagein, tmp_path):
    generated, dest = make_transfer(tmp_path / "generated", megabytes=24), tmp_path / "dest"
    member = "ruler-500-llama2/4096/vt/validation.jsonl"
    rotten = sorted([f"{TOKENS}train.bin", f"{TOKENS}val.bin", member])
    with FileServer(generated.source) as server:
        stage(f"{server.url}/manifest.json?token=hunter2", dest)
        for path in rotten:
            flip(dest / path)
        stagein("check", dest)
        served = server.script.bytes_served()

        found = stagein("audit", dest, "--no-prefect", "--json", expect=1).json
        assert [problem["path"] for problem in found["problems"]] == rotten
        assert (found["ok"], found["bytes_fetched"]) == (False, 0)
        assert server.script.bytes_served() == served
        assert member in stagein("check", dest, expect=1).stderr

        source = ("--source", f"{server.url}/manifest.json?token=hunter2")
        mended = stagein("audit", dest, "--repair", *source, "--no-prefect", "--json").json
        least = PIECE_BYTES + sum((dest / path).stat().st_size for path in rotten[1:])
        assert (mended["problems"], mended["bytes_fetched"]) == ([], least)
        assert server.script.bytes_served() - served < least + 100_000
    assert tree_of(dest) == generated.expected
    stagein("check", dest)
    kept = [file for file in (dest / ".stagein").rglob("*") if file.is_file()]
    assert not [file for file in kept if b"hunter2" in file.read_bytes()]


@pytest.fixture(scope="module")
def shards_of(tmp_path_factory):
    @functools.cache
    def generate(kind):
        source = make_shards(kind, tmp_path_factory.mktemp(kind), megabytes=0.3).source
        if kind == "mds":  # a few of its hundreds of shards will do
            index = json.loads((source / "index.json").read_text())
            (source / "index.json").write_text(json.dumps(index | {"shards": index["shards"][:3]}))
        return source

    return generate


@pytest.mark.parametrize(
    ("kind", "suffix", "options"),
    [
        ("mds", ".mds", {}),
        ("mds", ".zstd", {"keep_compressed": True}),
        ("webdataset", ".tar", {}),
        ("datacomp", ".parquet", {}),
    ],
)
def test_a_shard_and_an_index_of_each_kind(shards_of, tmp_path, kind, suffix, options):
    staged = stage(shards_of(kind), tmp_path / "dest", **options)
    shard = next(path for path in sorted(staged.whole) if path.endswith(suffix))
    flip(staged.dest / shard)
    result = staged.audit()
    assert [found.path for found in result.problems] == [shard]
    assert sum(group.samples for group in result.groups) == result.receipt.samples > 0
    assert 0 < staged.repair() <= (staged.dest / shard).stat().st_size

    indexes = {path for path in staged.whole if path.endswith(".json")}
    indexes.add(".stagein/catalog/shards.pq")
    for path in indexes:
        flip(staged.dest / path)
    assert set(staged.problems()) == indexes
    assert staged.repair() == 0
    assert staged.audit().version == result.version


def test_reports_are_written_where_asked_and_kept_in_the_destination(stagein, staged, tmp_path):
    names = ("report.html", "report.md", "report.json")
    asked = [f"--report={tmp_path / name}" for name in names]
    stagein("audit", staged.dest, "--sha256", "--node", "gpu-7", "--no-prefect", *asked)
    for name in names:
        kept = staged.dest / ".stagein" / name.replace(".", "-")
        assert (tmp_path / name).read_text() == kept.read_text()
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["ok"], report["method"], report["node"]) == (True, "sha256", "gpu-7")


@pytest.mark.parametrize(
    ("argument", "said"),
    [
        ("--report=report.pdf", ".html, .md or .json"),
        ("--report=nowhere/report.html", "writable folder"),
        ("--source=elsewhere", "Add --repair"),
    ],
)
def test_bad_arguments_are_refused_before_any_reading(stagein, tmp_path, argument, said):
    result = stagein("audit", tmp_path, argument, "--json", expect=2, cwd=tmp_path)
    assert said in result.json["error"]
    assert result.json["problems"] == []
