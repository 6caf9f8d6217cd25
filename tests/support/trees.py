"""What a folder holds, and what a generated source says it should hold."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
MANIFESTS = CHECKOUT / "tests" / "manifests"


def tree_of(dest: Path) -> dict[str, str]:
    """Each file's path -> its sha256, or "-> target" for a link. `.stagein/` is left out."""
    tree = {}
    for folder, folders, files in os.walk(dest):
        if Path(folder) == Path(dest) and ".stagein" in folders:
            folders.remove(".stagein")
        for name in folders + files:
            path = Path(folder, name)
            if path.is_symlink():
                tree[path.relative_to(dest).as_posix()] = f"-> {os.readlink(path)}"
            elif not path.is_dir():
                tree[path.relative_to(dest).as_posix()] = sha256_of(path)
    return tree


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Generated:
    """The output of `make_transfer` or `make_shards`."""

    root: Path

    @property
    def source(self) -> Path:
        """What a bucket would hold."""
        return self.root / "source"

    @property
    def upstream(self) -> Path:
        """The repository that a WebDataset subset was cut from."""
        return self.root / "upstream"

    @property
    def expected(self) -> dict[str, str]:
        """What a staged node must hold, in the form of `tree_of`."""
        return json.loads((self.root / "expected.json").read_text())

    @property
    def samples(self) -> list[tuple[str, ...]]:
        """Every sample of a shard source in order: shard, key, sha256 of its content."""
        lines = (self.root / "samples.tsv").read_text().splitlines()
        return [tuple(line.split("\t")) for line in lines]
