import functools
import gzip
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from stagein.destination.layout import Destination
from stagein.peers.server import ShareOptions, serving
from stagein.peers.tracker import tracker_scope
from stagein.staging.job import Job
from stagein.staging.sync import sync as run_sync
from tests.staging.conftest import dest, eventually, server, source, stack, sync  # noqa: F401
from tests.support.handmade import MIB, noise
from tests.support.make_shards import make_shards

TOKEN = "a-token-for-the-tests"


@pytest.fixture(autouse=True)
def _token():
    os.environ["STAGEIN_SHARE_TOKEN"] = TOKEN


@pytest.fixture
def mixed(source):  # noqa: F811
    """A join of three pieces, a plain and a compressed tarball, and a small file."""
    source.file("big.bin", noise(20 * MIB), parts=3)
    members = {"tree/a": noise(9 * MIB, 1), "tree/empty": None, "tree/link": "a", "tree/b": b"bee"}
    source.tar("tree.tar", members)
    source.tar("zipped.tar.gz", {"zipped/c": b"sea" * 1000}, compress=gzip.compress)
    return source.file("notes.txt", b"notes")


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """`generated(kind)`: a source of shards that no test may change. MDS has only its first few."""

    @functools.cache
    def make(kind):
        shards = make_shards(kind, tmp_path_factory.mktemp(kind), megabytes=1)
        if kind == "mds":
            index = json.loads((file := shards.source / "index.json").read_text())
            file.write_text(json.dumps(index | {"shards": index["shards"][:6]}))
        return shards

    return make


def stage(url, to, **options):
    result = run_sync(Job.from_keywords(url, to, **options))
    assert result.ok, result.error
    return result


def rot(file, at=0):
    """Flips a byte and keeps the mtime, as a failing disk would."""
    before = os.stat(file)
    with open(file, "r+b") as opened:
        byte = os.pread(opened.fileno(), 1, at)
        os.pwrite(opened.fileno(), bytes([byte[0] ^ 1]), at)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def served(origin):
    """The bytes of data that a FileServer has sent."""
    return sum(one.served for one in origin.script.log if not one.name.endswith(".json"))


@pytest.fixture
def share(stack):  # noqa: F811
    """Serves a folder from this process, and returns its URL."""

    def start(folder, within=stack, **options):
        listen = ShareOptions("127.0.0.1:0", **options)
        return within.enter_context(serving({"": Destination.at(folder)}, listen))

    return start


@pytest.fixture
def share_command(stagein):
    """Starts `stagein share`, and returns the process and its URL."""

    def start(folder, *flags):
        process = stagein.start("share", folder, "--listen", "127.0.0.1:0", *flags)
        while not (found := re.search(r"https?://\S+", line := process.stderr.readline())):
            assert line, "it ended"
        return process, found[0]

    return start


class Given:
    """A tracker that gives these peers until they are reported, and then the origin."""

    def __init__(self, *urls):
        self.urls, self.reports, self.joined, self.is_complete = urls, {}, [], None

    def join(self, wanted, size, is_repair):
        self.joined.append((wanted, size, is_repair))
        return self

    def parents(self):
        return [url for url in self.urls if url not in self.reports]

    def report(self, url, fault):
        self.reports[url] = fault

    def leave(self, is_complete):
        self.is_complete = is_complete

    def stage(self, url, to, **options):
        with tracker_scope(self):
            return stage(url, to, **options)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool
