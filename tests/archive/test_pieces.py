"""--extract: what a glob names, and which files are pieces of one archive."""

import bz2
import gzip
import hashlib
import io
import json
import os
import subprocess
import tarfile
from itertools import pairwise

import pytest

from stagein.errors import DataError, StageinError, UsageError
from stagein.manifests import archives_names as names
from stagein.paths import matches
from stagein.staging.job import SyncOptions
from stagein.staging.preview import preview_manifest
from tests.archive.zips import entry, zip_of
from tests.support.command import require
from tests.support.faulty import FileServer
from tests.support.handmade import Handmade, noise, sha256, tarball
from tests.support.mock_hub import MockHub
from tests.support.trees import tree_of

# Each member takes two blocks, so in a plain tar every 1024th byte starts a header.
FILES = {f"d/{number}": noise(500, number) for number in range(36)}
TREE = {name: sha256(content) for name, content in FILES.items()}
TAR = tarball(FILES)
FORMS = {
    "tar": TAR,
    "gz": gzip.compress(TAR),
    "bz2": bz2.compress(TAR),
    "zip": zip_of(*(entry(name, content) for name, content in FILES.items())),
}
LETTERS = ["aa", "ab", "ac", "ad", "ae"]


def cut(folder, data, pattern, counters=range(5)):
    """A plain tar is cut between members, where each piece looks like an archive."""
    step = 8192 if data == TAR else -(-len(data) // len(counters))
    paths = [folder / pattern.format(counter) for counter in counters]
    for number, path in enumerate(paths):
        path.write_bytes(data[number * step : (number + 1) * step])
    return paths


@pytest.mark.slow
def test_an_archive_cut_by_split_gives_the_tree_of_cat_and_tar(stagein, s3, tmp_path, source, dest):
    script = """
        mkdir -p tree/a tree/b source/sub stock/sub
        seq 99999 > tree/a/numbers; seq 7 > tree/b/few; ln -s numbers tree/a/link
        tar -C tree -cz a | split -b 64k - source/sub/a.tar.gz.
        tar -C tree -c b | split -d -b 100 - source/b.tar.part
        cat source/sub/a.tar.gz.* | tar -C stock/sub -xz; cat source/b.tar.part* | tar -C stock -x
        echo hello | tee source/README > stock/README
    """
    subprocess.run([require("bash"), "-ec", script], cwd=tmp_path, check=True)
    assert (source / "b.tar.part9000").exists()
    flags = "--no-manifest", "--extract", "*.tar.gz", "--extract", "b.tar", "--no-prefect", "--json"
    url = s3.upload(source)
    assert stagein("sync", url, dest, *flags).json["staged"] == 3
    assert tree_of(dest) == tree_of(tmp_path / "stock")
    assert stagein("sync", url, dest, *flags).json["staged"] == 0


@pytest.mark.parametrize(
    ("form", "pattern", "counters", "glob"),
    [
        ("gz", "x.tar.gz.{}", LETTERS, "*.tar.gz"),
        ("gz", "x.tar.gz{}", LETTERS, "*.tar.gz"),
        ("gz", "x.tar.gz.part-{}", LETTERS, "x.tar.gz.part-aa"),
        ("gz", "x.tgz.{}", range(1, 13), "x.tgz"),
        ("gz", "data_{:02}.tar.gz", range(5), "*.tar.gz"),
        ("gz", "data_{:02}.tar.gz", range(40), "data.tar.gz"),
        ("gz", "data-{:05}-of-00005.tar.gz", range(5), "*"),
        ("gz", "x{}", LETTERS, "x*"),
        ("bz2", "x.tar.bz2.part{}", LETTERS, "*.bz2"),
        ("tar", "x.tar.part{:02}", range(5), "*.tar"),
        ("tar", "x.tar.{:03}", range(1, 6), "*.tar.*"),
        ("tar", "data_{}.tar", LETTERS, "*.tar"),
        ("zip", "x.zip.{:03}", range(1, 6), "*.zip"),
        ("zip", "wav_part{}", LETTERS, "wav"),
    ],
)
def test_pieces_are_joined_in_order(extract, source, dest, form, pattern, counters, glob):
    cut(source, FORMS[form], pattern, counters)
    assert extract(glob).staged == 1
    assert tree_of(dest) == TREE


@pytest.mark.parametrize("lost", [[0], [2], [4], [1, 2, 3, 4], [0, 1, 2, 3]], ids=str)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("pattern", "counters"), [("x.tar.{}", LETTERS), ("x{}.tar", range(5))])
def test_a_lost_piece_is_an_error(extract, source, dest, form, pattern, counters, lost):
    if (form, pattern, lost) == ("tar", "x{}.tar", [0, 1, 2, 3]):
        pattern = "x.tar.{}"  # or else it is a whole tar, by its name and by its content
    pieces = cut(source, FORMS[form], pattern, counters)
    for number in lost:
        pieces[number].unlink()
    with pytest.raises(StageinError, match=r"missing|cut short|no tar|is lost") as raised:
        extract("*.tar")
    assert lost != [2] or f"{pieces[2].name} is missing" in str(raised.value)
    assert tree_of(dest) == {}


