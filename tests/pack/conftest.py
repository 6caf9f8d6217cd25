import os

import pytest


@pytest.fixture(autouse=True)
def machine(tmp_path_factory):
    """`machine("b")` gives the packs that follow that machine's log.

    pytest reuses its folders' names, and an old log would claim what a test puts in OUT.
    """
    homes = tmp_path_factory.mktemp("cache")

    def switch(name):
        os.environ["XDG_CACHE_HOME"] = str(homes / name)

    switch("a")
    return switch


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"
