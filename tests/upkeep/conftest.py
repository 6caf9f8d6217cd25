from functools import partial

import pytest

import stagein as package
from tests.holds.conftest import start_job  # noqa: F401
from tests.staging.conftest import dest, open_folder, server, source, sync  # noqa: F401
from tests.support.disks import make_image, mounted

LATER = "2026-02-02 00:00:00"


@pytest.fixture
def stage(source, dest):  # noqa: F811
    """A sync in this process, which is quicker than the command."""
    return partial(package.sync, source.folder, dest, no_prefect=True)


@pytest.fixture
def update(source, stage):  # noqa: F811
    def run(created=LATER, **options):
        source.save(created=created)
        return stage(**{"keep_previous": True, "prune": True} | options)

    return run


@pytest.fixture
def disk(tmp_path):
    with mounted(make_image(tmp_path / "disk.img", 32)) as folder:
        yield folder
