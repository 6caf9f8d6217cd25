"""Kills `sync --first` at its changes to the disk. Its arguments are a folder and a stride."""

import os
import shutil
import sys
from pathlib import Path

from stagein.destination.hold import take_hold
from stagein.destination.layout import Destination
from stagein.destination.readiness import check
from tests.crash import trials, victim
from tests.support.handmade import Handmade
from tests.support.make_shards import tar_of
from tests.support.trees import tree_of

FIRST = "set/0.tar"


class First:
    def __init__(self, folder):
        (folder / "source").mkdir()
        self.source = Handmade(folder / "source")
        for number in range(2):
            members = [(f"{number}-{n}.{field}", b"x") for n in range(3) for field in "ab"]
            self.source.file(f"set/{number}.tar", tar_of(members))

    def command(self, dest):
        return "sync", self.source.folder, dest, "--first", FIRST

    def reset(self, dest):
        shutil.rmtree(dest, ignore_errors=True)

    def judge(self, dest):
        destination, whole = Destination(dest), self.source.expected
        assert not dest.exists() or tree_of(dest).items() <= whole.items()
        assert not check(destination) or tree_of(dest) == whole, "ready, not whole"
        # A job that began on the first part may live through any later crash.
        hold = take_hold(destination)
        if (part := check(destination, FIRST)) and part.only:
            assert Path(part.path, "shardindex.json").is_file()
            assert Path(part.path, FIRST).samefile(dest / FIRST)
        victim.run(*self.command(dest))
        assert check(destination)
        assert tree_of(dest) == whole
        if hold is not None:
            os.close(hold)


if __name__ == "__main__":
    victim.preload()
    folder = Path(sys.argv[1])
    print(trials.every_change(First(folder), folder, int(sys.argv[2])))
