"""--split, --exclude and --decompress."""

import json
import random
import shutil

import pytest

from stagein.shards.shares import deal, find_groups
from tests.shards.helpers import catalog, catalogued_samples, pairs, put, small_mds, write_mds_set
from tests.shards.test_found import transfer_source
from tests.support import loaders
from tests.support.command import require_loaders
from tests.support.make_shards import tar_of
from tests.support.trees import tree_of

slow = pytest.mark.slow
IDS = [str(100 * worker + number) for worker in range(4) for number in range(30)]


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """Four sets from the real writers: raw, compressed in two ways, and with .meta files."""
    require_loaders()
    root = tmp_path_factory.mktemp("workers")
    sets = [
        ("MDS", {}),
        ("MDS", {"compression": "zstd", "hashes": ["sha1"]}),
        ("MDS", {"compression": "gz"}),
        ("JSON", {"compression": "zstd"}),
    ]
    loaders.ask(
        *(
            ("write_mds", root / f"w{n}", kind, 30, how, 100 * n)
            for n, (kind, how) in enumerate(sets)
        )
    )
    return root


def shares(sync, tmp_path, count, *arguments):
    folders = [tmp_path / f"share{number}" for number in range(count)]
    for number, folder in enumerate(folders):
        sync(*arguments, "--split", f"{number}/{count}", to=folder)
    return folders


@slow
def test_worker_folders_are_one_data_set_and_three_shares_hold_it_once(
    workers, sync, stagein, dest, tmp_path
):
    sync(workers, "--no-manifest")
    assert tree_of(dest).items() - tree_of(workers).items() == {
        ("index.json", tree_of(dest)["index.json"])
    }
    parts = shares(sync, tmp_path, 3, workers, "--no-manifest")
    stagein("check", parts[1], "--split", "1/3")
    whole, *read = loaders.ask(*(("mds_ids", folder) for folder in (dest, *parts)))
    assert whole == IDS
    assert all(read)
    assert sorted(key for ids in read for key in ids) == sorted(IDS)
    for index in (index for part in parts for index in part.glob("*/index.json")):
        for entry in json.loads(index.read_text())["shards"]:
            assert (index.parent / (entry["zip_data"] or entry["raw_data"])["basename"]).exists()


@slow
def test_a_packed_set_is_decompressed_and_proven(workers, sync, stagein, dest, tmp_path):
    stagein("pack", workers, packed := tmp_path / "packed", "--part-bytes", "1K")
    sync(packed, "--decompress")
    assert not [name for name in tree_of(dest) if name.endswith((".zstd", ".gz"))]
    assert {row["verified_by"] for row in catalog(dest, "files")} == {"sha256", "generated"}
    assert sync(packed, "--decompress").json["bytes_fetched"] == 0
    parts = shares(sync, tmp_path, 2, packed, "--decompress")
    whole, inner, *read = loaders.ask(*(("mds_ids", f) for f in (dest, dest / "w1", *parts)))
    assert (whole, inner, sorted(read[0] + read[1])) == (IDS, IDS[30:60], sorted(IDS))

    put(shard := dest / "w1/shard.00000.mds", bytes(shard.stat().st_size))
    stagein("audit", dest, "--repair", "--no-prefect")
    stored = next(packed.glob("w2/shard.00000.mds.gz*"))
    put(stored, bytes(stored.stat().st_size))
    assert "sha256" in sync(packed, "--decompress", to=tmp_path / "again", expect=4).stderr


@slow
def test_lists_without_sizes_give_the_shares_of_the_folder(workers, nginx, sync, tmp_path):
    hashes = tree_of(folder := shutil.copytree(workers, tmp_path / "served"))
    put(folder / "SHA256SUMS", "".join(f"{hashes[name]}  {name}\n" for name in hashes).encode())
    url = nginx.serve(folder).rstrip("/")
    urls = put(tmp_path / "urls.txt", "".join(f"{url}/{n}\n out={n}\n" for n in hashes).encode())
    sources = {"folder": [workers, "--no-manifest"], "sums": [url], "urls": [urls]}
    for name, source in sources.items():
        sync(*source, "--decompress", "--split", "1/3", to=tmp_path / name)
    assert tree_of(tmp_path / "folder") == tree_of(tmp_path / "sums") == tree_of(tmp_path / "urls")


@slow
def test_decompressing_needs_an_index(workers, sync, tmp_path):
    (shutil.copytree(workers / "w1", tmp_path / "set") / "index.json").unlink()
    error = sync(tmp_path / "set", "--no-manifest", "--decompress", expect=2).stderr
    assert "Run `stagein index` on the source" in error


@slow
@pytest.mark.parametrize("kind", ["mds", "webdataset", "datacomp"])
def test_each_kind_of_manifest_is_split(kind, generated, sync, tmp_path):
    source = generated(kind)
    parts = shares(sync, tmp_path, 2, source.source)
    if kind == "datacomp":
        numbers = [row["index"] for part in parts for row in catalog(part, "samples")]
        assert sorted(numbers) == list(range(len(source.samples)))
    else:
        assert sorted(s for part in parts for s in catalogued_samples(part)) == sorted(
            source.samples
        )


