"""A staged folder as SOURCE and as --from, on the disk and behind a share alike."""

import io
import json
import os
import shutil
import tarfile

import pytest

import stagein
from stagein.errors import DataError, SourceError, UsageError
from stagein.staging.job import Job
from stagein.staging.sync import sync as run_sync
from tests.peers.conftest import rot, served, stage
from tests.support.handmade import MIB
from tests.support.trees import entries_of, tree_of


@pytest.fixture(params=["disk", "share"])
def reach(request, share):
    return str if request.param == "disk" else share


@pytest.fixture
def small(source):
    source.tar("tree.tar", {"tree/a": b"aaa", "tree/link": "a"})
    return source.file("notes.txt", b"notes")


def described(folder):
    receipt = stagein.check(folder).receipt
    origin = receipt.origin
    return receipt.version, receipt.samples, origin.host, origin.created, origin.manifest_digest


def test_a_copy_is_the_same_version_and_can_be_repaired(mixed, server, reach, tmp_path, dest):
    stage(server.url, ready := tmp_path / "ready")
    before = served(server)
    copy = stage(reach(ready), dest)
    assert (tree_of(dest), described(dest)) == (mixed.expected, described(ready))
    assert copy.bytes_from_peers == copy.bytes_fetched >= copy.receipt.size

    rot(dest / "big.bin", 9 * MIB), rot(dest / "tree/b"), (dest / "zipped/c").unlink()
    repair = stagein.audit(dest, repair=True, no_prefect=True)
    assert (len(repair.repaired), tree_of(dest)) == (3, mixed.expected)
    assert repair.bytes_fetched < 9 * MIB
    assert stage(server.url, dest).staged == 0
    assert served(server) == before


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mds", "webdataset", "datacomp"])
def test_shards_keep_their_indexes_and_identities(kind, generated, share, tmp_path, dest):
    shards = generated(kind)
    mirrors = [shards.upstream] if kind == "webdataset" else []
    stage(shards.source, ready := tmp_path / "ready", mirrors=mirrors)
    stage(share(ready), dest)
    assert (tree_of(dest), described(dest)) == (tree_of(ready), described(ready))
    assert sorted(os.listdir(dest / ".stagein/catalog")) == sorted(
        os.listdir(ready / ".stagein/catalog")
    )
    assert stage(shards.source, dest, mirrors=mirrors).bytes_fetched == 0
    alone = tmp_path / "manifest"
    alone.mkdir()
    for file in shards.source.glob("*.json"):
        shutil.copy(file, alone)
    assert stage(alone, tmp_path / "mirrored", mirrors=[ready]).version == described(ready)[0]


def test_modes_links_and_empty_folders_travel(source, reach, tmp_path, dest):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", errors="surrogateescape") as tar:
        for name, kind, mode, link in [
            ("t/private", tarfile.DIRTYPE, 0o700, ""),
            ("t/run", tarfile.REGTYPE, 0o755, ""),
            ("t/odd \n%2F?#\udcff", tarfile.REGTYPE, 0o400, ""),
            ("t/same", tarfile.LNKTYPE, 0o755, "t/run"),
            ("t/up", tarfile.SYMTYPE, 0o777, "private/../run"),
        ]:
            info = tarfile.TarInfo(name)
            info.type, info.mode, info.linkname, info.size = (
                kind,
                mode,
                link,
                kind == tarfile.REGTYPE,
            )
            tar.addfile(info, io.BytesIO(b"x"))
    source._item("t.tar", buffer.getvalue(), 1, {"extract_to": "."})
    source._item("tool", b"#!", 1, {"executable": True}).file("empty", b"")
    stage(source.folder, ready := tmp_path / "ready")
    stage(reach(ready), dest)

    def modes(root):
        return {name: (e.stat(follow_symlinks=False).st_mode) for name, e in entries_of(root)}

    assert (tree_of(dest), modes(dest)) == (tree_of(ready), modes(ready))
    assert os.access(dest / "tool", os.X_OK)
    assert (dest / "t/private").stat().st_mode & 0o777 == 0o700
    assert (dest / "t/same").samefile(dest / "t/run")


def test_a_mirror_serves_what_it_has_and_the_origin_the_rest(small, server, reach, tmp_path, dest):
    stage(small.folder, ready := tmp_path / "ready")
    small.file("notes.txt", b"new notes").save(created="2026-02-01 00:00:00")
    (small.folder / "tree.tar").unlink()
    result = stage(server.url, dest, mirrors=[reach(ready)])
    assert (tree_of(dest), result.bytes_from_peers) == (small.expected, 3)
    assert served(server) == len(b"new notes")


def test_a_copy_follows_an_update(small, reach, tmp_path, dest):
    stage(small.folder, ready := tmp_path / "ready")
    stage(url := reach(ready), dest)
    assert stage(url, dest).bytes_fetched == 0
    stage(small.file("notes.txt", b"new").save(created="2026-02-01 00:00:00").folder, ready)
    assert (stage(url, dest).staged, described(dest)) == (1, described(ready))
    assert tree_of(dest) == small.expected


