import contextlib
import os
import threading
import time

import pytest

from tests.support import faults
from tests.support.faulty import FileServer
from tests.support.handmade import Handmade
from tests.support.users import public_folder


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return Handmade(tmp_path / "source")


@pytest.fixture
def server(source):
    with FileServer(source.folder) as serving:
        yield serving


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


@pytest.fixture
def sync(stagein, source, dest):
    """Returns the JSON of `sync --no-prefect`, with its standard error added as "log"."""

    def run(*flags, url=None, to=dest, **options):
        result = stagein(
            "sync", url or source.folder, to, "--no-prefect", "--json", *flags, **options
        )
        return result.json | {"log": result.stderr}

    return run


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as entered:
        yield entered


@pytest.fixture
def open_folder():
    if os.geteuid():
        pytest.skip("only root can become another user")
    with public_folder() as folder:
        yield folder


@pytest.fixture
def gate(server):
    """Holds back the source's answer for `slow` until it is set."""
    opened = threading.Event()
    server.script.add(faults.call(lambda: opened.wait(120)), "slow")
    yield opened
    opened.set()
