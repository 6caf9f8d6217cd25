"""The objects in OUT that `pack` wrote and the manifest does not name, so that it can remove them.

They are listed in OUT itself, and before they come about, so any machine clears up after any run.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from stagein.disk_dict import DiskDict
from stagein.errors import DestinationError
from stagein.model import STATE_FOLDER
from stagein.pack.spooled_bytes import SpooledBytes
from stagein.pack.store import Store
from stagein.spool import batched

SPARES = f"{STATE_FOLDER}/pack-spares.json"
FORMAT = 1
_OPENING, _BETWEEN = f'{{"format": {FORMAT}, "objects": {{', b'], "'
_ENCODED_AT_ONCE = 1000


class Spare(NamedTuple):
    size: int
    sha256: str = ""  # if it is known to be whole
    retired_at: float = 0  # when a manifest last named it, in seconds since 1970; 0 for never


class Spares:
    def __init__(self, store: Store) -> None:
        self._store, self._content = store, store.read(SPARES)
        self.listed = DiskDict[Spare]()
        try:
            for stored in _decoded(self._content) if self._content else ():
                if stored["format"] > FORMAT:
                    raise DestinationError(f"{self._name} is of a newer stagein. Upgrade this one.")
                for name, (size, sha256, retired_at) in stored["objects"].items():
                    self.listed[name] = Spare(int(size), str(sha256), float(retired_at))
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DestinationError(
                f"{self._name} is damaged. Remove it. Old objects then stay until you delete them."
            ) from None

    def save(self, *lists: Iterable[tuple[str, Spare]]) -> None:
        """Replaces the list by these. Of two for one name, the later counts."""
        listed = DiskDict(chain(*lists))
        content = SpooledBytes(map(str.encode, _encoded(listed))) if listed else None
        if content == self._content:
            return
        if content is None:
            self._store.remove(SPARES)
        elif not self._store.swap(SPARES, self._content, content):
            raise DestinationError(f"Another pack has changed {self._name}. Run this one again.")
        self.listed, self._content = listed, content

    @property
    def _name(self) -> str:
        return f"{self._store.url.rstrip('/')}/{SPARES}"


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