def test_a_folder_that_is_not_ready_or_is_a_part_is_said_so(small, reach, tmp_path, dest):
    stage(small.folder, ready := tmp_path / "ready", only="tree.tar")
    with pytest.raises(SourceError, match="holds only a part, staged with --only 'tree"):
        stage(url := reach(ready), dest)
    stage(small.folder, ready)
    (ready / "tree/a").unlink()
    with pytest.raises(SourceError, match=r"(?s)is not ready.*tree/a: missing"):
        stage(url, dest)
    assert not dest.exists()


def test_a_file_that_a_job_may_change_is_not_passed_on_changed(small, reach, tmp_path, dest):
    stage(small.folder, ready := tmp_path / "ready", mutable="tree/a")
    (ready / "tree/a").write_bytes(b"job")
    error = run_sync(Job(url := reach(ready), dest)).error
    assert "no longer has tree/a as it was staged" in str(error)
    stage(small.folder, dest, mirrors=[url])
    assert tree_of(dest) == small.expected


def test_rot_at_the_only_source_fails_and_publishes_nothing(small, reach, tmp_path, dest):
    stage(small.folder, ready := tmp_path / "ready")
    rot(ready / "notes.txt"), rot(ready / "tree/a")
    error = run_sync(Job(url := reach(ready), dest)).error
    assert f"notes.txt is damaged at {url}" in str(error)
    assert f"tree/a is damaged at {url}" in str(error)
    assert tree_of(dest) == {}


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"tree/link","link"', '"../x/link","link"', "leaves the destination"),
        ('"","a",', '"","/",', "leaves the destination"),
    ],
)
def test_a_record_must_pass_the_rules_for_tarballs(small, tmp_path, dest, old, new, reason):
    stage(small.folder, ready := tmp_path / "ready")
    records = ready / ".stagein/records"
    assert old in records.read_text()
    records.write_text(records.read_text().replace(old, new))
    (ready / "tree/link").unlink()
    link = tmp_path / "x/link" if ".." in new else ready / "tree/link"
    link.parent.mkdir(exist_ok=True)
    link.symlink_to("a" if ".." in new else "/")
    error = run_sync(Job(ready, dest)).error
    assert isinstance(error.failures["tree.tar"], DataError)
    assert reason in str(error)
    assert tree_of(dest) == {}


@pytest.mark.slow
def test_a_staged_mds_folder_is_still_a_manifest_where_it_was_one(generated, tmp_path, dest):
    stage(generated("mds").source, ready := tmp_path / "ready")
    by_index = stage(ready / "index.json", dest)  # what the folder's own path used to mean
    again = stage(ready, dest)
    assert (again.bytes_fetched, again.version) == (0, by_index.version)
    share = stage(ready, tmp_path / "half", split="0/2")
    listed = json.loads((tmp_path / "half/index.json").read_text())["shards"]
    assert 0 < len(listed) == share.receipt.shards < again.receipt.shards


def test_a_folder_that_was_staged_in_place_goes_by_its_manifest(source, dest):
    stage(source.file("notes.txt", b"notes").folder, source.folder)
    assert stage(source.folder, source.folder).cached == 1
    stage(source.file("more.txt", b"more").folder, dest)
    assert tree_of(dest) == source.expected


def test_options_that_a_copy_cannot_honour_are_refused(small, tmp_path, dest):
    stage(small.folder, ready := tmp_path / "ready")
    assert stage(ready, tmp_path / "part", only="tree").receipt.files == 2
    with pytest.raises(UsageError, match="add --no-manifest"):
        stage(ready, dest, extract="*.tar")
    with pytest.raises(UsageError, match="--from must name other staged folders"):
        stage(ready, dest, mirrors=[small.folder])
    with pytest.raises(UsageError, match="both SOURCE and DEST"):
        stage(ready, ready)


def test_a_share_of_dest_is_no_source_and_is_not_waited_for(small, share, dest):
    stage(small.folder, dest)
    with pytest.raises(UsageError, match="both SOURCE and DEST"):
        stage(url := share(dest), dest)
    small.file("notes.txt", b"new").save(created="2026-02-01 00:00:00")
    assert stage(small.folder, dest, mirrors=[url]).bytes_from_peers == 0
    assert tree_of(dest) == small.expected


def test_dest_as_its_own_mirror_is_read_as_plain_files(source, tmp_path):
    (alone := tmp_path / "alone").mkdir()
    for name in ("notes.txt", "more.txt"):
        shutil.move(source.file(name, name.encode()).folder / "manifest.json", alone / "m.json")
        assert stage(alone / "m.json", source.folder, mirrors=[source.folder]).staged == 1


def test_a_mirror_that_refuses_the_token_gives_one_warning(small, share, tmp_path, dest, caplog):
    stage(small.folder, ready := tmp_path / "ready")
    url = share(ready)
    os.environ["STAGEIN_SHARE_TOKEN"] = "another-token"
    stage(small.folder, dest, mirrors=[url])
    assert caplog.text.count("refuses the token") == 1
