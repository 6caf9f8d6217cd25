"""What every format of the registry must do, shown on the data sets of examples.py."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest

from stagein.errors import DataError
from stagein.formats.interface import Format
from stagein.formats.registry import FORMATS, could_hold_samples, fit, is_index, listed_in
from stagein.formats.shard import Scan, StagedFile
from stagein.shards.catalog import write_catalog
from stagein.shards.discovery import find_shards
from stagein.shards.indexes import examine_found, found_indexes
from stagein.shards.shares import find_groups
from tests.formats.examples import COUNTS, EXAMPLES
from tests.shards.helpers import catalog, put


@pytest.fixture(params=EXAMPLES)
def example(request):
    return EXAMPLES[request.param]


@pytest.fixture
def files(example, tmp_path):
    return written(
        tmp_path / "source", dict(example.others) | example.shards[0] | example.shards[1]
    )


def written(folder, contents):
    return {
        path: StagedFile(path, put(folder / path, content), len(content), "", None, None)
        for path, content in contents.items()
    }


def examined(files):
    """Each shard that is found, with its scan or its error."""
    return list(examine_found(find_shards(files, False).shards, files, None))


def test_every_format_has_an_example():
    assert {example.format for example in EXAMPLES.values()} == set(FORMATS)


def test_whole_files_count_right(stagein, example, files, tmp_path):
    source, dest = tmp_path / "source", tmp_path / "dest"
    put(source / "README.md", b"No shard.")
    stagein("sync", source, dest, "--no-manifest", "--no-prefect")
    shards = catalog(dest, "shards")
    assert [(row["format"], row["samples"]) for row in shards] == [
        (example.format, count) for count in COUNTS
    ]
    assert [row["index"] for row in catalog(dest, "samples")] in ([], list(range(sum(COUNTS))))


def test_a_file_cut_at_any_byte_is_refused_unless_the_format_cannot_tell(example, files):
    for path, content in example.shards[1].items():
        missed, file = [], files[path]
        for size in reversed(range(len(content))):
            os.truncate(file.location, size)
            cut = files | {path: file._replace(size=size)}
            _, shard = find_shards(cut, False).shards  # it is not taken for a plain file
            with suppress(DataError):
                FORMATS[example.format].scan(shard, None)
                missed.append(size)
        assert missed[::-1] == [n for n in range(len(content)) if example.cannot_tell(path, n)]
        file.location.write_bytes(content)


def test_the_error_names_the_damaged_file(example, files):
    for path, content in example.shards[1].items():
        cut = files | written(files[path].location.parent, {path: content[: len(content) // 3]})
        (_, sound), (_, error) = examined(cut)
        assert sound.samples == COUNTS[0]
        assert isinstance(error, DataError)
        assert path in str(error)
        files[path].location.write_bytes(content)


def test_a_split_keeps_the_files_of_a_shard_together(example, files):
    assert all(could_hold_samples(path) for shard in example.shards for path in shard)
    sizes = {path: file.size for path, file in files.items()} | {"README.md": 9}
    groups = find_groups(sizes, {})
    assert sorted(map(sorted, groups.values())) == list(map(sorted, example.shards))


def test_an_index_that_is_cut_down_to_a_part_is_the_index_of_that_part(example, files):
    scanned = examined(files)
    of_part = found_indexes(scanned[:1], files, [])
    for path, content in found_indexes(scanned, files, []).items():
        assert is_index(path)
        assert len(listed_in(path, content)) == len(COUNTS)
        assert fit(path, content, example.shards[0], lambda paths: False) == of_part[path]


def test_the_registry_imports_nothing_heavy():
    code = "import sys, stagein.formats.registry; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pyarrow", "numpy"} & set(modules)


def test_a_format_needs_only_its_names_and_a_scan(monkeypatch, tmp_path):
    class Lines(Format):
        name, endings = "lines", (".lines",)

        def scan(self, shard, processes):
            return Scan(shard.data.location.read_bytes().count(b"\n"), {})

    monkeypatch.setitem(FORMATS, "lines", Lines())
    files = written(tmp_path, {"10.lines": b"c\n", "9.lines": b"a\nb\n", "notes.txt": b"d\n"})
    write_catalog(examined(files), tmp_path, [])
    rows = [
        (row["path"], row["samples"], row["first_index"]) for row in catalog(tmp_path, "shards")
    ]
    assert rows == [("9.lines", 2, 0), ("10.lines", 1, 2)]
    assert catalog(tmp_path, "samples") == []
