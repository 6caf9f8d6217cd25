"""Small sources with chosen contents, and ways to damage what is staged from them."""

import hashlib
import io
import json
import os
import random
import tarfile
from dataclasses import dataclass
from pathlib import Path

from stagein.auditing import AuditJob, audit
from stagein.destination.layout import Destination
from stagein.destination.readiness import check
from stagein.model import PIECE_BYTES
from stagein.staging.job import Job, SyncOptions
from stagein.staging.sync import sync
from tests.support.command import STAGEIN, Stagein, require
from tests.support.trees import tree_of

PART_BYTES = PIECE_BYTES + 4000  # so that the second piece spans two parts
JOINED_BYTES = 2 * PIECE_BYTES + 5000


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def tarball(members, mode="w"):
    """A member is its bytes, or the fields of its TarInfo with an optional `data`."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=mode, errors="surrogateescape") as tar:
        for name, member in members.items():
            fields = {"data": member} if isinstance(member, bytes) else dict(member)
            data, info = fields.pop("data", b""), tarfile.TarInfo(name)
            for field, value in ({"size": len(data), "mtime": 1_700_000_000} | fields).items():
                setattr(info, field, value)
            tar.addfile(info, io.BytesIO(data))
    return out.getvalue()


def write_source(folder, files, split=None, created="2026-01-01T00:00:00"):
    """`split` gives some of `files` a part size. Names with ".tar" in them are unpacked."""
    manifest = {"host": "packer", "created": created, "files": {}, "joins": {}}

    def facts(data):
        return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}

    for name, data in files.items():
        unpack = {"extract_to": "."} if ".tar" in name else {}
        objects = {name: data}
        if size := (split or {}).get(name):
            starts = range(0, len(data), size)
            objects = {f"{name}.part{n:02d}": data[at : at + size] for n, at in enumerate(starts)}
            manifest["joins"][name] = facts(data) | {"parts": list(objects)} | unpack
        for key, content in objects.items():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(content)
            manifest["files"][key] = facts(content) | ({} if size else unpack)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def small_files():
    members = {
        "tree/a.bin": noise(30_000, 1),
        "tree/run.sh": {"data": b"#!/bin/sh\n", "mode": 0o755},
        "tree/frozen.bin": {"data": noise(3000, 2), "mode": 0o444},
        "tree/twin.bin": {"type": tarfile.LNKTYPE, "linkname": "tree/a.bin"},
        "tree/latest": {"type": tarfile.SYMTYPE, "linkname": "a.bin"},
        "tree/hollow": {"type": tarfile.DIRTYPE, "mode": 0o755},
        "tree/nothing": b"",
        "tree/deep/b.bin": noise(20_000, 3),
    }
    return {
        "tree.tar": tarball(members),
        "zipped.tar.gz": tarball({"zipped/c.bin": noise(5000, 4), "zipped/log": b"0"}, "w:gz"),
        "plain/d.bin": noise(10_000, 5),
        "empty": b"",
    }


@dataclass
class Staged:
    source: Path
    dest: Path
    whole: dict[str, str]

    def audit(self, **options):
        return audit(AuditJob(self.dest, **options))

    def problems(self, **options):
        return {found.path: found.kind for found in self.audit(**options).problems}

    def not_ready(self, only=()):
        """The paths that `check` complains of."""
        return {found.path for found in check(Destination.at(self.dest), only).problems}

    def repair(self, **options):
        """Returns the bytes fetched, having made sure that all is as it was staged."""
        result = self.audit(repair=True, **options)
        assert result.ok, result.error
        assert result.repaired
        assert tree_of(self.dest) == self.whole
        assert not self.not_ready(result.receipt.origin.only)
        return result.bytes_fetched


def stage(source, dest, **options):
    result = sync(Job(source, dest, SyncOptions(**options)))
    assert result.error is None, result.error
    return Staged(source, dest, tree_of(dest))


def flip(file, at=None):
    """Rot: one byte changes, and neither size nor mtime does."""
    before = file.stat()
    at = before.st_size // 2 if at is None else at
    file.chmod(0o600)
    with file.open("r+b") as opened:
        opened.seek(at)
        opened.write(bytes([os.pread(opened.fileno(), 1, at)[0] ^ 1]))
    file.chmod(before.st_mode)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def unprivileged(*args, **options):
    """Runs stagein so that file modes bind it, even under root."""
    if os.geteuid():
        return Stagein()(*args, **options)
    drop = ["--inh-caps=-all", "--bounding-set=-all"]
    return Stagein(require("setpriv"))(*drop, STAGEIN, *args, **options)
