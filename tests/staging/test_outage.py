"""A source that goes down in mid-transfer."""

import math

import pytest

from stagein.errors import SourceUnavailable
from stagein.progress import Progress
from stagein.staging.retry import RetryPolicy
from tests.support import faults
from tests.support.trees import tree_of


@pytest.mark.slow
def test_it_is_waited_for_and_the_progress_says_so(stagein, source, server, dest):
    source.file("first", b"x" * 1000).file("second", b"y" * 1000)
    # Retry-After spares the pauses. Three tries of eight requests each used to be the limit.
    outage = server.script.add(faults.status(504, retry_after=0), "second", times=math.inf)
    process = stagein.start("sync", server.url, dest, "--no-prefect")
    line = next(line for line in process.stderr if "waiting for the source" in line)
    assert "left" not in line
    next(line for line in process.stderr if outage.hits > 3 * 8)
    outage.times = 0
    assert "will be tried again" not in stagein.finish(process).stderr  # it was said once
    assert tree_of(dest) == source.expected


def test_the_wait_ends_with_retry_for_and_starts_again_with_progress(monkeypatch):
    now = 1e9
    monkeypatch.setattr("time.monotonic", lambda: now)
    progress, error = Progress(), SourceUnavailable("down")
    policy = RetryPolicy(900, progress)

    def retries_after(seconds, reaching=0):
        nonlocal now
        now += seconds
        with progress.bar("pull a", 100) as bar:
            progress.advance(reaching, bar)
        return policy.should_retry("pull a", error)

    assert retries_after(1, reaching=50)
    assert retries_after(899, reaching=50)
    assert not retries_after(2, reaching=50)  # a tarball that breaks at one place gets no further
    assert retries_after(1, reaching=51)
    error.max_wait = 0
    assert not retries_after(1)
