"""What holds for each kind of source, against the real thing."""

import os
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import closing
from dataclasses import replace

import pytest

from stagein.errors import Cancelled, SourceChanged, SourceError, UsageError
from stagein.model import SourceObject
from stagein.runtime.cancellation import cancel_scope
from stagein.sources import read_object, source_errors, writable_filesystem
from tests.sources.reading import CONTENT, NAME, ODD_NAMES, OTHER_CONTENT, PIECE, fetch, read_at

FILES = {NAME: CONTENT, "empty": b"", "d/e/deep": b"deep"} | {n: n.encode() for n in ODD_NAMES}
CHANGEABLE = ["folder", "nginx", "s3", "fsspec"]


@pytest.fixture(params=[*CHANGEABLE, "hub"])
def publish(request, folder):
    """Puts files at a source of each kind, and gives its URL."""
    kind = request.param
    backend = request.getfixturevalue(kind) if kind != "fsspec" else None
    url = backend.new_url() if kind == "s3" else None
    versions = iter(range(1_000_000, 2_000_000))

    def put(files):
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
            os.utime(folder / name, (0, next(versions)))
        if kind == "hub":
            backend.commit("datasets/o/r", {f"sub/{name}": data for name, data in files.items()})
            return "hf://datasets/o/r/sub"
        if kind == "s3":
            return backend.upload(folder, url)
        if kind == "nginx":
            return backend.serve(folder)
        return f"local://{folder}" if kind == "fsspec" else str(folder)

    return put


def test_stat_list_and_read(publish, opened):
    counted = []
    source = opened(publish(FILES), on_bytes=counted.append)
    found = source.stat([*FILES, "absent", "d", "d/absent", f"{NAME}/below"])
    assert {name: read_object(source, stored) for name, stored in found.items()} == FILES
    assert sum(counted) == sum(map(len, FILES.values()))
    assert all(stored.tag for stored in found.values())
    assert fetch(source) == CONTENT
    if source.url.startswith("http"):
        assert source.list() is None
        return
    assert source.list(recursive=True) == [found[name] for name in sorted(FILES)]
    assert source.list() == [found[name] for name in sorted(FILES) if "/" not in name]
    assert source.list("d", recursive=True) == source.list("d/e/") == [found["d/e/deep"]]
    assert source.list("d") == source.list("absent") == source.list(NAME) == []


@pytest.mark.parametrize("publish", CHANGEABLE, indirect=True)
@pytest.mark.parametrize("has_tag", [True, False])
def test_versions_never_mix(publish, opened, has_tag):
    source = opened(publish({NAME: CONTENT}))
    stored = source.stat([NAME])[NAME]
    with closing(source.open(stored if has_tag else replace(stored, tag=None))) as reader:
        assert read_at(reader, 0) == CONTENT[:PIECE]
        publish({NAME: OTHER_CONTENT})
        with pytest.raises(SourceChanged, match=f"{NAME} was replaced"):
            read_at(reader, PIECE)


def test_a_later_source_sees_a_change(publish, opened):
    url = publish({NAME: CONTENT})
    assert fetch(opened(url)) == CONTENT
    publish({NAME: b"new"})
    assert fetch(opened(url)) == b"new"


def test_a_missing_object_and_a_wrong_size_are_named(publish, opened):
    source = opened(publish({NAME: CONTENT}))
    with pytest.raises(SourceError, match="absent does not exist") as caught:
        read_object(source, SourceObject("absent", 5))
    assert not caught.value.is_transient
    for size in (0, 5, 900_000):
        with pytest.raises(SourceChanged, match=f"has 800,123 bytes where {size:,} were"):
            read_object(source, SourceObject(NAME, size))


def test_the_rate_limit_holds_over_all_connections(publish, opened):
    source = opened(publish({NAME: CONTENT}), limit_rate=2_000_000)
    stored = source.stat([NAME])[NAME]
    started = time.monotonic()
    assert fetch(source, stored, threads=8) == CONTENT
    assert time.monotonic() - started > 0.3


def test_a_stop_ends_a_wait_for_the_rate_limit(publish, opened):
    stop = threading.Event()
    source = opened(publish({NAME: CONTENT}), limit_rate=1, on_bytes=lambda _: stop.set())
    with cancel_scope(stop), pytest.raises(Cancelled):
        fetch(source)


def test_a_folder_is_listed_through_links_but_not_in_circles(folder, opened):
    (folder / "link").symlink_to(NAME)
    (folder / "circle").symlink_to(".")
    (folder / "dangling").symlink_to("absent")
    os.mkfifo(folder / "pipe")
    assert [stored.name for stored in opened(folder).list(recursive=True)] == ["link", NAME]


def test_a_chained_fsspec_url(tmp_path, opened):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(f"d/{NAME}", CONTENT)
    assert fetch(opened(f"zip://d::{tmp_path}/a.zip")) == CONTENT
    listing = opened(f"zip://::{tmp_path}/a.zip").list(recursive=True)
    assert [stored.name for stored in listing] == [f"d/{NAME}"]


def test_a_folder_is_writable_and_http_is_not(tmp_path):
    filesystem, path = writable_filesystem(str(tmp_path / "a::b"))
    with source_errors(path):
        filesystem.pipe_file(f"{path}/d/x", b"x")
    assert (tmp_path / "a::b/d/x").read_bytes() == b"x"
    with pytest.raises(UsageError, match="cannot be written"):
        writable_filesystem("http://127.0.0.1:1/d")


def test_reading_s3_imports_no_heavy_library(s3, folder):
    code = (
        "import sys; from stagein.sources import *;"
        f"assert open_source([{s3.upload(folder)!r}], ReadPolicy()).list(); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"s3fs", "aiohttp", "fsspec", "huggingface_hub"} & set(modules)