def test_a_compressed_tar_without_its_end_marker_is_not_whole(extract, source):
    for number in range(2):
        (source / f"x.tar.gz.{number}").write_bytes(
            gzip.compress(TAR[number * 700 :][: 700 - number * 376])
        )
    with pytest.raises(StageinError, match="no end marker"):
        extract("*.tar.gz")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_whole_archives_that_are_named_like_pieces_stay_apart(extract, source, dest, compress):
    for number in (2, 3, 7):
        (source / f"x.tar.{number:03}").write_bytes(compress(tarball({str(number): b"1"})))
    assert extract("*.tar").staged == 3
    assert set(tree_of(dest)) == {"2", "3", "7"}


def test_one_series_may_hold_whole_archives_and_cut_ones(extract, source, dest):
    cut(source, FORMS["gz"], "x{}.tgz", range(30))
    for number in (30, 31):
        (source / f"x{number}.tgz").write_bytes(gzip.compress(tarball({str(number): b"1"})))
    assert extract("*.tgz").staged == 3
    assert set(tree_of(dest)) == {*TREE, "30", "31"}


@pytest.mark.parametrize("kept", [2048, 20_992])
def test_a_shard_that_is_cut_short_is_not_joined_to_the_next(extract, source, kept):
    (source / "x0.tar").write_bytes(TAR[:kept])
    (source / "x1.tar").write_bytes(tarball({"other": b"1"}))
    with pytest.raises(StageinError, match=r"x0\.tar"):
        extract("*.tar")


def test_what_lies_beside_the_pieces_is_staged_as_it_is(extract, source, dest):
    cut(source, FORMS["gz"], "x.tar.gz.{}", LETTERS)
    beside = {"x.tar.gz.md5", "x.tar.gz.sig", "x.tar.gz.asc", "x.tar.gz.aa.sha256", "y.zip"}
    for name in beside:
        (source / name).write_text(name)
    extract("*.tar.gz")
    assert set(tree_of(dest)) == {*TREE, *beside}


def test_an_update_swaps_pieces_for_their_members_and_back(extract, source, dest):
    pieces = cut(source, FORMS["gz"], "x.tar.gz.{}", LETTERS)
    as_they_are = tree_of(source)
    extract()
    assert tree_of(dest) == as_they_are
    extract("*.tar.gz", prune=True)
    assert tree_of(dest) == TREE
    extract(prune=True)
    assert set(tree_of(dest)) == {piece.name for piece in pieces}


def test_a_glob_must_match_archives_and_nothing_else(extract, source, dest):
    cut(source, FORMS["gz"], "x.tar.gz.{}", LETTERS)
    (source / "rows.jsonl.gz").write_bytes(gzip.compress(b"{}\n" * 999))
    with pytest.raises(UsageError, match=r"'\*.zip' matches no file.*\n  x.tar.gz$"):
        extract("*.tar.gz", "*.zip")
    with pytest.raises(UsageError, match=r"no archive.*\n  rows.jsonl.gz$"):
        extract("*.gz")
    assert not dest.exists()


def test_the_volumes_of_zip_s_are_named_as_such(extract, source):
    for name in ("x.z01", "x.zip"):
        (source / name).write_bytes(b"PK")
    with pytest.raises(DataError, match="zip -s 0"):
        extract("*.zip")


