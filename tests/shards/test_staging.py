"""The three shard manifests through `sync` and `plan`."""

import json
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.shards.helpers import catalog, catalogued_samples, edited, pairs, put
from tests.support import loaders
from tests.support.mock_hub import MockHub
from tests.support.trees import MANIFESTS, sha256_of, tree_of

INDEXES = {
    "mds": {"index.json"},
    "webdataset": {"shardindex.json", "sizes.json"},
    "datacomp": set(),
}


def assert_staged(dest, source, kind):
    tree = tree_of(dest)
    assert tree.keys() - source.expected.keys() == INDEXES[kind]
    assert {path: tree.get(path) for path in source.expected} == source.expected
    assert catalogued_samples(dest) == source.samples


@pytest.mark.parametrize("kind", INDEXES)
def test_each_kind_stages_alike_from_a_folder_and_from_s3(
    kind, generated, sync, dest, s3, tmp_path
):
    source, other = generated(kind), tmp_path / "other"
    first, second = sync(source.source), sync(s3.upload(source.source), to=other)
    assert_staged(dest, source, kind)
    assert_staged(other, source, kind)
    assert first.json["version"] == second.json["version"]
    assert "warning" not in first.stderr

    shards, starts = catalog(dest, "shards"), {}
    for number, (shard, _, _) in enumerate(source.samples):
        starts.setdefault(shard, number)
    counts = Counter(shard for shard, _, _ in source.samples)
    assert [(s["path"], s["format"], s["samples"], s["first_index"]) for s in shards] == [
        (path, kind, counts[path], start) for path, start in starts.items()
    ]
    assert sync(source.source).json["staged"] == 0


@pytest.mark.slow
def test_the_real_loaders_read_every_sample_in_order(generated, sync, stagein, tmp_path):
    mds, packed, tars = (tmp_path / name for name in ("mds", "packed", "tars"))
    sync(generated("mds").source, to=mds)
    sync(generated("mds").source, "--keep-compressed", to=packed)
    sync(generated("webdataset").source, to=tars)
    assert not list(packed.rglob("*.mds"))
    assert {row["offset"] for row in catalog(packed, "samples")} == {None}

    names = json.loads((tars / "sizes.json").read_text())
    answers = loaders.ask(
        ("generated_mds", mds),
        ("generated_mds", packed),
        ("webdataset", [tars / name for name in names]),
        ("wids", tars / "shardindex.json"),
    )
    for kind, answer in zip(("mds", "mds", "webdataset", "webdataset"), answers, strict=True):
        assert answer == [[key, digest] for _, key, digest in generated(kind).samples]
    assert names == Counter(shard for shard, _, _ in generated("webdataset").samples)
    for folder in (mds, packed, tars):
        stagein("check", folder)


def test_a_subset_is_rebuilt_from_a_copy_of_its_upstream(generated, sync, dest):
    source = generated("webdataset")
    sync(source.source / "manifest.json", "--from", source.upstream)
    assert_staged(dest, source, "webdataset")
    stated = json.loads((source.source / "manifest.json").read_text())["groups"]
    groups = Counter(shard["group"] for shard in catalog(dest, "shards"))
    assert groups == {name: totals["shards"] for name, totals in stated.items()}


def test_a_subset_without_a_copy_is_rebuilt_from_the_hub(generated, sync, dest, tmp_path):
    source = generated("webdataset")
    lone = put(tmp_path / "lone" / "manifest.json", (source.source / "manifest.json").read_bytes())
    with MockHub() as hub:
        with edited(lone) as manifest:
            repo = f"datasets/{manifest['source_repo']}"
            upstream = {file.name: file.read_bytes() for file in source.upstream.iterdir()}
            manifest["source_revision"] = hub.commit(repo, upstream)
        hub.commit(repo, dict.fromkeys(upstream, pairs("newer")))
        sync(lone, env=hub.env)
        asked = {request.name.rpartition("/")[2] for request in hub.script.requests(method=None)}
    assert_staged(dest, source, "webdataset")
    assert asked & upstream.keys() == upstream.keys() - set(manifest["dropped_source_shards"])
    tars = [row for row in catalog(dest, "files") if row["path"].startswith("sa_")]
    assert {(row["verified_by"], row["host"], row["created"]) for row in tars} == {
        ("sha256", manifest["source_repo"], manifest["source_revision"])
    }


def test_datacomp_folders_may_be_relative_to_the_manifests_parent(copy_of, sync, dest):
    source = copy_of("datacomp")
    sync(shutil.move(source.source / "merged_info.json", source.source / "datacomp_metadata"))
    assert_staged(dest, source, "datacomp")


