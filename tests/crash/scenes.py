"""Each way to change a destination, with the promises that must hold after a crash."""

import gzip
import json
import os
import shutil
from pathlib import Path

from stagein.destination import work
from stagein.destination.layout import Destination
from stagein.destination.readiness import check, is_intact
from stagein.fleet.config import Dataset
from stagein.fleet.eviction import Evictor
from stagein.model import PIECE_BYTES, SMALL_BYTES
from stagein.staging.job import Job
from tests.crash import victim
from tests.support.handmade import Handmade, noise, sha256
from tests.support.trees import tree_of

JOIN_BYTES = PIECE_BYTES * 7 // 2
JOBS_FILE = {"t/added-by-a-job": sha256(b"mine")}


def _source(folder):
    folder.mkdir(parents=True)
    source = Handmade(folder).file("d/join", noise(JOIN_BYTES), parts=2).file("d/same", b"same")
    source.file("swap", b"a file").file("dropped", b"dropped")
    source.tar("t.tar", {"t/a": noise(3000), "t/link": "a", "t/sub/old": b"old"})
    return source.tar("z.tar", {"z/b": noise(3000, 1)}, compress=gzip.compress)


class FirstStage:
    stride, power_stride, kills = 7, 31, 8  # how closely the tests look; `make soak` takes all
    is_repeatable = True  # whether its command succeeds again once it is done

    def __init__(self, folder: Path):
        self.source = _source(folder / "source")
        self.start = folder / "start"
        (self.start / "t").mkdir(parents=True)
        (self.start / "t/added-by-a-job").write_bytes(b"mine")
        self.was_ready = False
        self.prepare()
        self.before, self.after = tree_of(self.start), self.source.expected | JOBS_FILE

    def prepare(self):
        pass

    def command(self, dest):
        return "sync", self.source.folder, dest

    def reset(self, dest):
        shutil.rmtree(dest, ignore_errors=True)
        shutil.copytree(self.start, dest, symlinks=True)

    def judge(self, dest):
        destination, tree = Destination(dest), tree_of(dest)
        for path, content in tree.items():
            assert self.may_stand(path, content), f"unverified bytes are at {path}"
        assert JOBS_FILE.items() <= tree.items(), "a job's file was lost"
        if not check(destination).problems:
            assert tree == self.after or (self.was_ready and tree == self.before), (
                "ready, not whole"
            )
        elif not destination.journal.exists():
            self.judge_unpublished(tree)

        most = self.most_to_fetch(destination)
        fetched = victim.run(*self.command(dest))["bytes_fetched"]
        assert fetched <= most, f"fetched {fetched} bytes where {most} were left"
        assert tree_of(dest) == self.after
        assert not check(destination).problems
        names = [path.name for path in destination.state.rglob("*")]
        assert not [name for name in names if name == "work" or "tmp" in name], names

    def is_done(self, dest):
        return victim.run(*self.command(dest))["bytes_fetched"] == 0

    def may_stand(self, path, content):
        return content in (self.before.get(path), self.after.get(path))

    def judge_unpublished(self, tree):
        assert not self.was_ready, "the last version is not ready, and nothing is being published"
        assert tree == self.before, "something was published without a journal"

    def most_to_fetch(self, destination):
        if destination.journal.exists():
            return 0
        finished = [r for r in work.finished_records(destination) if is_intact(r, {}, ())]
        done = {record.header.item for record in finished}
        files = self.source.manifest["files"].items()
        return sum(entry["bytes"] for name, entry in files if name.split(".part")[0] not in done)


class ByPieces(FirstStage):
    """A file that is written in any order, and whose flushed pieces a resume takes unread."""

    stride, power_stride, kills = 29, 23, 3
    verify, processes = "pieces", "0"

    def prepare(self):
        self.source.file("d/large", noise(SMALL_BYTES + JOIN_BYTES, 5), parts=3).list_pieces()

    def command(self, dest):
        os.environ["STAGEIN_PROCESSES"] = self.processes
        return *super().command(dest), "--verify", self.verify

    def judge(self, dest):
        super().judge(dest)
        victim.run("audit", dest)  # the record has the right hash of each piece
        del os.environ["STAGEIN_PROCESSES"]


class ByPiecesInChildren(ByPieces):
    stride, power_stride, kills = 37, 41, 3
    processes = "2"


class ByPartsInChildren(ByPiecesInChildren):
    verify = "parts"


class LargeTarball(FirstStage):
    """It goes on from a checkpoint, and rebuilds what lies before that for its sha256."""

    stride, power_stride, kills = 17, 19, 3

    def prepare(self):
        members = {f"big/{n // 4}/{n}": noise(PIECE_BYTES * (n % 3) + n, n) for n in range(20)}
        self.source.tar("big.tar", {"big/link": "0/0"} | members | {"big/empty": None})

    def most_to_fetch(self, destination):
        most, spared = super().most_to_fetch(destination), 0
        for file in destination.work.glob("partial*/checkpoint"):
            spared += json.loads(file.read_text())["offset"] // PIECE_BYTES * PIECE_BYTES
        return most - spared


class LargeTarballByPieces(LargeTarball):
    """Here only the flush before a checkpoint vouches for the files."""

    def prepare(self):
        super().prepare()
        self.source.list_pieces()


class Update(FirstStage):
    def prepare(self):
        victim.run("sync", self.source.folder, self.start)
        self.was_ready = True
        self.source.drop("swap").drop("dropped").file("swap/inner", b"a folder now")
        self.source.file("d/join", noise(JOIN_BYTES, 2), parts=2).file("added", b"added")
        self.source.tar("t.tar", {"t/a": noise(3000, 3), "t/link": "sub", "t/sub": b"a file now"})
        self.source.save(created="2026-02-02 00:00:00")

    def command(self, dest):
        return *super().command(dest), "--prune"


