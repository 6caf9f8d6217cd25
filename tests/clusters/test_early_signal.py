"""scancel, or a deleted pod, may signal `hold` before it has become the job."""

import re
import signal
from pathlib import Path

import pytest

from stagein.runtime.cancellation import poll
from stagein.staging.job import Job
from stagein.staging.sync import sync
from tests.fleet.sources import write_version


def catches(pid, number):
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(caught, 16) >> (number - 1) & 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_hold_starts_is_not_lost(number, stagein, tmp_path):
    write_version(tmp_path / "source", {"a": b"a"})
    sync(Job(tmp_path / "source", tmp_path / "data"))
    process = stagein.start("hold", tmp_path / "data", "--", "sleep", 5)
    any(catches(process.pid, signal.SIGTERM) for _ in poll(0.002, 3))

    process.send_signal(number)

    assert stagein.finish(process, expect=None).code in (128 + number, -number)