def test_a_selection_of_datacomp_keeps_its_global_indexes(generated, sync, dest):
    source = generated("datacomp")
    sync(source.source, "--only", "*/shard_10")
    assert [(row["index"], row["key"]) for row in catalog(dest, "samples")] == [
        (number, key) for number, (path, key, _) in enumerate(source.samples) if "shard_10/" in path
    ]


def test_the_index_of_a_selection_covers_it_with_sha256(generated, sync, dest):
    source = generated("mds")
    sync(source.source, "--only", "arxiv_0069*")
    entries = json.loads((dest / "index.json").read_text())["shards"]
    assert [(e["raw_data"]["basename"], e["raw_data"]["hashes"]["sha256"]) for e in entries] == [
        (path, digest) for path, digest in source.expected.items() if path.startswith("arxiv_0069")
    ]
    assert {(entry["compression"], entry["zip_data"]) for entry in entries} == {(None, None)}


def test_plan_reads_the_real_manifests(stagein):
    names = ("mds-index", "webdataset-subset", "datacomp-merged_info")
    plans = [stagein("plan", MANIFESTS / f"{name}.json", "--json").json for name in names]
    assert [(plan["kind"], plan["samples"]) for plan in plans] == [
        ("mds", 805_405),
        ("webdataset", 1_000_000),
        ("datacomp", 12_800_000),
    ]
    assert round(plans[0]["bytes_to_fetch"] / 1e9, 1) == 5.5
    assert round(plans[0]["peak_disk_bytes"] / 1e9, 1) == 21.6


def cut_short(kind, file, source):
    size, count = file.stat().st_size, samples_in(file, source)
    file.write_bytes(file.read_bytes()[: 2048 + 700 if kind == "webdataset" else size // 2])
    figures = {"mds": [size, size // 2], "webdataset": [1, count], "datacomp": [size // 2]}
    return 4, file.name.removesuffix(".zstd"), figures[kind]


def miscount(kind, file, source):
    count = samples_in(file, source)
    if kind == "mds":
        with edited(source.source / "index.json") as index:
            index["shards"][0]["samples"] += 7
        return 4, file.stem, [count, count + 7]
    if kind == "webdataset":
        file.write_bytes(pairs(*range(count + 7)))
        return 4, file.name, [count, count + 7]
    pq.write_table(pa.concat_tables([pq.read_table(file)] * 2), file)
    stated = sum("shard_0/" in shard for shard, _, _ in source.samples)
    return 4, "shard_0/metadata", [stated, stated + count]


def remove(kind, file, source):
    file.unlink()
    if kind != "datacomp":
        return 3, file.name, []
    stated = sum("shard_0/" in shard for shard, _, _ in source.samples)
    return 4, "shard_0/metadata", [stated, stated - samples_in(file, source)]


def samples_in(file, source):
    path = str(file.relative_to(source.source)).removesuffix(".zstd")
    return sum(shard == path for shard, _, _ in source.samples)


@pytest.mark.parametrize("spoil", [cut_short, miscount, remove])
@pytest.mark.parametrize("kind", INDEXES)
def test_a_bad_shard_fails_with_its_name_and_both_figures(kind, spoil, copy_of, sync, dest):
    source = copy_of(kind)
    file = source.source / (source.samples[0][0] + (".zstd" if kind == "mds" else ""))
    code, name, figures = spoil(kind, file, source)
    neighbours = {"mds": "arxiv_0088*", "webdataset": "sa_0000*", "datacomp": "*"}[kind]
    error = sync(source.source, "--only", neighbours, expect=code).json["error"]
    assert name in error
    assert all(f" {figure:,}" in error.replace("(", " ") for figure in figures), (figures, error)
    assert tree_of(dest) == {}


def test_a_failed_update_leaves_the_staged_shards(copy_of, sync, stagein, dest):
    source = copy_of("webdataset")
    sync(source.source)
    put(source.source / "sa_000027.tar", pairs("only"))
    sync(source.source, expect=4)
    stagein("check", dest)
    assert sha256_of(dest / "sa_000027.tar") == source.expected["sa_000027.tar"]


def test_oddities_in_and_across_shards_are_warnings(sync, dest, tmp_path):
    contents = {"a.tar": pairs("k", "l", "k"), "b.tar": pairs("m", "l")}
    for name, content in contents.items():
        put(tmp_path / "source" / name, content)
    manifest = {"shards": [{"file": "a.tar", "pairs": 3}, {"file": "b.tar", "pairs": 2}]}
    result = sync(put(tmp_path / "source" / "manifest.json", json.dumps(manifest).encode()))
    assert "a.tar: 1 duplicate key, such as 'k'" in result.stderr
    assert "b.tar: 1 duplicate key from earlier shards, such as 'l' of a.tar" in result.stderr
    assert [row["key"] for row in catalog(dest, "samples")] == list("klkml")