def test_pieces_of_a_checksum_list_have_no_sizes(extract, source, dest):
    pieces = cut(source, FORMS["zip"], "x{}.zip")
    lines = [f"{hashlib.md5(piece.read_bytes()).hexdigest()}  {piece.name}\n" for piece in pieces]
    (source / "MD5SUMS").write_text("".join(lines))
    with FileServer(source) as server:
        extract("*.zip", url=f"{server.url}/MD5SUMS")
    assert tree_of(dest) == TREE


def test_pieces_of_a_brace_pattern(extract, source, dest):
    cut(source, TAR, "x.tar.{:03}")
    with FileServer(source) as server:
        with pytest.raises(DataError, match=r"x\.tar\.004 is missing"):
            extract("x.tar", url=f"{server.url}/x.tar.{{000..003}}")
        extract("x.tar", url=f"{server.url}/x.tar.{{000..004}}")
    assert tree_of(dest) == TREE


def test_pieces_in_a_hub_repository(extract, source, dest):
    pieces = cut(source, FORMS["gz"], "data_{:02}.tar.gz")
    with MockHub() as hub:
        os.environ.update(hub.env)
        hub.commit("datasets/o/r", {f"raw/{piece.name}": piece.read_bytes() for piece in pieces})
        extract("raw", url="hf://datasets/o/r")
    assert tree_of(dest) == {f"raw/{name}": digest for name, digest in TREE.items()}


def test_few_of_many_archives_are_read_to_plan(source):
    manifest, archive = Handmade(source), gzip.compress(tarball({"a": b"1"}))
    for number in range(300):
        manifest.file(f"{number // 2}/train-{number:04}.tar.gz", archive)
    with FileServer(source) as server:
        seen = preview_manifest(server.url, SyncOptions(extract=("*.tar.gz",)))
    assert len(seen.add) == 300
    assert 0 < sum(request.name.endswith(".gz") for request in server.script.requests()) <= 32


def test_a_plan_goes_by_names_where_the_files_are_not(source):
    manifest = Handmade(source)
    for name in ("x.tar.aa", "x.tar.ab", "y0.tar", "y1.tar"):
        manifest.file(name, b"1")
        (source / name).unlink()
    seen = preview_manifest(str(source), SyncOptions(extract=("*.tar",)))
    assert seen.add == ["x.tar", "y0.tar", "y1.tar"]


@pytest.mark.parametrize("flags", [[], ["-d"], ["-a", "3"], ["-d", "-a", "3"]], ids=str)
def test_the_counters_of_split_follow_each_other(tmp_path, flags):
    command = [require("split"), "-b1", *flags, "-", tmp_path / "x.tar."]
    subprocess.run(command, input=bytes(1000), check=True)
    written = sorted(path.name for path in tmp_path.iterdir())
    [series] = names.series_among(written)
    assert [file.path for file in series.files] == written
    counters = [file.counter for file in series.files]
    assert all(names.follows(*pair) for pair in pairwise(counters))
    assert not any(map(names.follows, counters, counters[2:]))


@pytest.mark.parametrize("glob", ["x.tar.gz", "x.tar.gz.*", "x.tar.gz.ab"])
def test_a_part_names_an_archive_as_extract_does(glob, extract, source, dest, caplog):
    cut(source, FORMS["gz"], "x.tar.gz.{}", LETTERS)
    (source / "README").write_text("words")
    extract("*.tar.gz", exclude=[glob])
    assert (list(tree_of(dest)), caplog.text) == (["README"], "")
    extract("*.tar.gz", only=[glob])
    assert tree_of(dest).items() >= TREE.items()


def test_an_exclude_that_leaves_nothing_out_warns(extract, source, dest, caplog):
    (source / "x.tar").write_bytes(TAR)
    extract("x.tar", exclude=["d/1"])
    assert "--exclude 'd/1' matches no item" in caplog.text
    assert tree_of(dest) == TREE


def test_a_join_keeps_its_own_digest_when_it_is_unpacked(extract, source):
    paths = cut(source, FORMS["gz"], "p{}")
    files = {p.name: {"bytes": p.stat().st_size, "sha256": sha256(p.read_bytes())} for p in paths}
    join = {"bytes": len(FORMS["gz"]), "md5": "0" * 32, "parts": list(files)}
    (source / "manifest.json").write_text(json.dumps({"files": files, "joins": {"x.tgz": join}}))
    with pytest.raises(StageinError, match="has md5"):
        extract("x.tgz", url=source)


