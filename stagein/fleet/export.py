"""Copies a data set's catalogs and audits to URL/TABLE/node=NODE/dataset=NAME/."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from stagein.destination.layout import Destination
from stagein.sources import source_errors, writable_filesystem

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

FORMAT = 1
CATALOGS = ("files", "shards", "samples")


def export(url: str, node: str, dataset: str, destination: Destination) -> None:
    """Sends only what has changed, since a catalog of samples can have gigabytes."""
    with source_errors(url):
        filesystem, root = writable_filesystem(url)

        def folder(table: str) -> str:
            return f"{root.rstrip('/')}/{table}/node={node}/dataset={dataset}"

        for audit in sorted(destination.audits.glob("*")):
            if not filesystem.exists(target := f"{folder('audits')}/{audit.stem}.parquet"):
                _send(filesystem, audit, target)
        catalogs = {table: destination.table(table) for table in CATALOGS}
        stamps = {table: _stamp(file) for table, file in catalogs.items() if file.exists()}
        note = json.dumps({"format": FORMAT, **stamps}).encode()
        last_note = f"{folder('sent')}/catalogs.json"
        if not stamps or (filesystem.exists(last_note) and filesystem.cat_file(last_note) == note):
            return
        for table, file in catalogs.items():
            target = f"{folder(table)}/{table}.parquet"
            if table in stamps:
                _send(filesystem, file, target)
            elif filesystem.exists(target):
                filesystem.rm_file(target)
        filesystem.pipe_file(last_note, note)


def _stamp(file: Path) -> list[int]:
    found = file.stat()
    return [found.st_size, found.st_mtime_ns]


def _send(filesystem: "AbstractFileSystem", file: Path, target: str) -> None:
    """Uploads atomically, so that a query never reads half a file."""
    if filesystem.async_impl:
        filesystem.put_file(str(file), target)
    else:
        filesystem.makedirs(target.rpartition("/")[0], exist_ok=True)
        filesystem.put_file(str(file), f"{target}.partial")
        filesystem.mv(f"{target}.partial", target)
