"""Folders that `stagein index` has indexed, and others that can be read in several ways."""

import gzip
import json
from contextlib import nullcontext

import pytest

import stagein as api
from stagein.errors import ManifestError, SourceError
from stagein.manifests.created import is_older
from stagein.manifests.indexed import CATALOGS
from stagein.staging.indexing import index
from tests.shards.helpers import catalog, pairs, put, small_mds, write_mds_set
from tests.support.faulty import FileServer
from tests.support.trees import sha256_of, tree_of

PLAIN, COMPRESSED = {"t/0.tar": pairs("a", "b")}, {"t/1.tar.gz": gzip.compress(pairs("c", "d"))}


def sync(source, dest, **options):
    return api.sync(source, dest, no_prefect=True, **options)


def indexed(folder, files):
    for path, content in (files | {"README": b"words"}).items():
        put(folder / path, content)
    index(folder)
    return folder


@pytest.mark.parametrize(
    "files", [PLAIN, COMPRESSED, PLAIN | COMPRESSED], ids=["tar", "gz", "both"]
)
def test_an_indexed_folder_is_staged_whole_and_proven(files, tmp_path):
    source, dest = indexed(tmp_path / "source", files), tmp_path / "dest"
    with FileServer(source) as web:
        sync(web.url, dest, require_hashes=True)
    assert tree_of(dest) == tree_of(source)
    assert len(catalog(dest, "samples")) == 2 * len(files)

    put(source / "t/later.tar", pairs("e"))
    with pytest.raises(api.UsageError, match=r"\n  t/later.tar"):
        sync(source, dest)
    assert sync(source, dest, exclude="t/later.tar").bytes_fetched == 0
    put(source / "README", b"WORDS")
    with pytest.raises(api.ItemsFailed, match="README has sha256"):
        sync(source, tmp_path / "other", exclude="t/later.tar")


def test_a_damaged_catalog_is_named(tmp_path):
    file = indexed(tmp_path / "source", PLAIN) / CATALOGS[0]
    put(file, file.read_bytes()[:-20])
    with pytest.raises(ManifestError, match=r"files\.pq.*stagein index"):
        sync(tmp_path / "source", tmp_path / "dest")


@pytest.mark.parametrize("others", [{}, PLAIN, COMPRESSED], ids=["none", "tar", "gz"])
def test_an_mds_index_is_refused_if_it_hides_other_shards(others, tmp_path):
    write_mds_set(tmp_path / "source/w", {"shard.00000.mds": small_mds([b"m"])})
    with FileServer(indexed(tmp_path / "source", others)) as web:
        for source in (tmp_path / "source", web.url):
            with pytest.raises(api.UsageError, match=min(others)) if others else nullcontext():
                sync(source, tmp_path / "dest")


def test_an_mds_index_is_proven_by_the_checksum_list_beside_it(tmp_path):
    write_mds_set(source := tmp_path / "source", {"a.mds": small_mds([b"m"])})
    sums = put(source / "SHA256SUMS", f"{sha256_of(source / 'a.mds')}  a.mds\n".encode())
    sync(source, tmp_path / "dest", require_hashes=True)
    sync(sums, tmp_path / "proven", require_hashes=True)
    assert len(json.loads((tmp_path / "proven/index.json").read_text())["shards"]) == 1


def test_going_from_a_folder_to_its_manifest_and_back_is_no_matter_of_dates(caplog):
    pair = "sha256:0123456789abcdef", "2026-09-18 11:10:37"
    assert (is_older(*pair), is_older(*pair[::-1]), caplog.text) == (False, False, "")


@pytest.mark.parametrize(("name", "advice"), [("{0..1}.tar", "leave out"), ("*.tar", "--only")])
def test_a_pattern_or_a_glob_given_as_a_folder_is_told_the_way(name, advice, tmp_path):
    with pytest.raises(SourceError, match=advice):
        sync(f"{tmp_path}/source/{name}", tmp_path / "dest", no_manifest=True)


def test_a_link_in_an_indexed_folder_is_staged_if_it_leads_to_a_file(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name, target in {"file": "README", "folder": "t", "nothing": "gone"}.items():
        (source / name).symlink_to(target)
    with pytest.raises(api.UsageError, match=r"\n  folder\n.*\n.*\n  nothing$"):
        sync(indexed(source, PLAIN), dest := tmp_path / "dest")
    sync(source, dest, exclude=["folder", "nothing"])
    assert (dest / "file").read_text() == "words"
    assert not {"folder", "nothing"} & tree_of(dest).keys()


@pytest.mark.parametrize("part", [{}, {"exclude": ["t/1.tar"]}], ids=["whole", "fitted"])
def test_a_sources_index_with_a_stale_count_is_refused(part, tmp_path):
    source = indexed(tmp_path / "source", PLAIN | {"t/1.tar": pairs("x")})
    assert not sync(source, tmp_path / "dest", no_manifest=True, **part).warnings
    put(source / "t/0.tar", pairs("a", "b", "c"))
    with pytest.raises(api.DataError, match="2 faults"):
        sync(source, tmp_path / "dest", no_manifest=True, **part)
    warnings = sync(source, tmp_path / "dest", no_manifest=True, allow_damage=True, **part).warnings
    assert ["gives 2 samples for t/0.tar, which has 3" in each for each in warnings] == [True, True]
