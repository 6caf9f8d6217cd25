"""Hidden trees: files that lie in the state folder, under names that no search for data finds.

A job may look for its data with `DEST/**/*.parquet`, which also walks `.stagein/`. So while a
destination holds a version, every other tree in it has `^` in place of each dot: an unfinished
update, the kept version, and files that were set aside. `train/a.jsonl` lies at `train/a^jsonl`.

The two characters trade places, so the same function leads back, and no name grows past its limit.
"""

from pathlib import Path

from stagein.model import STATE_FOLDER

PLAIN, HIDDEN = "data", "hidden"  # the name of a tree's top folder says which kind it is
_SWAP = str.maketrans(".^", "^.")
_UNCHANGED = {"^", "^^", STATE_FOLDER, STATE_FOLDER.translate(_SWAP)}


def disguised(path: str) -> str:
    """A path as a hidden tree spells it, or the reverse. State files keep their names."""
    if "^" not in path and STATE_FOLDER not in path:
        return path.replace(".", "^")
    if is_state(path):
        return path
    return "/".join(n if n in _UNCHANGED else n.translate(_SWAP) for n in path.split("/"))


def is_state(path: str) -> bool:
    return path.partition("/")[0] == STATE_FOLDER


def is_hidden(tree: Path | str) -> bool:
    text = str(tree)
    return text.endswith(f"/{HIDDEN}") and f"/{STATE_FOLDER}/" in text


def spelled_in(tree: Path | str, path: str) -> str:
    """`path` as `tree` spells it. Of a path that was found in `tree`, it gives the true one."""
    return disguised(path) if is_hidden(tree) else path


def location(tree: Path | str, path: str) -> str:
    """Where the file `path` lies in a destination, or in a tree that stands for one."""
    return f"{tree}/{disguised(path) if is_hidden(tree) else path}"


def tree_in(folder: Path) -> Path:
    """The tree of a folder that holds one item or batch, with its records."""
    return folder / (HIDDEN if (folder / HIDDEN).is_dir() else PLAIN)
