"""The objects in OUT that `pack` wrote and the manifest does not name, so that it can remove them.

They are listed in OUT itself, and before they come about, so any machine clears up after any run.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

from stagein.errors import DestinationError
from stagein.model import STATE_FOLDER
from stagein.pack.store import Store

SPARES = f"{STATE_FOLDER}/pack-spares.json"
FORMAT = 1


class Spare(NamedTuple):
    size: int
    sha256: str = ""  # if it is known to be whole
    retired_at: float = 0  # when a manifest last named it, in seconds since 1970; 0 for never


class Spares:
    def __init__(self, store: Store) -> None:
        self._store, self._content = store, store.read(SPARES)
        self.listed: dict[str, Spare] = {}
        if self._content is not None:
            try:
                stored = json.loads(self._content)
                if stored["format"] > FORMAT:
                    raise DestinationError(f"{self._name} is of a newer stagein. Upgrade this one.")
                for name, (size, sha256, retired_at) in stored["objects"].items():
                    self.listed[name] = Spare(int(size), str(sha256), float(retired_at))
            except (ValueError, TypeError, KeyError, AttributeError):
                raise DestinationError(
                    f"{self._name} is damaged. Remove it. Old objects then stay until you delete "
                    "them."
                ) from None

    def save(self, listed: Mapping[str, Spare]) -> None:
        if listed == self.listed:
            return
        content = json.dumps({"format": FORMAT, "objects": listed}).encode() if listed else None
        if content is None:
            self._store.remove(SPARES)
        elif not self._store.swap(SPARES, self._content, content):
            raise DestinationError(f"Another pack has changed {self._name}. Run this one again.")
        self.listed, self._content = dict(listed), content

    @property
    def _name(self) -> str:
        return f"{self._store.url.rstrip('/')}/{SPARES}"
