import pytest

from tests.crash.launch import crashes_survived
from tests.crash.scenes import SCENES
from tests.support.disks import make_image, mounted

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("scene", SCENES)]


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
