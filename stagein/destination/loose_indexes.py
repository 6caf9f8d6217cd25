"""Index files that `stagein index` wrote outside any receipt. Their hashes show whose they are."""

import hashlib
from collections.abc import Mapping

from stagein.destination.durable import write_atomically
from stagein.destination.layout import Destination, encode_state, read_state


def loose_indexes(destination: Destination) -> dict[str, str]:
    """From path to sha256, for those that are still as they were written."""
    listed = (read_state(destination.state / "indexed.json") or {}).get("sha256", {})
    return {
        path: sha256
        for path, sha256 in listed.items()
        if (file := destination.root / path).is_file()
        and file.resolve() == file
        and hashlib.sha256(file.read_bytes()).hexdigest() == sha256
    }


def remember_loose_indexes(destination: Destination, hashes: Mapping[str, str]) -> None:
    write_atomically(destination.state / "indexed.json", encode_state({"sha256": dict(hashes)}))
