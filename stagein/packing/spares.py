"""The objects in OUT that `pack` wrote and the manifest does not name, so that it can remove them.

They are listed in OUT itself, and before they come about, so any machine clears up after any run.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from stagein.disk_dict import DiskDict
from stagein.packing.spooled_bytes import SpooledBytes
from stagein.packing.state_file import FORMAT, StateFile
from stagein.packing.store import Store
from stagein.spool import batched

_OPENING, _BETWEEN = f'{{"format": {FORMAT}, "objects": {{', b'], "'
_ENCODED_AT_ONCE = 1000


class Spare(NamedTuple):
    size: int
    sha256: str = ""  # unknown for an object that is hashed only as it is written
    retired_at: float = 0  # when a manifest last named it, in seconds since 1970; 0 for never


class Spares:
    def __init__(self, store: Store) -> None:
        self._file, self._former = StateFile(store, "spares"), StateFile(store, "spares.json")
        self.listed = DiskDict[Spare]()
        for file in (self._former, self._file):  # earlier releases gave the name an ending
            with file.parsing("Old objects then stay until you delete them."):
                for stored in _decoded(file.content) if file.content else ():
                    file.require_known(stored["format"])
                    for name, (size, sha256, retired_at) in stored["objects"].items():
                        self.listed[name] = Spare(int(size), str(sha256), float(retired_at))

    def save(self, *lists: Iterable[tuple[str, Spare]]) -> None:
        """Replaces the list by these. Of two for one name, the later counts."""
        listed = DiskDict(chain(*lists))
        self._file.save(SpooledBytes(map(str.encode, _encoded(listed))) if listed else None)
        self._former.save(None)
        self.listed = listed


def _encoded(listed: Mapping[str, Spare]) -> Iterator[str]:
    yield _OPENING
    for number, batch in enumerate(batched(listed.items(), _ENCODED_AT_ONCE)):
        yield ", " * bool(number) + json.dumps(dict(batch))[1:-1]
    yield "}}"


def _decoded(content: SpooledBytes) -> Iterator[Any]:
    """Documents that each have a run of the objects."""
    text = b""
    for chunk in content.chunks():
        # A quote within a name follows a backslash, and the one after a name is before a colon.
        end = text.rfind(_BETWEEN, 0, -1) + 1
        if end and not text.startswith(b":", end + len(_BETWEEN) - 1):
            yield json.loads(text[:end] + b"}}")
            text = _OPENING.encode() + text[end + 1 :]
        text += chunk
    yield json.loads(text)
