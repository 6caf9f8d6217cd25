"""Faults in shards, which no hash excuses, and sound files that only look like shards."""

import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stagein as api
from tests.shards.helpers import catalog, mds_entry, pairs, put, small_mds, tar_named
from tests.shards.test_found import transfer_source
from tests.support.handmade import sha256
from tests.support.make_shards import tar_of
from tests.support.trees import tree_of

TAR, MDS = pairs("a", "b"), small_mds([b"m"])
TARS = {"0.tar": TAR, "1.tar": pairs("c")}


def listed(folder, files):
    for name, content in files.items():
        put(folder / name, content)
    lines = (f"{sha256(content)}  {name}\n" for name, content in files.items())
    return put(folder / "SHA256SUMS", "".join(lines).encode())


def as_json(document):
    return json.dumps(document).encode()


def mds_index(*names):
    return as_json({"shards": [mds_entry(name, MDS) for name in names], "version": 2})


def wids_index(**counts):
    shards = [{"url": f"{name[1:]}.tar", "nsamples": count} for name, count in counts.items()]
    return as_json({"wids_version": 1, "shardlist": shards})


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def stage(source, dest, **options):
    return api.sync(source, dest, no_prefect=True, **options)


@pytest.mark.slow
def test_a_cut_shard_is_refused_though_its_hash_is_right(sync, stagein, dest, tmp_path):
    source = listed(tmp_path / "source", TARS | {"2.tar": TAR[:3000]}).parent
    assert "--allow-damage:\n  2.tar" in sync(source, expect=4).stderr
    stagein("check", dest, expect=1)
    assert "2.tar" in sync(source, "--allow-damage").json["warnings"][0]
    assert (dest / "2.tar").read_bytes() == TAR[:3000]


@pytest.mark.slow
def test_a_pack_that_allowed_damage_allows_none_for_a_node(sync, stagein, dest, tmp_path):
    put(tmp_path / "folder/0.tar", TAR[:3000])
    stagein("pack", tmp_path / "folder", tmp_path / "out", "--allow-damage")
    sync(tmp_path / "out", expect=4)
    sync(tmp_path / "out", "--allow-damage")
    assert tree_of(dest) == tree_of(tmp_path / "folder")


FAULTS = {
    "0.tar: the tarball is cut short": {"0.tar": TAR[:1600]},
    "b.mds is missing": {"w/index.json": mds_index("a.mds", "b.mds"), "w/a.mds": MDS},
    "such as w/b.mds": {"w/index.json": mds_index("a.mds"), "w/a.mds": MDS, "w/b.mds": MDS},
    "shard.00001.mds is not here": {"shard.00000.mds": MDS, "shard.00002.mds": MDS},
    "2.tar is missing": TARS | {"shardindex.json": wids_index(t0=2, t1=1, t2=1)},
    "such as 1.tar": TARS | {"shardindex.json": wids_index(t0=2)},
    "gives 3 samples for 0.tar": TARS | {"sizes.json": as_json({"0.tar": 3, "1.tar": 1})},
    "twice in the sample": TARS | {"2.tar": tar_named("x.jpg", "x.JPG")},
}


@pytest.mark.parametrize("describe", [listed, transfer_source])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_loader_is_never_led_to_other_samples_unasked(fault, describe, dest, tmp_path):
    source = describe(tmp_path / "source", FAULTS[fault])
    with pytest.raises(api.DataError, match=fault):
        stage(source, dest)
    assert not api.check(dest)
    assert fault in stage(source, dest, allow_damage=True).warnings[0]


CUT = {"0.tar": TAR, "1.tar": TAR[:3000]}
STATED = {
    "index.json": (
        {"0.mds": MDS, "1.mds": MDS[:-1]},
        {"shards": [mds_entry("0.mds", MDS), mds_entry("1.mds", MDS[:-1])]},
    ),
    "manifest.json": (CUT, {"shards": [{"file": name, "pairs": 2} for name in CUT]}),
    "shardindex.json": (CUT, json.loads(wids_index(t0=2, t1=2))),
}


@pytest.mark.parametrize("name", STATED)
def test_a_shard_that_its_manifest_states_may_be_allowed_its_damage_too(name, dest, tmp_path):
    files, document = STATED[name]
    listed(tmp_path / "source", files)
    manifest, (sound, cut) = put(tmp_path / "source" / name, as_json(document)), files
    with pytest.raises(api.ItemsFailed, match=cut):
        stage(manifest, dest)
    assert cut in stage(manifest, dest, allow_damage=True).warnings[0]
    assert (dest / cut).read_bytes() == files[cut]
    assert [row["path"] for row in catalog(dest, "shards")] == [sound]


@pytest.mark.parametrize("describe", [listed, transfer_source])
def test_a_stale_index_can_be_left_out(describe, dest, tmp_path):
    names = [f"shard.0000{number}.mds" for number in range(3)]
    files = {"index.json": mds_index(*names), names[0]: MDS, names[2]: MDS}
    assert stage(describe(tmp_path / "source", files), dest, exclude="index.json").ok
    assert len(catalog(dest, "samples")) == 2


LOOKALIKES = {
    "mds": {"disc.mds": b"MEDIA DESCRIPTOR" * 9, "notes.mds.gz": gzip.compress(b"# A title\n")},
    "tar": {"code.tar": tar_named("a.c", "b.c", "c.c", "c.C")},
    "parquet": {"t.parquet": written(lambda f: pq.write_table(pa.table({"uid": [b"\xff"]}), f))},
    "tokens": {"x.bin": b"12", "x.doc_lengths.npy": written(lambda f: np.save(f, np.ones((2, 2))))},
    "sizes": TARS | {"sizes.json": as_json({"train": 100})},
    "remote": TARS | {"shardindex.json": wids_index(t0=2, t1=1, **{"thttps://host.invalid/2": 1})},
    "splits": {"index.json": mds_index("train/a.mds"), "train/a.mds": MDS, "val/a.mds": MDS},
}


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_a_sound_file_that_only_looks_like_a_shard_is_staged(kind, dest, tmp_path):
    stage(listed(tmp_path / "source", LOOKALIKES[kind]), dest)
    assert tree_of(dest).items() >= {(p, sha256(c)) for p, c in LOOKALIKES[kind].items()}


@pytest.mark.parametrize(
    "part", [{"only": ["index.json", "a.mds"]}, {"only": "one.tar"}, {"mutable": "b.mds"}], ids=str
)
def test_a_shard_that_the_user_set_aside_is_not_missing(part, dest, tmp_path):
    first = {"index.json": mds_index("a.mds", "b.mds"), "a.mds": MDS}
    files = first | {"b.mds": MDS}
    if part.get("only") == "one.tar":
        files = {"one.tar": tar_of(list(first.items())), "two.tar": tar_of([("b.mds", MDS)])}
    stage(transfer_source(tmp_path / "source", files, ["one.tar", "two.tar"]), dest, **part)
    assert [row["path"] for row in catalog(dest, "shards")] == ["a.mds"]
