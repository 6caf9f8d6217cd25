import functools
import os
import subprocess
import sys

import pytest

from tests.support.command import find
from tests.support.trees import CHECKOUT


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """`release(commit)` runs the command line of an earlier release, taken from the history."""

    @functools.cache
    def checked_out(commit):
        folder = tmp_path_factory.mktemp("released")
        command = [find("git") or "false", "-C", CHECKOUT, "archive", commit]
        archive = subprocess.run(command, capture_output=True, check=False)
        if archive.returncode:
            pytest.skip("this checkout has no history")
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)

        def run(*args):
            command = [sys.executable, "-m", "stagein", *map(str, args)]
            subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, check=True)

        return run

    return checked_out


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
