import functools
import shutil

import pytest

from tests.support.make_shards import make_shards
from tests.support.trees import Generated


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """`generated(kind)`: a source that all tests share, and none may change."""
    return functools.cache(lambda kind: make_shards(kind, tmp_path_factory.mktemp(kind), 2))


@pytest.fixture
def copy_of(generated, tmp_path):
    return lambda kind: Generated(shutil.copytree(generated(kind).root, tmp_path / kind))


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


@pytest.fixture
def sync(stagein, dest):
    def run(source, *options, to=dest, **how):
        return stagein("sync", source, to, "--no-prefect", "--json", *options, **how)

    return run
