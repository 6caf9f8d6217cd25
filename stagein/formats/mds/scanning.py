"""Checking one file of an MDS shard against its index entry."""

import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa

from stagein.archive import codecs
from stagein.errors import DataError
from stagein.formats.mds import layout
from stagein.formats.mds.entries import MAX_SHARD_BYTES, Entry, check_info, known_hashes, unpack
from stagein.formats.mds.names import MDS_CODECS
from stagein.formats.reading import Buffer, mapped
from stagein.formats.shard import Scan, damaged
from stagein.hashing import Checksums, chunks_of
from stagein.model import ShardSpec


def looks_like_shard(file: Path, path: str) -> bool:
    """Other programs use the ending .mds too. A stream that breaks at once counts as damaged."""
    codec = path.rpartition(".")[2]
    chunks = chunks_of(file)
    try:
        head, _ = codecs.peek(codecs.decompress(chunks, codec, path) if codec != "mds" else chunks)
    except DataError:
        return True
    return layout.starts_as_shard(head)


def scan(file: Path, path: str, spec: ShardSpec) -> Scan:
    entry, role = unpack(spec)
    if role.startswith("zip"):
        return _scan_compressed(file, path, entry, role)
    with file.open("rb") as opened, mapped(opened) as raw:
        if entry:
            check_info(path, len(raw), {}, entry[role])
        return scan_raw(raw, path, entry, role)


def scan_raw(raw: Buffer, path: str, entry: Entry | None = None, role: str = "raw_data") -> Scan:
    """Checks a raw shard against its entry, or without one against itself alone."""
    if entry and entry.get("raw_meta") and role == "raw_data":
        return Scan(entry["samples"], {})  # lines of text: the .meta file says where they lie
    offsets = layout.read_offsets(raw, path)
    count = len(offsets) - 1
    if entry and count != entry["samples"]:
        raise damaged(path, f"has {count:,} samples, but its index says {entry['samples']:,}")
    if entry and role == "raw_meta":
        if offsets[-1] != (size := entry["raw_data"]["bytes"]):
            raise damaged(
                path, f"has offsets that end at {offsets[-1]:,}, in data of {size:,} bytes"
            )
        return Scan(count, {}, pa.table(layout.spans(offsets)))
    config = layout.read_config(raw, offsets, path)
    columns = layout.columns_of(config, path)
    if entry and columns != (stated := layout.columns_of(entry, f"The entry of {path}")):
        has, says = (ascii(list(map(tuple, side)))[:300] for side in (columns, stated))
        raise damaged(path, f"has the columns {has}, but its index says {says}")
    return Scan(count, {"config": config}, layout.read_rows(raw, offsets, columns, path))


def _scan_compressed(file: Path, path: str, entry: Entry | None, role: str) -> Scan:
    raw_role = role.replace("zip", "raw")
    info = entry.get(raw_role) if entry else None
    codec = str(entry.get("compression")).partition(":")[0] if entry else path.rpartition(".")[2]
    if codec not in MDS_CODECS:
        raise damaged(path, f"is compressed with {codec!r}, says its index, which is no MDS codec")
    with tempfile.TemporaryFile() as spool:
        most = info["bytes"] if info else MAX_SHARD_BYTES
        for chunk in codecs.decompress(chunks_of(file), codec, path):
            if spool.tell() + len(chunk) > most:
                cause = f"decompresses to more than the {most:,} bytes that it may have"
                raise damaged(path, cause)
            spool.write(chunk)
        spool.flush()
        size = spool.tell()
        if info:
            check_info(f"{path}, decompressed,", size, {}, info)
        with mapped(spool) as raw:
            found = scan_raw(raw, path, entry, raw_role)
        described: dict[str, Any] = info or found.facts["config"]
        checksums = Checksums(sorted({"sha256", *known_hashes(described.get("hashes"))}))
        spool.seek(0)
        while chunk := spool.read(1 << 20):
            checksums.update(chunk)
    digests = checksums.digests()
    if info:
        check_info(f"{path}, decompressed,", size, digests, info)
    rows = found.rows and found.rows.drop_columns("offset")  # no pread can get these samples
    return Scan(found.samples, found.facts | {"bytes": size, "unpacked": digests}, rows)
