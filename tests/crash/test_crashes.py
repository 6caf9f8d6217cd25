import subprocess
import sys

import pytest

from tests.crash.scenes import SCENES
from tests.support.disks import make_image, mounted
from tests.support.trees import CHECKOUT

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("scene", SCENES)]


def crashes_survived(trial, scene, folder, number):
    command = [sys.executable, "-m", "tests.crash.trials", trial, scene, folder, str(number)]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


def test_a_crash_at_every_few_changes_to_the_disk(scene, tmp_path):
    """`make soak` takes every one."""
    assert crashes_survived("every_change", scene, tmp_path, SCENES[scene].stride) > 5


def test_kills_at_random_times(scene, tmp_path):
    kills = SCENES[scene].kills
    assert crashes_survived("random_kills", scene, tmp_path, kills) >= kills


def test_power_loss(scene, tmp_path):
    with mounted(make_image(tmp_path / "disk.img", 12)):
        pass  # skips where images cannot be mounted
    assert crashes_survived("power_loss", scene, tmp_path, SCENES[scene].power_stride) > 2
