"""What a line of a checksum list means, and which lists of a folder count."""

import hashlib
import json
import os
import subprocess

import pytest

import stagein as api
from stagein.errors import ManifestError, SourceError, UsageError
from stagein.manifests.locate import load
from stagein.sources import ReadPolicy
from tests.support.command import require
from tests.support.mock_hub import MockHub

NAMES = [
    "a.bin",
    "sub/b c",
    " lead",
    "trail ",
    "*star",
    "(x) = y",
    "#hash",
    "ü名",
    "100%25",
    "{1,2}",
]
ESCAPED = ["back\\slash", "new\nline", "return\r", os.fsdecode(b"latin\xe9")]
SUM, MD5 = hashlib.sha256(b"x").hexdigest(), hashlib.md5(b"x").hexdigest()


def read(url):
    return load(str(url), ReadPolicy())


def digests(url):
    return {item.path: item.objects[0].digests for item in read(url).items}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(text))


@pytest.mark.parametrize(
    ("command", "algorithm"),
    [
        *((f"{name}sum", name) for name in ("md5", "sha1", "sha224", "sha256", "sha384", "sha512")),
        ("sha256sum --binary", "sha256"),
        ("sha256sum --tag", "sha256"),
        ("md5sum --tag", "md5"),
        ("b2sum", "blake2b"),
        ("b2sum --tag", "blake2b"),
        ("openssl dgst -sha256", "sha256"),
        ("openssl dgst -sha512 -r", "sha512"),
        ("openssl dgst -md5", "md5"),
    ],
)
def test_the_stock_tools_lists_are_read(tmp_path, command, algorithm):
    program, *options = command.split()
    names = NAMES + ([] if program == "openssl" else ESCAPED)
    write(tmp_path, {name: name for name in names})
    listed = subprocess.check_output([require(program), *options, *names], cwd=tmp_path)
    file = tmp_path / ("B2SUMS" if program == "b2sum" else "any name")
    file.write_bytes(listed)
    assert digests(file) == {
        name: ((algorithm, hashlib.new(algorithm, os.fsencode(name)).hexdigest()),)
        for name in names
    }


@pytest.mark.parametrize(
    "written",
    [
        "SUM a",
        "SUM\ta",
        "SUM\t*a",
        "SUM   a",
        "SUM **a",
        "SUM  a ",
        "SUM *",
        "  SUM  ./a",
        "SUM  a\r\nSUM  b\r\n",
        "# note\n\nSUM  a",
        "SUM a\nSUM  b\nSUM *c",
        "SUM  a\\nb",
        "\\SUM  a\\\\nb",
        "SHA256(a)=SUM",
        "SHA256 (a) b) = SUM",
        "\\SHA256 (a\\nb) = SUM",
        f"{SUM.upper()}  a",
        "-----BEGIN PGP SIGNED MESSAGE-----\nHash: X\n\nSUM  a\n-----BEGIN PGP SIGNATURE-----\niQ",
    ],
)
def test_sha256sum_finds_the_files_that_a_list_is_taken_to_name(tmp_path, written):
    write(tmp_path, {"SHA256SUMS": written.replace("SUM", SUM)})
    paths = digests(tmp_path)
    write(tmp_path, dict.fromkeys(paths, "x"))
    said = subprocess.check_output([require("sha256sum"), "-c", "SHA256SUMS"], cwd=tmp_path)
    assert said.count(b": OK\n") == len(paths)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_saved_on_windows_is_the_same_list(tmp_path, encoding):
    (tmp_path / "clean").write_text(f"{SUM}  é\n{SUM}  b\n")
    (tmp_path / "saved").write_bytes(f"{SUM} *b\r\n{SUM.upper()} *é\r\n".encode(encoding))
    assert read(tmp_path / "saved") == read(tmp_path / "clean")


