"""The journal: once it is flushed, a publish will happen, in this run or the next.

It has two stages, and each can be repeated after a crash. The clearing moves or removes what is in
the way. Then each work tree is merged into the destination by renames.
"""

import errno
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from stagein.destination import work
from stagein.destination.durable import (
    flush,
    flush_file_system,
    free_each,
    make_folders_like,
    write_atomically,
)
from stagein.destination.layout import DamagedState, Destination, encode_state, read_state
from stagein.destination.merging import merge_trees
from stagein.errors import NotReady

# Appends a step to the list of what must go before the merge: ("remove", file), ("rmdir", folder)
# for one that is then empty, or ("move", path, to). Nothing happens until `commit`.
Clearing = Callable[[tuple[str, ...]], object]


@contextmanager
def clearing(destination: Destination) -> Iterator[Clearing]:
    with destination.clearing.open("w") as file:
        yield lambda step: file.write(json.dumps(step) + "\n")
        file.flush()
        os.fsync(file.fileno())


def commit(destination: Destination, trees: Sequence[Path], spared: Sequence[str]) -> None:
    """Journals and publishes the flushed `trees`. `spared` names work that outlives them."""
    flush(destination.work)
    names = [str(tree.relative_to(destination.work)) for tree in trees]
    write_atomically(destination.journal, encode_state({"trees": names, "spared": list(spared)}))
    replay(destination)


def require_no_journal(destination: Destination) -> None:
    if os.path.exists(destination.journal):
        raise NotReady(
            f"An update of {destination.root} is being published, or was cut off. "
            "`stagein sync` finishes it."
        )


def replay(destination: Destination) -> None:
    """Carries out the journal, if there is one. The caller holds the lock."""
    journal = read_state(destination.journal)
    if journal is None:
        return
    if "trees" not in journal:
        raise DamagedState(destination.journal)
    if trees := [destination.work / name for name in journal["trees"]]:
        _carry_out(destination, trees)
        write_atomically(destination.journal, encode_state(journal | {"trees": []}))
    work.tidy(destination, journal.get("spared", ()))
    work.hide(destination)
    work.clear_if_empty(destination)
    destination.journal.unlink()
    flush(destination.state)


def _carry_out(destination: Destination, trees: Sequence[Path]) -> None:
    if not all(tree.is_dir() for tree in trees):
        raise DamagedState(destination.work)
    _clear_the_way(destination)
    merge_trees(trees, destination.root)


def _clear_the_way(destination: Destination) -> None:
    file, root = destination.clearing, str(destination.root)
    if not file.exists():
        return
    with file.open() as lines:
        for action, steps in groupby(map(json.loads, lines), itemgetter(0)):
            if action == "remove":
                free_each(lambda step: _clear(root, *step), steps)
            else:
                for step in steps:
                    _clear(root, *step)
    if file.stat().st_size:
        flush_file_system(destination.root)
    # Its paths mean the old files, so it must be gone for good before a new one arrives.
    file.unlink()
    flush(file.parent)


def _clear(root: str, action: str, path: str, to: str = "") -> None:
    with suppress(FileNotFoundError):
        if action == "remove":
            os.unlink(f"{root}/{path}")
        elif action == "move":
            if not os.path.isdir(folder := os.path.dirname(f"{root}/{to}")):
                make_folders_like(Path(folder), Path(root, path).parent, Path(root))
            os.rename(f"{root}/{path}", f"{root}/{to}")
        else:
            try:
                os.rmdir(f"{root}/{path}")
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                    raise
