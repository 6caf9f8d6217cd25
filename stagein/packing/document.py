"""Writes a transfer manifest's JSON as a stream, and only if `sync` could read it."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from stagein.manifests import text
from stagein.packing.spooled_bytes import SpooledBytes
from stagein.spool import batched

Document = dict[str, Any]
Entries = Iterable[tuple[str, Document]]
_ENTRIES_AT_ONCE = 1000
_OPENING, _CLOSING = '{\n "": {', "\n }\n}"


def encoded(document: Document, sort_keys: bool = False) -> SpooledBytes:
    """`json.dumps` with an indent of 1, and a newline. The entries of `files` keep their order."""
    return SpooledBytes(piece.encode() for piece in _pieces(document, sort_keys))


def require_readable(document: Document, content: SpooledBytes) -> None:
    """Raises a ManifestError that names the limit which it is over."""
    text.require_room(content.size, len(document["files"]))
    rest = json.dumps(document | {"files": {}}, indent=1)
    text.require_size(len(rest))
    text.require_few_values(rest)


class StreamedFiles(Mapping[str, Document]):
    """A manifest's `files`, from entries that can be read again and again, but only in order."""

    def __init__(self, entries: Sequence[tuple[str, Document]]) -> None:
        self._entries = entries

    def items(self) -> Entries:  # type: ignore[override]
        return self._entries

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, wanted: str) -> Document:
        for name, entry in self._entries:
            if name == wanted:
                return entry
        raise KeyError(wanted)


def _pieces(document: Document, sort_keys: bool) -> Iterator[str]:
    frame = json.dumps(document | {"files": {}}, indent=1, sort_keys=sort_keys)
    head, empty, tail = frame.partition('\n "files": {}')
    yield head + empty.removesuffix("}")
    separator = ""
    for batch in batched(document["files"].items(), _ENTRIES_AT_ONCE):
        run = json.dumps({"": dict(batch)}, indent=1, sort_keys=sort_keys)
        yield separator + run[len(_OPENING) : -len(_CLOSING)]
        separator = ","
    yield "\n " * bool(separator) + f"}}{tail}\n"