def test_a_space_after_a_name_is_pointed_out(tmp_path, caplog):
    write(tmp_path, {"SHA256SUMS": f"{SUM}  a\n{SUM}  b \n"})
    assert list(digests(tmp_path)) == ["a", "b "]
    assert "line 2: the name 'b ' ends in a space" in caplog.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("hello", "line 2 is not a checksum and a name"),
        (f"{SUM[:-1]}  b", "line 2 has a checksum of 63 digits"),
        (f"SHA256 (b) = {MD5}", "line 2: the checksum is .* 64 hex digits"),
        (f"SM3 (b) = {SUM}", "line 2: the algorithm is 'SM3'"),
        (SUM, "line 2 .* a file's path"),
        (f"\\{SUM}  b\\t", "line 2 has an escape"),
        (f"{SUM}  ../b", "line 2: .* leaves the destination"),
        (f"{SUM}  /etc/b", "line 2: .* leaves the destination"),
        (f"{SUM}  .stagein/receipt", "line 2: .* stagein's own folder"),
        (f"{'0' * 64}  ./a", "line 1 and line 2 give 'a' different checksums"),
        (f"{SUM}  a/b", "'a' is a file, and also the folder"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    write(tmp_path, {"SHA256SUMS": f"{SUM}  a\n{line}\n"})
    with pytest.raises(ManifestError, match=f"SHA256SUMS: {cause}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"), [("", "names no files"), ("<html>Sign in</html>", "an HTML page")]
)
def test_what_is_no_list_is_refused(tmp_path, content, cause):
    write(tmp_path, {"SHA256SUMS": content})
    for url in (tmp_path, tmp_path / "SHA256SUMS"):
        with pytest.raises(ManifestError, match=cause):
            read(url)


def test_several_lists_give_every_file_with_all_its_digests(tmp_path, nginx):
    sums = f"{SUM}  a\n{SUM}  SHA256SUMS\n"
    write(tmp_path, {"SHA256SUMS": sums, "MD5SUMS": f"{MD5}  a\n{MD5}  b\n", "manifest.json": "[]"})
    for url in (tmp_path, nginx.serve(tmp_path)):
        assert digests(url) == {"a": (("sha256", SUM), ("md5", MD5)), "b": (("md5", MD5),)}
    assert digests(tmp_path / "MD5SUMS")["a"] == (("md5", MD5),)


def test_each_file_may_have_a_list_of_its_own(tmp_path):
    lists = {"a.sha256": SUM, "b.md5": f"{MD5}  -\n", "sub/c.sha256": f"{SUM}  /build/sub/c\n"}
    write(tmp_path, lists | dict.fromkeys(["a", "b", "sub/c", "unlisted"], "x"))
    assert list(digests(tmp_path)) == ["a", "b", "sub/c"]
    with pytest.raises(UsageError, match=r"1 file beyond its checksum lists.*\n  unlisted$"):
        api.plan(tmp_path)


def test_a_bag_gives_its_payload(tmp_path):
    payload = f"{MD5} data/a%0Ab\r\n{MD5}   data/100%25 %20\r\n{MD5}\tdata/%250A\r\n"
    write(tmp_path, {"manifest-md5.txt": payload, "tagmanifest-md5.txt": f"{MD5} bagit.txt"})
    assert set(digests(tmp_path)) == {"data/a\nb", "data/100% %20", "data/%0A"}


def test_a_manifest_and_a_repositorys_listing_come_before_any_list(tmp_path):
    index = {"wids_version": 1, "shardlist": [{"url": "a.tar", "nsamples": 1}]}
    files = {"SHA256SUMS": f"{SUM}  a\n", "a.md5": MD5, "shardindex.json": json.dumps(index)}
    write(tmp_path, files | {"any.json": json.dumps({"files": {"b": {"bytes": 1, "md5": MD5}}})})
    assert digests(tmp_path) == {"b": (("md5", MD5),)}
    files["index.json"] = files["shardindex.json"]
    with MockHub() as hub:
        os.environ.update(hub.env)
        hub.commit("o/r", {name: text.encode() for name, text in files.items()})
        assert (read("hf://o/r").kind, set(digests("hf://o/r"))) == ("hub", set(files))


@pytest.mark.parametrize(
    "files", [{"a": ""}, {"a.json": "{}"}, {"index.json": "[]"}, {"a.json": "{}", "b.json": "{}"}]
)
def test_a_folder_without_a_manifest_is_told_of_the_flag(tmp_path, files):
    write(tmp_path, files)
    with pytest.raises((SourceError, ManifestError), match="add --no-manifest"):
        read(tmp_path)


def test_a_web_folder_without_a_manifest_is_told_of_lists(tmp_path, nginx):
    with pytest.raises(SourceError, match=r"No manifest is at .* cannot be listed.* a URL list"):
        read(nginx.serve(tmp_path))
