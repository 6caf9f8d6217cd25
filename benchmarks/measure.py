"""Run one command, and measure its time, CPU, memory and disk."""

import contextlib
import os
import re
import select
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil


class BenchmarkError(Exception):
    """A program is missing, a command failed, or its result is wrong."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    memory_bytes: int
    """The peak of the resident memory of the whole process tree."""
    disk_bytes: int
    """The peak of the space used on the file system, over what was used at the start."""


def measure(
    command: Sequence[object], env: Mapping[str, str], folder: Path, flush: bool
) -> tuple[Measurement, str]:
    """Return the measurement and the output. `flush` adds a sync of `folder`'s file system."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        used_before = shutil.disk_usage(folder).used
        start = time.perf_counter()
        process = subprocess.Popen(
            words,
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            process_group=0,
        )
        try:
            memory, used = watch(process.pid, folder)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if flush:
            subprocess.run(["sync", "-f", folder], check=True)
        seconds = time.perf_counter() - start
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            output = stdout.read()[-1000:] + stderr.read()[-2000:]
            raise BenchmarkError(f"{' '.join(words)} exited {process.returncode}:\n{output}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Measurement(seconds, cpu_seconds, memory, max(0, used - used_before)), stdout.read()


def watch(pid: int, folder: Path) -> tuple[int, int]:
    """Sample memory and used disk until the process ends, and return their peaks.

    A child counts from its second sample: between vfork and exec it shows its parent's memory.
    """
    memory = used = 0
    known = set[int]()
    pause, ended = 0.005, False
    handle = os.pidfd_open(pid)
    try:
        while not ended:
            children = {child.pid for child in psutil.Process(pid).children(recursive=True)}
            memory, known = max(memory, resident_bytes([pid, *children & known])), children
            ended = bool(select.select([handle], [], [], pause)[0])
            used = max(used, shutil.disk_usage(folder).used)
            pause = min(0.1, pause * 1.3)
    finally:
        os.close(handle)
    return memory, used


def resident_bytes(pids: Sequence[int]) -> int:
    """What the processes hold now, or one's own peak if that is more.

    `ru_maxrss` will not do: a child starts with the peak of the process that forked it.
    """
    now, peak = 0, 0
    for process in pids:
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{process}/status").read_text()
            kilobytes = dict(re.findall(r"(VmRSS|VmHWM):\s+(\d+)", status))
            now += int(kilobytes.get("VmRSS", 0))
            peak = max(peak, int(kilobytes.get("VmHWM", 0)))
    return 1024 * max(now, peak)


def settle(patience: float) -> None:
    """Let the disk and the servers finish what the last command gave them."""
    os.sync()
    deadline = time.monotonic() + patience
    while psutil.cpu_percent(0.1) > 25 and time.monotonic() < deadline:
        pass
