"""Starts one of the trials, each of which needs a process of its own."""

import subprocess
import sys

from tests.support.trees import CHECKOUT


def crashes_survived(trial, scene, folder, *numbers):
    command = [sys.executable, "-m", "tests.crash.trials", trial, scene, folder, *map(str, numbers)]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return int(result.stdout)