class UnchangedMembers(Update):
    """Until the publish, these have a name in the old version and one in the work area."""

    stride, power_stride, kills = 13, 37, 3

    def prepare(self):
        same = {f"u/{n}": noise(100, n) for n in range(4)}
        self.source.tar("u.tar", same | {"u/changed": b"old", "u/dropped": b"dropped"})
        victim.run("sync", self.source.folder, self.start)
        self.was_ready = True
        self.source.tar("u.tar", same | {"u/changed": b"new"}).save(created="2026-02-02 00:00:00")


class Reuse(Update):
    """Of this update, only the join's new end and one of two equal files need be fetched."""

    def prepare(self):
        victim.run("sync", self.source.folder, self.start)
        self.was_ready = True
        self.source.file("d/join", noise(JOIN_BYTES) + noise(JOIN_BYTES // 2, 4), parts=3)
        self.source.drop("dropped").file("renamed", b"dropped")
        self.source.file("twin/a", b"twin").file("twin/b", b"twin")
        self.source.save(created="2026-02-02 00:00:00")

    def most_to_fetch(self, destination):
        return min(super().most_to_fetch(destination), JOIN_BYTES // 2 + len(b"twin"))


class Repair(FirstStage):
    def prepare(self):
        victim.run("sync", self.source.folder, self.start)
        for path in ("d/join", "t/a", "z/b"):
            file = self.start / path
            before = file.stat()
            with file.open("r+b") as rotting:
                rotting.write(b"rot")
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        (self.start / "dropped").unlink()

    def command(self, dest):
        return "audit", dest, "--repair"

    def judge_unpublished(self, tree):
        """A repair mends file by file, so any mix of damaged and mended files may stand."""


class KeepPrevious(Update):
    """An earlier kept version has to go, and the outgoing one must be whole afterwards."""

    stride, power_stride, kills = 13, 41, 3

    def prepare(self):
        victim.run("sync", self.source.file("d/same", b"at first").folder, self.start)
        victim.run(
            "sync", self.source.file("d/same", b"same").folder, self.start, "--keep-previous"
        )
        super().prepare()

    def command(self, dest):
        return *super().command(dest), "--keep-previous"

    def judge(self, dest):
        super().judge(dest)
        victim.run("rollback", dest)
        assert tree_of(dest) == self.before
        assert not check(Destination(dest)).problems


class Rollback(Update):
    stride, power_stride, kills = 7, 23, 3
    is_repeatable = False

    def __init__(self, folder):
        super().__init__(folder)
        self.version = check(Destination(self.start)).version
        victim.run(*super().command(self.start), "--keep-previous")
        self.before, self.after = self.after, self.before
        shutil.rmtree(self.source.folder)

    def command(self, dest):
        return "rollback", dest

    def judge(self, dest):
        destination, tree = Destination(dest), tree_of(dest)
        assert all(self.may_stand(*entry) for entry in tree.items()), "unverified bytes"
        assert JOBS_FILE.items() <= tree.items(), "a job's file was lost"
        if not destination.journal.exists():
            assert check(destination), "not ready, and nothing is being published"
            assert tree == self.before or self.is_done(dest), "ready, not whole"
        if not self.is_done(dest):
            victim.run(*self.command(dest))
        assert self.is_done(dest)
        assert not destination.previous.exists()

    def is_done(self, dest):
        found = check(Destination(dest), expect=self.version)
        return found.ok and tree_of(dest) == self.after


class Remove(KeepPrevious):
    """Both another removal and a sync must be able to go on from wherever it stopped."""

    stride, power_stride, kills = 5, 13, 3

    def __init__(self, folder):
        super().__init__(folder)
        victim.run(*super().command(self.start))
        self.before = tree_of(self.start)

    def command(self, dest):
        return "remove", dest

    def judge(self, dest):
        tree = tree_of(dest)
        assert JOBS_FILE.items() <= tree.items() <= self.before.items()
        assert tree == self.before or not check(Destination(dest)), "ready, not whole"
        copy = shutil.copytree(dest, self.start.with_name("copy"), symlinks=True)
        victim.run("sync", self.source.folder, copy)
        assert check(Destination(copy))
        assert tree_of(copy) == self.before
        shutil.rmtree(copy)
        victim.run("remove", dest)
        assert self.is_done(dest)
        assert os.listdir(dest) == ["t"]

    def is_done(self, dest):
        return tree_of(dest) == JOBS_FILE and not check(Destination(dest))


class Eviction(Remove):
    stride, power_stride, kills = 6, 11, 3

    def __init__(self, folder):
        super().__init__(folder)
        victim.run("remove", self.start, "--previous")  # which would be room enough

    def command(self, dest):
        return self.evict, dest

    def evict(self, dest):
        needy = Dataset("new", Job(self.source.folder, dest.with_name("needy")))
        needy.job.destination.state.mkdir(parents=True, exist_ok=True)
        unused = Dataset("old", Job(self.source.folder, dest), on_demand=True)
        Evictor(needy, [unused]).make_room(JOIN_BYTES)


SCENES = {
    "first": FirstStage,
    "pieces": ByPieces,
    "pieces-in-children": ByPiecesInChildren,
    "parts-in-children": ByPartsInChildren,
    "tarball": LargeTarball,
    "tarball-by-pieces": LargeTarballByPieces,
    "update": Update,
    "unchanged-members": UnchangedMembers,
    "reuse": Reuse,
    "repair": Repair,
    "keep-previous": KeepPrevious,
    "rollback": Rollback,
    "remove": Remove,
    "eviction": Eviction,
}
