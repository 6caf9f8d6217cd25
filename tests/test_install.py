"""stagein as a user installs it: from a wheel or a git URL, and run outside the checkout."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.flows.support import Api
from tests.support.command import Stagein, require
from tests.support.trees import CHECKOUT, tree_of

pytestmark = pytest.mark.slow
FOLDERS = ("stagein", "flows", "tasks", "deployments")
# Dependencies and the build tools are those of this environment, so nothing is downloaded.
OFFLINE = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, so that a build leaves no litter here."""
    root = tmp_path_factory.mktemp("repository")
    litter = shutil.ignore_patterns("__pycache__")
    for folder in FOLDERS:
        shutil.copytree(CHECKOUT / folder, root / folder, symlinks=True, ignore=litter)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, root)
    git = [require("git"), "-C", root, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Snapshot")
    return root


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    out = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", out, repository)
    (built,) = out.glob("stagein-*.whl")
    return built


def install(requirement, folder):
    """A new environment with its own stagein, which borrows this one's other packages."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    # A path in a .pth file is searched, but its own .pth files, and so the checkout, are not.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=folder)
    where = run(python, "-c", "import stagein; print(stagein.__file__)", cwd=folder)
    assert Path(where.strip()).is_relative_to(packages)
    return Stagein(str(folder / "bin/stagein"))


def test_the_wheel_holds_every_file_of_the_package(repository, wheel):
    sources = {
        Path(folder, name).relative_to(repository).as_posix()
        for folder, _, names in os.walk(repository / "stagein", followlinks=True)
        for name in names
        if not name.endswith(".pyc")
    }
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}

    assert packed == sources
    assert {f"stagein/{folder}/__init__.py" for folder in FOLDERS[1:]} <= packed
    assert "stagein/py.typed" in packed


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_stages_through_the_flow(
    origin, repository, wheel, transfer_source, s3, nginx, prefect_server, tmp_path
):
    requirement = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    folder = transfer_source.source
    sources = {"s3": s3.upload(folder), "nginx": nginx.serve(folder), "folder": folder}

    with contextlib.closing(install(requirement, tmp_path / "environment")) as stagein:
        for name, source in sources.items():
            result = stagein("sync", source, name, "--json", cwd=tmp_path, env=prefect_server.env)

            assert result.json["flow_run_id"], result.stderr
            assert tree_of(tmp_path / name) == transfer_source.expected


def test_the_example_deployment_runs_on_a_process_worker(
    wheel, transfer_source, prefect_server, tmp_path, monkeypatch
):
    install(wheel, tmp_path / "environment")
    (example,) = (tmp_path / "environment").glob(
        "lib/*/site-packages/stagein/deployments/prefect.yaml"
    )
    shutil.copy(example, tmp_path)
    monkeypatch.setenv("PREFECT_API_URL", prefect_server.api_url)
    api = Api(prefect_server.api_url)

    def prefect(*words):
        return run(tmp_path / "environment/bin/python", "-m", "prefect", *words, cwd=tmp_path)

    prefect("work-pool", "create", "gpu-nodes", "--type", "process")
    prefect("--no-prompt", "deploy", "--all")
    deployment = api.ask("/deployments/name/stage/nemotron")
    form = deployment["parameter_openapi_schema"]["properties"]
    assert all(field["description"] for field in form.values())
    here = {"source": str(transfer_source.source), "dest": str(tmp_path / "dest"), "min_free": "1M"}
    prefect("deployment", "run", "stage/nemotron", "--params", json.dumps(here))
    prefect("worker", "start", "--pool", "gpu-nodes", "--run-once")

    assert api.latest_run_for(tmp_path / "dest")["state_name"] == "Completed"
    assert tree_of(tmp_path / "dest") == transfer_source.expected