@slow
def test_a_destination_changes_its_share(sync, stagein, dest, tmp_path):
    source = tmp_path / "source"
    for n in range(4):
        put(source / f"{n}.tar", pairs(f"k{n}"))
        put(source / f"{n}_stats.json", b"{}")
    put(source / "README.md", b"On every node.")
    stagein("index", source)

    def indexed():
        listed = json.loads((dest / "shardindex.json").read_text())["shardlist"]
        assert [shard["url"] for shard in listed] == [
            *json.loads((dest / "sizes.json").read_text())
        ]
        return {shard["url"] for shard in listed}

    sync(source, "--no-manifest", "--split", "0/2")
    first = indexed()
    assert sync(source, "--no-manifest", "--split", "1/2").json["left_over"] == 4
    second = indexed()
    assert (len(first), len(second), len(first | second)) == (2, 2, 4)
    stagein("check", dest, "--split", "0/2", expect=1)

    assert sync(source, "--no-manifest", "--split", "0/2", "--prune").json["bytes_fetched"] == 0
    sidecars = {name.replace(".tar", "_stats.json") for name in first}
    assert tree_of(dest).keys() == first | sidecars | {"README.md", "shardindex.json", "sizes.json"}
    sync(source, "--no-manifest")
    assert tree_of(dest) == tree_of(source)


@slow
def test_a_part_of_a_packed_set_has_an_index_of_what_it_holds(sync, tmp_path, dest):
    raw = small_mds([b"k"])
    index = write_mds_set(tmp_path / "set", dict.fromkeys(["c/0.mds", "b/0.mds", "a/0.mds"], raw))
    files = {"index.json": index.read_bytes(), "a/0.mds": raw, "c/0.mds": raw}
    source = transfer_source(
        tmp_path / "source", files | {"b.tar": tar_of([("b/0.mds", raw)])}, ["b.tar"]
    )
    for excluded, left in (("a", "cb"), ("b.tar", "ca")):
        assert "warning" not in sync(source, "--exclude", excluded).stderr
        entries = json.loads((dest / "index.json").read_text())["shards"]
        assert [entry["raw_data"]["basename"] for entry in entries] == [f"{n}/0.mds" for n in left]

    sync(source, "--only", "index.json", "--only", "a")  # as released, so the version is the same
    assert (dest / "index.json").read_bytes() == files["index.json"]


@slow
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--split", "2/2"], "counted from 0"),
        (["--split", "0/3"], "only 2 shards"),
        (["--exclude", "*"], "leaves nothing"),
    ],
)
def test_a_part_that_cannot_be_meant_is_refused(flags, said, sync, tmp_path, dest):
    files = {"0.tar": pairs("a"), "1.tar": pairs("b"), "README": b""}
    assert said in sync(transfer_source(tmp_path / "source", files), *flags, expect=2).stderr
    assert tree_of(dest) == {}


@pytest.mark.parametrize(
    ("groups", "everywhere"),
    [
        (["0.tar 0.parquet 0_stats.json 0.tar.idx", "1.tar.gz 1.npz"], "metadata.parquet v2.json"),
        (["a.bin a.doc_lengths.npy a.idx", "b.bin b.doc_lengths.npy"], "weights.bin"),
        (["shard.00000.mds shard.00000.mds.zstd", "shard.1.json shard.1.json.meta.gz"], "x.yaml"),
        (["p.0001.jsonl.gz", "p.0002.jsonl.gz", "cat.jpg cat.txt"], "LICENSE info.json SHA256SUMS"),
        (["a.txt", "b.txt"], "index.json"),
    ],
)
def test_shards_keep_their_companions_and_small_files_are_in_no_group(groups, everywhere):
    sizes = {name: 1000 for group in groups for name in group.split()}
    sizes |= dict.fromkeys(everywhere.split(), 10)
    assert [" ".join(paths) for paths in find_groups(sizes, {}).values()] == groups


def test_shares_are_balanced_and_never_empty():
    rng = random.Random(0)
    for _ in range(200):
        weights = {f"s{n}": rng.choice([0, 1, 50, 1000]) for n in range(rng.randint(1, 40))}
        count = rng.randint(1, len(weights))
        dealt = deal(weights, count)
        assert dealt == deal(dict(reversed(weights.items())), count)
        assert set(dealt.values()) == set(range(count))
        loads = [sum(weights[n] + 1 for n in dealt if dealt[n] == share) for share in range(count)]
        assert max(loads) - min(loads) <= max(weights.values()) + 1


def test_shares_stay_as_released_and_an_update_moves_few_shards():
    assert deal(dict.fromkeys("abcdef", 10), 3) == {"a": 1, "b": 2, "c": 0, "d": 1, "e": 0, "f": 2}
    rng = random.Random(0)
    weights = {f"w{n % 8}/shard.{n:05}": rng.randint(900, 1000) for n in range(1100)}
    before, after = deal(dict(list(weights.items())[:1000]), 8), deal(weights, 8)
    assert sum(before[name] != after[name] for name in before) < 50
