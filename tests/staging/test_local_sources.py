"""A local folder is staged whole or not at all, and no change to a file of it goes unseen."""

import ctypes
import gzip
import json
import os
import shutil

import pytest

from stagein.errors import SourceChanged, SourceError
from stagein.manifests.folder import read_folder, require_unchanged
from stagein.sources import ReadPolicy, open_source, read_object
from tests.staging.conftest import eventually
from tests.support.handmade import sha256, tarball
from tests.support.trees import tree_of

PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH = 24, 1, 2


def bound_by_permissions():
    """For a child of root, which could otherwise read any folder."""
    for capability in (CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH) if os.geteuid() == 0 else ():
        assert ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0


GAPS = {
    "a link to nothing": lambda path: path.symlink_to("../.git/annex/objects/absent"),
    "a link that leads back to itself": lambda path: path.symlink_to(path.name),
    "a link that leads back": lambda path: path.symlink_to(".."),
    "no plain file": os.mkfifo,
    "not readable": lambda path: path.mkdir(mode=0),
}


@pytest.fixture
def folder(source):
    (source.folder / "d").mkdir()
    (source.folder / "a").write_bytes(b"old")
    return source.folder


def rewrite(file, content):
    """As `rsync -t --inplace` does: the size, the mtime and the inode stay."""
    before = file.stat()

    def has_moved():
        file.write_bytes(content)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        return file.stat().st_ctime_ns != before.st_ctime_ns

    eventually(has_moved)


@pytest.mark.parametrize("why", GAPS)
def test_a_name_without_data_is_refused(folder, sync, dest, stagein, tmp_path, why):
    GAPS[why](folder / "d/gap")
    user = {"preexec_fn": bound_by_permissions}
    error = sync("--no-manifest", expect=3, **user)["error"]
    assert f"d/gap is {why}" in error
    assert "--exclude d/gap" in error
    assert not dest.exists()

    for flags in (["--exclude", "d/gap"], ["--only", "a"]):
        assert "matches no item" not in sync("--no-manifest", *flags, **user)["log"]
        assert tree_of(dest) == {"a": sha256(b"old")}
    (dest / "a").write_bytes(b"rot")
    stagein("audit", dest, "--repair", "--no-prefect", **user)

    describe = "manifest", folder, "-o", tmp_path / "m.json"
    assert f"d/gap is {why}" in stagein(*describe, expect=3, **user).stderr
    stagein(*describe, "--exclude", "d/gap", **user)
    assert json.loads((tmp_path / "m.json").read_text())["files"].keys() == {"a"}


def test_fsspec_takes_no_unreadable_folder_for_an_empty_one(folder, sync):
    GAPS["not readable"](folder / "d/gap")
    sync("--no-manifest", url=f"local://{folder}", expect=3, preexec_fn=bound_by_permissions)


def test_a_clone_without_its_data_says_how_to_get_it(folder):
    (folder / "a").rename(folder / "d/b.h5.dvc")
    GAPS["a link to nothing"](folder / "c.h5")
    with pytest.raises(SourceError, match=r"(?s)git annex get.*dvc pull.*c\.h5 is.*d/b\.h5 is"):
        read_folder(str(folder), ReadPolicy())
    with pytest.raises(SourceError, match="for 1 name"):
        read_folder(str(folder), ReadPolicy(), only=["*.dvc", "c.h5/train/*"])
    assert read_folder(str(folder), ReadPolicy(), exclude=["*.h5"]).items
    (folder / "d/b.h5").write_bytes(b"pulled")
    assert len(read_folder(str(folder), ReadPolicy(), only=["d"]).items) == 2


def test_links_that_lead_somewhere_are_followed(folder, sync, dest):
    (folder / "d/up").symlink_to("../a")
    (folder / "again").symlink_to("d")
    sync("--no-manifest")
    assert tree_of(dest) == dict.fromkeys(("a", "d/up", "again/up"), sha256(b"old"))


@pytest.mark.parametrize("kind", ["folder", "fsspec", "list"])
def test_a_rewrite_with_the_old_size_and_mtime_is_seen(folder, sync, dest, tmp_path, kind):
    (tmp_path / "urls.txt").write_text(f"{folder}/a\n")
    url = {"folder": folder, "fsspec": f"local://{folder}", "list": tmp_path / "urls.txt"}[kind]
    flags = () if kind == "list" else ("--no-manifest",)
    sync(*flags, url=url)
    rewrite(folder / "a", b"new")
    assert [sync(*flags, url=url)["bytes_fetched"] for _ in range(2)] == [3, 0]
    assert (dest / "a").read_bytes() == b"new"


@pytest.mark.parametrize("protocol", ["", "local://"])
def test_manifest_sees_it_too(folder, stagein, tmp_path, protocol):
    for content in (b"one", b"two"):
        rewrite(folder / "a", content)
        stagein("manifest", f"{protocol}{folder}", "-o", tmp_path / "m.json")
        assert sha256(content) in (tmp_path / "m.json").read_text()


def test_within_a_run_a_rewrite_is_a_change_and_a_hard_link_is_none(folder, tmp_path):
    url, policy = str(folder), ReadPolicy()
    manifest, source = read_folder(url, policy), open_source([url], policy)
    (tmp_path / "link").hardlink_to(folder / "a")
    assert read_object(source, manifest.listing[0]) == b"old"
    require_unchanged(url, policy, manifest)

    manifest = read_folder(url, policy)
    rewrite(folder / "a", b"new")
    with pytest.raises(SourceChanged):
        read_object(source, manifest.listing[0])
    with pytest.raises(SourceChanged, match="a: replaced"):
        require_unchanged(url, policy, manifest)


def test_a_file_has_one_identity_by_any_path_and_a_look_alike_has_another(folder, tmp_path):
    def identity(url):
        return read_folder(str(url), ReadPolicy()).items[0].identity

    (tmp_path / "mounted").symlink_to(folder)
    shutil.copytree(folder, tmp_path / "copy")
    assert identity(tmp_path / "mounted") == identity(folder) != identity(tmp_path / "copy")


def test_a_repair_goes_by_the_bytes_of_a_source_whose_tags_have_moved(folder, sync, dest, stagein):
    (folder / "x.tgz").write_bytes(gzip.compress(tarball({"b": b"bbb"})))
    sync("--no-manifest", "--extract", "x.tgz")
    rewrite(folder / "a", b"old")
    (dest / "b").write_bytes(b"rot")
    stagein("audit", dest, "--repair", "--no-prefect")
    assert (dest / "b").read_bytes() == b"bbb"


def test_the_links_that_a_sync_in_place_makes_are_no_change(source, sync):
    source.file("a", b"a")
    assert [sync(to=source.folder)["bytes_fetched"] for _ in range(2)] == [0, 0]
