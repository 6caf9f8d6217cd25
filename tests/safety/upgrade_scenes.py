"""Kills the upgrade of a stored destination before every few changes to the disk.

python -m tests.safety.upgrade_scenes SCENE FOLDER STRIDE
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.safety.searches import displaced_contents, found_by_a_job
from tests.staging.formats.store_upkeep import first_edition, second_edition
from tests.support.handmade import Handmade
from tests.support.trees import CHECKOUT, tree_of

ARCHIVE = CHECKOUT / "tests/staging/formats/format-1-upkeep.tar.gz"


def unpack(scene, folder):
    subprocess.run(
        ["tar", "-xf", ARCHIVE, "-C", folder, "--strip-components=2", f"./{scene}"], check=True
    )
    return folder / "source", folder / "dest"


def editions(folder):
    """What the first and the second edition of the source hold."""
    source = Handmade(Path(tempfile.mkdtemp(dir=folder)))
    return first_edition(source).expected, second_edition(source).expected


class Upgrade:
    """An audit upgrades, and changes nothing else."""

    def __init__(self, scene, folder):
        self.scene, self.folder = scene, folder
        self.first, self.second = editions(folder)

    def command(self, dest):
        return "audit", dest

    def reset(self, dest):
        shutil.rmtree(dest, ignore_errors=True)
        self.source, _ = unpack(self.scene, self.folder)

    def judge(self, dest):
        from tests.crash import victim

        victim.run("check", dest)
        assert victim.run("sync", self.source, dest)["bytes_fetched"] == 0
        assert (tree_of(dest), found_by_a_job(dest)) == (self.second, self.second.keys())
        if self.scene == "kept":
            assert displaced_contents(dest) == [b"mine"]
            victim.run("rollback", dest)
            assert tree_of(dest) == self.first
        victim.run("audit", dest)


if __name__ == "__main__":
    from tests.crash import trials, victim

    victim.preload()
    place = Path(sys.argv[2])
    print(trials.every_change(Upgrade(sys.argv[1], place), place, int(sys.argv[3])))
