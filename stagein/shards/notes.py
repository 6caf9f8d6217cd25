"""Scans saved while a shard was in the page cache, so that cataloguing need not read it again."""

import hashlib
import json
import os
from dataclasses import astuple
from pathlib import Path

import pyarrow as pa
import xxhash

from stagein.destination.durable import disk_errors
from stagein.formats.shard import Scan
from stagein.model import ShardSpec

_VERSION = 1
_CHECKSUM_BYTES = 8


def _note_of(folder: Path, file: Path, path: str, spec: ShardSpec) -> Path:
    """A scan's file, named by all that the scan depends on, so a stale one is never found."""
    status = file.stat()
    facts = [_VERSION, path, astuple(spec), status.st_size, status.st_mtime_ns, status.st_ino]
    return folder / f"{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]}.scan"


def save(folder: Path, file: Path, path: str, spec: ShardSpec, scan: Scan) -> None:
    rows = pa.table({}) if scan.rows is None else scan.rows
    rows = rows.replace_schema_metadata({"scan": json.dumps([scan.samples, scan.facts])})
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, rows.schema) as writer:
        writer.write_table(rows)
    content = stream.getvalue()
    with disk_errors(path):
        os.makedirs(folder, exist_ok=True)
        # Not flushed: a note that power loss tore fails its checksum.
        with _note_of(folder, file, path, spec).open("wb") as note:
            note.writelines([xxhash.xxh3_64_digest(content), content])


def load(folder: Path, file: Path, path: str, spec: ShardSpec) -> Scan | None:
    try:
        note = memoryview(_note_of(folder, file, path, spec).read_bytes())
    except OSError:
        return None
    content = note[_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(content) != note[:_CHECKSUM_BYTES]:
        return None
    rows = pa.ipc.open_stream(pa.py_buffer(content)).read_all()
    samples, facts = json.loads(rows.schema.metadata[b"scan"])
    return Scan(samples, facts, rows.replace_schema_metadata() if rows.num_columns else None)
