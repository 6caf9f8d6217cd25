"""What a folder holds, and what a generated source says it should hold."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
MANIFESTS = CHECKOUT / "tests" / "manifests"


def sha256_of(path: Path | str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 16):
            digest.update(block)
    return digest.hexdigest()


def entries_of(folder: Path | str, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Every file and link with its relative path. `.stagein/` at the top is left out."""
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            if not entry.is_dir(follow_symlinks=False):
                yield name, entry
            elif name != ".stagein":
                yield from entries_of(entry.path, f"{name}/")


def tree_of(dest: Path, digest: Callable[[str], str] = sha256_of) -> dict[str, str]:
    """Each file's path -> its sha256, or "-> target" for a link. Empty if there is no `dest`."""
    return {
        name: f"-> {os.readlink(entry)}" if entry.is_symlink() else digest(entry.path)
        for name, entry in (entries_of(dest) if os.path.exists(dest) else ())
    }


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
