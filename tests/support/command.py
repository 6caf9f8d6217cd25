"""Run the real command line, and find the other programs that a test needs."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import psutil
import pytest

SCRIPTS = Path(sysconfig.get_path("scripts"))
STAGEIN = str(SCRIPTS / "stagein")
WITH_CHILDREN = "STAGEIN_PROCESSES", "2"  # however little there is to fetch


def find(program: str) -> str | None:
    """Look beside this Python, on PATH, and where Debian keeps servers."""
    folders = [str(SCRIPTS), os.environ.get("PATH", os.defpath), "/usr/sbin"]
    return shutil.which(program, path=os.pathsep.join(folders))


def missing(what: str) -> NoReturn:
    """Skip the test. CI installs everything, so there it fails instead."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is missing, and CI must install it")
    pytest.skip(f"{what} is missing")


def require(program: str) -> str:
    """The path of a program that the test cannot do without."""
    return find(program) or missing(program)


def require_loaders() -> str:
    """The Python of the environment that holds the real loaders."""
    return os.environ.get("STAGEIN_LOADERS_PYTHON") or missing("STAGEIN_LOADERS_PYTHON")


def has_ended(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@dataclass(frozen=True)
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self) -> dict[str, Any]:
        return json.loads(self.stdout)


class Stagein:
    """`stagein("sync", source, dest)`. `env` adds to the environment; None removes a variable."""

    def __init__(self, program: str = STAGEIN) -> None:
        self.program = program
        self.started: list[subprocess.Popen[str]] = []

    def __call__(
        self, *args: object, expect: int | None = 0, timeout: float = 240, **options: Any
    ) -> Result:
        """Run to the end. `expect=None` accepts any exit code."""
        return self.finish(self.start(*args, **options), expect=expect, timeout=timeout)

    def start(
        self, *args: object, env: dict[str, object] | None = None, **options: Any
    ) -> subprocess.Popen[str]:
        merged = {**os.environ, **(env or {})}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [self.program, *map(str, args)],
            env={name: str(value) for name, value in merged.items() if value is not None},
            text=True,
            errors="backslashreplace",
            **(pipes | options),
        )
        self.started.append(process)
        return process

    def finish(
        self, process: subprocess.Popen[str], expect: int | None = 0, timeout: float = 240
    ) -> Result:
        """Wait for a process from `start`, and judge it as a call does."""
        stdout, stderr = process.communicate(timeout=timeout)
        result = Result(process.returncode, stdout or "", stderr or "")
        output = f"{process.args} exited {result.code}\n{result.stdout}\n{result.stderr}"
        assert "Traceback (most recent call last)" not in result.stdout + result.stderr, output
        assert expect in (None, result.code), output
        return result

    def close(self) -> None:
        """End what a test left running, gently first so that it can end its own children."""
        for process in self.started:
            with process:
                process.terminate()
                try:
                    process.wait(10)
                except subprocess.TimeoutExpired:
                    print(f"{process.args} ignored SIGTERM", file=sys.stderr)
                    process.kill()
