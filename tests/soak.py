"""`make soak`: kill a first stage, an update and a repair at random times, and judge each time."""

import argparse
import math
import tempfile
from pathlib import Path

from tests.crash.trials import SCENES, random_kills, victim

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
        print(f"{name}: {kills} kills, every promise held", flush=True)
