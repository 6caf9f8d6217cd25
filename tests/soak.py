"""`make soak`: kill each scene of tests/crash/ at random, then at each change to the disk."""

import argparse
import math
import tempfile
from pathlib import Path

from tests.crash.trials import SCENES, every_change, random_kills, victim

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    victim.preload()
    for name, scene in SCENES.items():
        with tempfile.TemporaryDirectory() as folder:
            share = math.ceil(args.kills / len(SCENES))
            kills = random_kills(scene(Path(folder)), Path(folder), share, args.seed)
        print(f"{name}: {kills} random kills, every promise held", flush=True)
    for name, scene in SCENES.items():
        with tempfile.TemporaryDirectory() as folder:
            kills = every_change(scene(Path(folder)), Path(folder), 1)
        print(f"{name}: killed before each of {kills} changes, every promise held", flush=True)
