import subprocess

import pytest

from tests.staging.conftest import dest, open_folder, source, stack, sync  # noqa: F401


@pytest.fixture
def start_job(stagein):
    """Starts `hold` with a shell that runs each line that it is sent, until its input ends."""

    def start(*arguments, running=True, **options):
        job = stagein.start("hold", *arguments, "--", "sh", stdin=subprocess.PIPE, **options)
        assert not running or ask(job, "echo running") == "running"
        return job

    return start


@pytest.fixture
def start_sync(stagein, source, dest):  # noqa: F811
    """Starts `sync --wait`, and returns once it says that it waits for jobs."""

    def start(*flags, to=dest, url=source.folder, wait="10m"):
        run = stagein.start("sync", url, to, "--no-prefect", "--json", "--wait", wait, *flags)
        assert any("for the jobs that hold" in line for line in run.stderr)
        return run

    return start


def ask(job, line):
    print(line, file=job.stdin, flush=True)
    return job.stdout.readline().removesuffix("\n")