@pytest.mark.parametrize("glob", ["*.tar.gz", "xab", "d/x.zip", "d", "data.tar", "*.002", "w"])
def test_the_files_around_a_glob_hold_every_series_that_it_names(glob):
    forms = ["x.tar.gz.a{}", "xa{}", "w_parta{}", "d/x.zip.00{}", "data_{}.tar", "e/{}.jpg"]
    paths = [form.format(c) for form in forms for c in ("abc" if "a{" in form else "123")]

    def named(among):
        return {
            series
            for series in names.series_among(among)
            if any(matches(p or "", [glob]) for p in (series.joined, *dict(series.files)))
        }

    around = names.around(paths, [glob])
    assert named(around) == named(paths) != set()
    assert "e/1.jpg" not in around


def test_the_faults_of_an_archive_that_is_left_out_do_not_count(extract, source, dest):
    cut(source, FORMS["gz"], "bad.tar.gz.{}", LETTERS)[2].unlink()
    (source / "page.tar.gz.aa").write_text("<html>")
    (source / "good.tar.gz").write_bytes(FORMS["gz"])
    for part in ({"exclude": ["bad*", "page*"]}, {"only": ["good*"]}):
        extract("*.tar.gz", **part)
        assert tree_of(dest) == TREE


def in_records(pieces):
    """A tar whose pieces are whole records, so that the rest looks whole without the first."""
    step = len(TAR) // pieces
    return [TAR[at * step :][:step] for at in range(pieces)]


@pytest.mark.slow
def test_a_tar_that_may_have_lost_piece_0_is_refused(stagein, source, dest):
    for number, piece in list(enumerate(in_records(4)))[1:]:
        (source / f"x.tar.part{number:02}").write_bytes(piece)
    command = "sync", source, dest, "--no-manifest", "--extract", "x.tar", "--no-prefect"
    assert "They start at x.tar.part01" in stagein(*command, expect=4).stderr
    assert not dest.exists()
    stagein(*command, "--allow-damage")
    assert len(tree_of(dest)) == len(FILES) - 10


@pytest.mark.parametrize(
    ("pattern", "pieces"),
    [("x.tar.part{}", 4), ("x.tar.{:02}", 4), ("x.tar.{}-of-4", 4), ("x.tar.part{:02}", 2)],
)
def test_one_lost_piece_0_is_found_among_many_archives(extract, source, pattern, pieces):
    for folder in range(40):
        (source / str(folder)).mkdir()
        for number, piece in enumerate(in_records(pieces)):
            (source / str(folder) / pattern.format(number)).write_bytes(piece)
    (source / "1" / pattern.format(0)).unlink()
    with pytest.raises(DataError, match="They start at 1/x"):
        extract("*.tar")


@pytest.mark.parametrize(
    ("pattern", "pieces"),
    [
        ("x.tar.{:03}", in_records(4)),
        ("x.tar.{}-of-4", in_records(4)),
        ("x.tar.part{:02}", [TAR[:20_000], TAR[20_000:]]),
        ("x.tar.part{:02}", [FORMS["gz"][:10_240], FORMS["gz"][10_240:]]),
        ("x.tar.{}", [TAR]),
    ],
    ids=["001", "total", "padding", "gzip", "whole"],
)
def test_pieces_may_start_at_1_where_that_shows(extract, source, dest, pattern, pieces):
    for number, piece in enumerate(pieces, 1):
        (source / pattern.format(number)).write_bytes(piece)
    extract("*.tar")
    with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as joined:
        assert set(tree_of(dest)) == set(joined.getnames())


def test_a_tar_of_the_current_folder_shows_its_start(extract, source, dest, tmp_path):
    script = (
        "mkdir tree; seq 9999 > tree/a; tar -C tree -c . |"
        " split --numeric-suffixes=1 -b 10240 - source/x.tar.part"
    )
    subprocess.run([require("bash"), "-ec", script], cwd=tmp_path, check=True)
    extract("x.tar")
    assert tree_of(dest) == tree_of(tmp_path / "tree")
