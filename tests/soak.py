"""`make soak`: a long run of the model test in tests/model/, and then the scenes of tests/crash/,
each killed at random and before each change to the disk."""

import argparse
import math
import subprocess
import sys
import tempfile
from itertools import product

from stagein import machine
from stagein.runtime.threads import parallel_map
from tests.crash.launch import crashes_survived
from tests.crash.scenes import SCENES
from tests.support.trees import CHECKOUT


def holds(trial, scene, *numbers):
    with tempfile.TemporaryDirectory() as folder:
        try:
            kills = crashes_survived(trial, scene, folder, *numbers)
        except AssertionError as broken:
            print(f"{scene}, {trial}: FAILED\n{broken}", flush=True)
            return False
    print(f"{scene}, {trial}: {kills} kills, every promise held", flush=True)
    return True


def model_holds(steps, seed):
    options = [f"--steps={steps}", f"--seed={seed}", f"--processes={machine.cores()}"]
    command = [sys.executable, "-m", "tests.model", *options]
    return subprocess.run(command, cwd=CHECKOUT, check=False).returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    everything = ["model", *SCENES]
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=", ".join(everything))
    parser.add_argument("--steps", type=int, default=20_000, help="of the model test")
    parser.add_argument("--kills", type=int, default=1000, help="at random, over all scenes")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if unknown := set(args.scenes) - set(everything):
        parser.error(f"no such scene: {', '.join(sorted(unknown))}")
    numbers = {
        "every_change": [1],
        "random_kills": [math.ceil(args.kills / len(SCENES)), args.seed],
    }
    chosen = args.scenes or everything
    held = [model_holds(args.steps, args.seed)] if "model" in chosen else []
    scenes = [scene for scene in chosen if scene in SCENES]
    trials = [(trial, scene, *numbers[trial]) for trial, scene in product(numbers, scenes)]
    width = machine.cores() + 1  # a trial waits for the disk a part of the time
    held += parallel_map(lambda trial: holds(*trial), trials, width)
    print(f"{sum(held)} of {len(held)} trials passed")
    sys.exit(not all(held))
