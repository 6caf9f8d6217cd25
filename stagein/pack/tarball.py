"""Writes tarballs whose bytes depend only on names, contents and execute bits."""

import os
import tarfile
from collections.abc import Iterable
from pathlib import Path

from stagein.archive.headers import BLOCK, padded
from stagein.archive.tar import END_MARKER
from stagein.model import Chunks
from stagein.pack.tree import TreeEntry, read

FIXED_MTIME = 946_684_800  # the year 2000; GNU tar warns of 0
_SHORT_NAME_BYTES = 99
_TYPES = {"file": tarfile.REGTYPE, "link": tarfile.SYMTYPE, "folder": tarfile.DIRTYPE}


def tar_chunks(root: Path, nodes: Iterable[TreeEntry], extract_to: str) -> Chunks:
    for node in nodes:
        yield _header(node, extract_to)
        if node.size:
            yield from read(root, node)
            yield bytes(-node.size % BLOCK)
    yield END_MARKER


def member_bytes(node: TreeEntry, extract_to: str) -> int:
    if len(os.fsencode(node.path + node.link_target)) <= _SHORT_NAME_BYTES:
        return BLOCK + padded(node.size)
    return len(_header(node, extract_to)) + padded(node.size)


def _header(node: TreeEntry, extract_to: str) -> bytes:
    info = tarfile.TarInfo(node.path.removeprefix(f"{extract_to}/"))
    info.type, info.size, info.linkname = _TYPES[node.kind], node.size, node.link_target
    info.mode, info.mtime = 0o755 if node.is_executable else 0o644, FIXED_MTIME
    return info.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
