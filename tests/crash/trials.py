"""Ways to crash a scene. A process of its own, since pytest's has threads that a fork would lose.

python -m tests.crash.trials {every_change,random_kills,power_loss} SCENE FOLDER NUMBER [SEED]
"""

# ruff: noqa: E402
import itertools
import random
import shutil
import sys
from pathlib import Path

from stagein import model

# Small pieces, so that a small file is read in parallel and resumed. The rest imports this value.
model.PIECE_BYTES = 1 << 16
sys.path.append(str(Path(__file__).with_name("small_pieces")))  # child processes inherit it

from stagein.destination import durable
from stagein.destination.durable import flush_file_system
from tests.crash import victim
from tests.crash.scenes import SCENES
from tests.support.disks import mounted

durable.FREED_IN_A_TURN = 2  # so that a few files are replaced and deleted by threads


def every_change(scene, folder, stride):
    """Dies just before the nth change to the disk, for each n until the run ends by itself."""
    dest = folder / "dest"
    for kills, change in enumerate(itertools.count(1, stride)):
        scene.reset(dest)
        ended = victim.run(*scene.command(dest), before_change=change)
        _judge(scene, dest, f"before change {change}")
        if ended:
            return kills
    raise AssertionError


def random_kills(scene, folder, wanted, seed=0):
    """`kill -9` at random times, sometimes of the run that recovers too."""
    dest, rng, kills = folder / "dest", random.Random(seed), 0
    longest = 0.1
    while kills < wanted:
        scene.reset(dest)
        for _ in range(rng.choice((1, 1, 2))):
            delay = rng.uniform(0, longest)
            killed = victim.run(*scene.command(dest), after_seconds=delay) is None
            kills += killed
            longest *= 1.03 if killed else 0.8  # so that the delays span a run, on any machine
            if not scene.is_repeatable and scene.is_done(dest):
                break
        _judge(scene, dest, f"kill {kills}, after {delay:.3f} s")
    return kills


def power_loss(scene, folder, stride):
    """As `every_change`, but only what had reached the disk's image is there afterwards."""
    image, after_loss = folder / "disk.img", folder / "after-loss.img"
    with mounted(image) as disk:
        for kills, change in enumerate(itertools.count(stride, stride)):
            scene.reset(disk / "dest")
            flush_file_system(disk)
            ended = victim.run(*scene.command(disk / "dest"), before_change=change)
            shutil.copyfile(image, after_loss)
            with mounted(after_loss) as rebooted:
                if ended:
                    assert scene.is_done(rebooted / "dest"), "a finished run did not survive"
                    return kills
                _judge(scene, rebooted / "dest", f"power loss before change {change}")
            after_loss.unlink()
    raise AssertionError


def _judge(scene, dest, when):
    try:
        scene.judge(dest)
    except AssertionError as broken:
        broken.add_note(f"{type(scene).__name__}: {when}")
        raise


if __name__ == "__main__":
    trial, name, place, *numbers = sys.argv[1:]
    victim.preload()
    print(globals()[trial](SCENES[name](Path(place)), Path(place), *map(int, numbers)))
