import pytest

from stagein.staging.job import Job
from stagein.staging.sync import sync


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


@pytest.fixture
def extract(source, dest):
    """`sync --no-manifest --extract GLOB...` in this process. It raises what made it fail."""

    def run(*globs, url=None, **options):
        options = {"no_manifest": not url, "retry_for": 0} | options
        result = sync(Job.from_keywords(url or source, dest, extract=globs, **options))
        if result.error:
            raise result.error
        return result

    return run
