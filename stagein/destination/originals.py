"""The source's own files, where the source lies in the destination, as with `sync d d`.

They may be the only copy. So they can be a part of a version, but stagein never moves or deletes
one, even after the destination has gone on to another source. They are listed as JSON lines.
"""

import json
import os
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from stagein.destination.durable import replacing
from stagein.destination.layout import FORMAT, DamagedState, Destination, is_of_format_1
from stagein.destination.receipt import read_receipt
from stagein.destination.records import Records
from stagein.spool import Keys


class SourceFiles(NamedTuple):
    """Paths in the destination. Nearly always there are none."""

    read: Set[str] = frozenset()  # at which this sync's manifest and objects lie
    originals: Set[str] = frozenset()  # those, and the files of earlier sources


def read_originals(destination: Destination) -> Set[str]:
    try:
        with destination.originals.open("rb") as lines:
            return Keys(map(json.loads, islice(lines, 1, None)))
    except FileNotFoundError:
        return Keys(_staged_in_place(destination))
    except ValueError:
        raise DamagedState(destination.originals) from None


def write_originals(destination: Destination, paths: Iterable[str]) -> None:
    with replacing(destination.originals) as file, file.open("w") as out:
        out.write(json.dumps({"format": FORMAT}) + "\n")
        out.writelines(json.dumps(path) + "\n" for path in paths)


def list_originals_of_format_1(destination: Destination) -> None:
    """Saves what only the former receipt tells, before that is renamed or removed."""
    if not destination.originals.exists() and (paths := Keys(_staged_in_place(destination))):
        write_originals(destination, paths)


def _staged_in_place(destination: Destination) -> Iterator[str]:
    """Format 1 had no list. If its source was this folder, any file but a member may be one."""
    with suppress(DamagedState, FileNotFoundError):
        if not (is_of_format_1(destination.receipt) and (receipt := read_receipt(destination))):
            return
        if (origin := receipt.origin).kind == "urls":  # wherever the list lies, its data does not
            return
        source = origin.source if os.path.isdir(origin.source) else os.path.dirname(origin.source)
        if any(
            Path(os.path.realpath(url)) != destination.root for url in origin.mirrors or [source]
        ):
            return
        for record in Records(destination.records, destination.root):
            is_manifest = record.header.role == "derived" and origin.kind == "mds"
            for entry in record.entries():
                if entry.path == ("index.json" if is_manifest else record.header.item):
                    yield entry.path
