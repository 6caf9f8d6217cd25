"""Small tarballs, and the ways to read them that the tests share."""

import io
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from stagein.destination.disk_space import DiskSpace
from stagein.destination.records import EntryList
from stagein.model import Untar
from stagein.transfer.untar import extract

REAL = Path(__file__).parents[3] / "shared/real/tar"
REAL_TARS = [pytest.param(path, id=path.name) for path in sorted(REAL.glob("*.tar"))]


def member(name, data=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size, info.mtime = len(data), 1_600_000_000
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def folder(name, mode=0o755):
    return member(name, type=tarfile.DIRTYPE, mode=mode)


def link(name, target):
    return member(name, type=tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return member(name, type=tarfile.LNKTYPE, linkname=target)


def tar_of(*members, **options):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", **options) as archive:
        for info, data in members:
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def chunked(data, size=777):
    """Like a download, it overwrites each chunk with the next."""
    buffer = memoryview(bytearray(size))
    for start in range(0, len(data), size):
        part = data[start : start + size]
        buffer[: len(part)] = part
        yield buffer[: len(part)]


def unpack(data, root, *, min_free=0, checkpoint=lambda: None, processes=None, **sink):
    with closing(EntryList(root.parent)) as entries:
        space = DiskSpace(root.parent, min_free)
        extract(
            chunked(data, 70_001),
            "data.tar",
            Untar(**sink),
            root,
            space,
            entries,
            checkpoint=checkpoint,
            processes=processes,
            keep_mtimes=True,
        )
        return list(entries.entries())
