"""The small process that keeps a hold for as long as a job lives."""

import os
import select
import time
from collections.abc import Callable
from functools import partial


def keep_while_this_process_lives(hold: int) -> None:
    """Forks a process that keeps a copy of `hold`, since a job may close all its descriptors."""
    job = os.getpid()
    if first := os.fork():
        os.waitpid(first, 0)
        return
    try:
        os.setsid()
        os.chdir("/")
        os.closerange(0, hold)
        os.closerange(hold + 1, os.sysconf("SC_OPEN_MAX"))
        wait_for_job = _watch(job)
        if not os.fork():  # once more, so as not to be a child that the job would wait for
            wait_for_job()
    finally:
        os._exit(0)


def _watch(pid: int) -> Callable[[], object]:
    def poll() -> None:
        while True:
            os.kill(pid, 0)  # raises once it is gone
            time.sleep(0.5)

    try:
        return partial(select.select, [os.pidfd_open(pid)], [], [])
    except (AttributeError, OSError):
        return poll
