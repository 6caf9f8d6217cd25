"""`make soak`: kill each scene of tests/crash/ at random, and before each change to the disk."""

import argparse
import math
import sys
import tempfile
from itertools import product

from stagein import machine
from stagein.runtime.threads import parallel_map
from tests.crash.launch import crashes_survived
from tests.crash.scenes import SCENES


def holds(trial, scene, *numbers):
    with tempfile.TemporaryDirectory() as folder:
        try:
            kills = crashes_survived(trial, scene, folder, *numbers)
        except AssertionError as broken:
            print(f"{scene}, {trial}: FAILED\n{broken}", flush=True)
            return False
    print(f"{scene}, {trial}: {kills} kills, every promise held", flush=True)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=", ".join(SCENES))
    parser.add_argument("--kills", type=int, default=1000, help="at random, over all scenes")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if unknown := set(args.scenes) - set(SCENES):
        parser.error(f"no such scene: {', '.join(sorted(unknown))}")
    numbers = {
        "every_change": [1],
        "random_kills": [math.ceil(args.kills / len(SCENES)), args.seed],
    }
    trials = [
        (trial, scene, *numbers[trial]) for trial, scene in product(numbers, args.scenes or SCENES)
    ]
    width = machine.cores() + 1  # a trial waits for the disk a part of the time
    held = list(parallel_map(lambda trial: holds(*trial), trials, width))
    print(f"{sum(held)} of {len(held)} trials passed")
    sys.exit(not all(held))
