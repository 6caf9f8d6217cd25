"""The journal: once it is flushed, a publish will happen, in this run or the next.

It has two stages, and each can be repeated after a crash. The clearing moves or removes what is in
the way. Then each work tree is merged into the destination by renames, a whole folder at a time
where the destination has none.
"""

import errno
import json
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from stagein.destination import work
from stagein.destination.durable import (
    MOST_SINGLE_FLUSHES,
    flush,
    flush_all,
    flush_file_system,
    free_each,
    write_atomically,
)
from stagein.destination.layout import DamagedState, Destination, encode_state, read_state
from stagein.errors import NotReady
from stagein.tree import is_folder, lstat, walk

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
    work.clear_if_empty(destination)
    destination.journal.unlink()
    flush(destination.state)


def _carry_out(destination: Destination, trees: Sequence[Path]) -> None:
    if not all(tree.is_dir() for tree in trees):
        raise DamagedState(destination.work)
    _clear_the_way(destination)
    root, merged = destination.root, {""}
    is_on_a_disk = hasattr(os, "O_PATH") and os.major(root.stat().st_dev) != 0
    for tree in trees:
        replace = partial(_replace, str(tree), str(root), is_on_a_disk)
        free_each(replace, _merge(tree, str(root), merged))
    flush_all((root / folder for folder in merged), on=root)


def _merge(tree: Path, root: str, merged: set[str]) -> Iterator[str]:
    """Renames what is new into place, and yields the files that would free an old one.

    `merged` gets the folders that were there already, until they are too many to flush singly.
    """
    entered: deque[str] = deque(maxlen=1)
    for path, child in walk(tree, descend=entered.__contains__):
        target = f"{root}/{path}"
        if not child.is_dir(follow_symlinks=False):
            if (found := lstat(target)) and found.st_ino != child.inode():
                yield path
                continue
            os.rename(child.path, target)
            if found:  # two names of one file, and a rename leaves both
                with suppress(FileNotFoundError):
                    os.unlink(child.path)
        elif is_folder(target):
            entered.append(path)
            if len(merged) <= MOST_SINGLE_FLUSHES:
                merged.add(path)
        else:
            os.rename(child.path, target)


def _replace(tree: str, root: str, is_on_a_disk: bool, path: str) -> None:
    """Holds the old file open, or the kernel would free it under the one lock of all renames.

    Not on a network file system, which would keep an open file under another name.
    """
    target, held = f"{root}/{path}", None
    if is_on_a_disk:
        with suppress(OSError):
            held = os.open(target, os.O_PATH | os.O_NOFOLLOW)
    try:
        os.rename(f"{tree}/{path}", target)
    finally:
        if held is not None:
            os.close(held)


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
                os.makedirs(folder, exist_ok=True)
            os.rename(f"{root}/{path}", f"{root}/{to}")
        else:
            try:
                os.rmdir(f"{root}/{path}")
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                    raise
