"""The journal: once it is flushed, a publish will happen, in this run or the next.

It has two stages, and each can be repeated after a crash. The clearing moves or removes what is in
the way. Then each work tree is merged into the destination by renames, a whole folder at a time
where the destination has none.
"""

import errno
import json
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from stagein.destination import work
from stagein.destination.durable import flush, flush_all, flush_file_system, write_atomically
from stagein.destination.layout import DamagedState, Destination, encode_state, read_state


class Clearing:
    """A streamed list of what must go before the merge. Nothing happens until `commit`."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def remove(self, path: str) -> None:
        self._add("remove", path)

    def remove_if_empty(self, folder: str) -> None:
        self._add("rmdir", folder)

    def move(self, path: str, to: str) -> None:
        self._add("move", path, to)

    def _add(self, *step: str) -> None:
        self._file.write(json.dumps(step) + "\n")


def _clearing_file(destination: Destination) -> Path:
    return destination.work / "clearing.jsonl"


@contextmanager
def clearing(destination: Destination) -> Iterator[Clearing]:
    with _clearing_file(destination).open("w") as file:
        yield Clearing(file)
        file.flush()
        os.fsync(file.fileno())


def commit(destination: Destination, trees: Sequence[Path], spared: Sequence[str]) -> None:
    """The trees are flushed already. `spared` names work that outlives this publish."""
    flush(destination.work)
    names = [str(tree.relative_to(destination.work)) for tree in trees]
    write_atomically(destination.journal, encode_state({"trees": names, "spared": list(spared)}))
    replay(destination)


def replay(destination: Destination) -> None:
    """Carries out the journal, if there is one. The caller holds the lock."""
    journal = read_state(destination.journal)
    if journal is None:
        return
    if "trees" not in journal:
        raise DamagedState(destination.journal)
    if trees := [destination.work / name for name in journal["trees"]]:
        _carry_out(destination, trees)
        only_tidying = encode_state(journal | {"trees": []})
        write_atomically(destination.journal, only_tidying)
    work.tidy(destination, journal.get("spared", ()))
    work.clear_if_empty(destination)
    destination.journal.unlink()
    flush(destination.state)


def _carry_out(destination: Destination, trees: Sequence[Path]) -> None:
    if not all(tree.is_dir() for tree in trees):
        raise DamagedState(destination.work)
    _clear_the_way(destination)
    changed: set[str] = set()
    for tree in trees:
        _merge(str(tree), str(destination.root), changed)
    flush_all(changed, on=destination.root)


def _clear_the_way(destination: Destination) -> None:
    file = _clearing_file(destination)
    if not file.exists():
        return
    with file.open() as lines:
        for line in lines:
            _clear(destination.root, *json.loads(line))
    if file.stat().st_size:
        flush_file_system(destination.root)
    # Its paths mean the old files, so it must be gone for good before a new one arrives.
    file.unlink()
    flush(file.parent)


def _clear(root: Path, action: str, path: str, to: str = "") -> None:
    with suppress(FileNotFoundError):
        if action == "remove":
            os.unlink(root / path)
        elif action == "move":
            (root / to).parent.mkdir(parents=True, exist_ok=True)
            os.rename(root / path, root / to)
        else:
            try:
                os.rmdir(root / path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                    raise


def _merge(source: str, target: str, changed: set[str]) -> None:
    changed.add(target)
    with os.scandir(source) as children:
        for child in children:
            place = f"{target}/{child.name}"
            if child.is_dir(follow_symlinks=False) and _is_real_folder(place):
                _merge(child.path, place, changed)
            else:
                os.rename(child.path, place)


def _is_real_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except FileNotFoundError:
        return False
