"""Writes tarballs whose bytes depend only on names, contents and execute bits."""

import os
import tarfile
from collections.abc import Iterable
from pathlib import Path

from stagein.archive.headers import BLOCK, padded
from stagein.archive.tar import END_MARKER
from stagein.model import Chunks, FileEntry
from stagein.packing.tree import OnEntry, TreeEntry, read_whole

FIXED_MTIME = 946_684_800  # the year 2000; GNU tar warns of 0
_SHORT_NAME_BYTES = 99
_GATHERED_BYTES = 1 << 20
_TYPES = {"file": tarfile.REGTYPE, "link": tarfile.SYMTYPE, "folder": tarfile.DIRTYPE}


def tar_chunks(
    root: Path, nodes: Iterable[TreeEntry], extract_to: str, on_entry: OnEntry
) -> Chunks:
    """The tarball, with its small pieces gathered, since each chunk has a cost further on."""
    gathered = bytearray()
    for node in nodes:
        gathered += _header(node, extract_to)
        if node.kind == "link":
            on_entry(FileEntry(node.path, "link", link_target=node.link_target))
        for chunk in read_whole(root, node, on_entry) if node.kind == "file" else ():
            if len(chunk) < _GATHERED_BYTES:
                gathered += chunk
            else:
                yield from (bytes(gathered), chunk)
                gathered.clear()
        gathered += bytes(-node.size % BLOCK)
        if len(gathered) >= _GATHERED_BYTES:
            yield bytes(gathered)
            gathered.clear()
    yield bytes(gathered) + END_MARKER


def member_bytes(node: TreeEntry, extract_to: str) -> int:
    if len(os.fsencode(node.path + node.link_target)) <= _SHORT_NAME_BYTES:
        return BLOCK + padded(node.size)
    return len(_header(node, extract_to)) + padded(node.size)


def _header(node: TreeEntry, extract_to: str) -> bytes:
    info = tarfile.TarInfo(node.path.removeprefix(f"{extract_to}/"))
    info.type, info.size, info.linkname = _TYPES[node.kind], node.size, node.link_target
    info.mode, info.mtime = 0o755 if node.is_executable else 0o644, FIXED_MTIME
    return info.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
