"""Store destinations that a released stagein has left in the middle of their lives.

    python -m tests.staging.formats.store_upkeep /path/to/released/bin/stagein format-1

The archive has a folder for each of SCENES, with source/ and dest/ in it.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.shards.helpers import pairs
from tests.support.command import Stagein
from tests.support.handmade import Handmade

LATER = "2026-02-02 00:00:00"


def first_edition(source):
    source.file("a.jsonl", b"1\n").file("set.v1/0.tar", pairs("a")).file("dropped.txt", b"dropped")
    return source.tar(
        "t.tar", {"t/same.jpg": b"same", "t/changed.jpg": b"1", "t/l.jpg": "same.jpg"}
    )


def second_edition(source):
    source.file("a.jsonl", b"2\n").drop("dropped.txt").save(created=LATER)
    return source.tar(
        "t.tar", {"t/same.jpg": b"same", "t/changed.jpg": b"2", "t/l.jpg": "same.jpg"}
    )


def kept(sync, stagein, source, dest):
    """A kept version, a leftover, a displaced file and an audit."""
    (dest / "a.jsonl").mkdir(parents=True)
    (dest / "a.jsonl/notes.txt").write_text("mine")
    sync("--overwrite")
    second_edition(source)
    sync("--keep-previous")
    stagein("audit", dest, "--node", "node", "--no-prefect")


def waiting(sync, stagein, source, dest):
    """An update that is verified, and that a job has kept from being published."""
    sync()
    second_edition(source)
    update = stagein.program, "sync", source.folder, dest, "--node", "node", "--no-prefect"
    stagein("hold", dest, "--", *update, expect=1)


def rolled_back(sync, stagein, source, dest):
    sync()
    second_edition(source)
    sync("--keep-previous", "--prune")
    stagein("rollback", dest)


def first_part(sync, stagein, source, dest):
    (source.folder / "a.jsonl").write_bytes(b"!\n")
    sync("--first", "set.v1", expect=4)
    first_edition(source)


def in_place(sync, stagein, source, dest):
    stagein("sync", source.folder, source.folder, "--node", "node", "--no-prefect")


SCENES = {scene.__name__: scene for scene in (kept, waiting, rolled_back, first_part, in_place)}


def store(stagein, name):
    top = Path("/tmp", name)  # receipts and reports hold this path
    for scene, play in SCENES.items():
        (top / scene / "source").mkdir(parents=True)
        source, dest = first_edition(Handmade(top / scene / "source")), top / scene / "dest"

        def sync(*flags, places=(source.folder, dest), **options):
            stagein("sync", *places, "--node", "node", "--no-prefect", *flags, **options)

        play(sync, stagein, source, dest)
        for note in dest.glob(".stagein/**/*.json"):
            if note.name.startswith(("holder-", "waiting")):  # they name this machine
                note.unlink()
    archive = Path(__file__).with_name(f"{name}-upkeep.tar.gz")
    options = ["--format=pax", "--sort=name", "--numeric-owner", "--owner=0", "--group=0"]
    subprocess.run(["tar", *options, "-czf", archive, "-C", top, "."], check=True)
    shutil.rmtree(top)


if __name__ == "__main__":
    store(Stagein(sys.argv[1]), sys.argv[2])
