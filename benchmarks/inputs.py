"""Generated sources, made once and kept in the scratch folder."""

import hashlib
import json
import random
import shutil
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from tests.support.handmade import piece_list_keys
from tests.support.make_shards import make_shards
from tests.support.make_transfer import make_transfer, noise
from tests.support.trees import Generated, sha256_of


class Inputs:
    """Sizes and counts are those of a full run; `scale` shrinks them."""

    def __init__(self, folder: Path, scale: float) -> None:
        self.folder, self.scale = folder, scale

    def scaled(self, amount: int) -> int:
        return max(1, round(amount * self.scale))

    def transfer(self, megabytes: int) -> Generated:
        return self._cached("transfer", megabytes, make_transfer)

    def shards(self, kind: str, megabytes: int) -> Generated:
        def make(out: Path, size: int) -> None:
            shutil.rmtree(make_shards(kind, out, size).upstream, ignore_errors=True)

        return self._cached(kind, megabytes, make)

    def objects(self, count: int) -> Generated:
        return self._cached("objects", count, make_objects)

    def tiny_objects(self, count: int) -> Generated:
        return self._cached("tiny-objects", count, partial(make_objects, largest=2_000))

    def tarball(self, members: int, ending: str = "dat", changed_every: int = 0) -> Generated:
        """With `changed_every`, a later version in which one member in so many differs."""
        make = partial(make_tarball, ending=ending, changed_every=changed_every)
        return self._cached(f"tarball-{ending}-{changed_every}", members, make)

    def documents(self, count: int) -> Generated:
        return self._cached("documents", count, make_documents)

    def _cached(self, kind: str, amount: int, make: Callable[[Path, int], object]) -> Generated:
        out = self.folder / f"{kind}-{self.scaled(amount)}"
        if not out.exists():
            print(f"  generating {out}", flush=True)
            unfinished = out.with_suffix(".unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            (unfinished / "source").mkdir(parents=True)
            make(unfinished, self.scaled(amount))
            unfinished.rename(out)
        return Generated(out)


def with_piece_list(generated: Generated) -> Path:
    """A transfer source's manifest as `pack` would have written it, in a folder of its own."""
    manifest = generated.root / "listed/manifest.json"
    if not manifest.exists():
        document = json.loads((generated.source / "manifest.json").read_text())
        manifest.parent.mkdir(exist_ok=True)
        document |= piece_list_keys(document, generated.source, manifest.parent)
        manifest.write_text(json.dumps(document))
    return manifest


def small_files(count: int, largest: int) -> Iterator[tuple[str, bytes]]:
    rng = random.Random(0)
    for number in range(count):
        yield f"small/{number // 1000:04d}/{number:07d}.dat", rng.randbytes(rng.randint(1, largest))


def describe(out: Path, files: dict[str, dict[str, object]], expected: dict[str, str]) -> None:
    manifest = {"host": "bench", "created": "2026-01-01 00:00:00", "files": files, "joins": {}}
    (out / "source/manifest.json").write_text(json.dumps(manifest))
    (out / "expected.json").write_text(json.dumps(expected))


def make_objects(out: Path, count: int, largest: int = 16_000) -> None:
    files, expected = {}, {}
    for name, content in small_files(count, largest):
        path = out / "source" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        expected[name] = hashlib.sha256(content).hexdigest()
        files[name] = {"bytes": len(content), "sha256": expected[name]}
    describe(out, files, expected)


def make_tarball(out: Path, members: int, ending: str, changed_every: int) -> None:
    path, expected = out / "source/small.tar", {}
    # Header by header, since a TarFile keeps every member in memory.
    with path.open("wb") as tar:
        for number, (stem, first) in enumerate(small_files(members, largest=2_000)):
            name = stem.removesuffix("dat") + ending
            content = first + b"+" if changed_every and number % changed_every == 0 else first
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 1789729837
            tar.write(info.tobuf(tarfile.GNU_FORMAT) + content + bytes(-len(content) % 512))
            expected[name] = hashlib.sha256(content).hexdigest()
        tar.write(bytes(1024))
    entry = {"bytes": path.stat().st_size, "sha256": sha256_of(path)}
    describe(out, {path.name: entry | {"extract_to": ".", "top": "small"}}, expected)


def make_documents(out: Path, count: int) -> None:
    """Short documents: the catalog's work follows their number, not their length."""
    lengths = np.random.default_rng(0).integers(1, 9, count, dtype=np.int64)
    np.save(out / "source/train.doc_lengths.npy", lengths)
    with (out / "source/train.bin").open("wb") as tokens:
        tokens.writelines(noise(random.Random(0), 2 * int(lengths.sum())))
