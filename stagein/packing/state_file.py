"""A file in OUT's state folder, by which a pack tells something to later ones on any machine."""

from collections.abc import Iterator
from contextlib import contextmanager

from stagein.errors import DestinationError
from stagein.model import STATE_FOLDER
from stagein.packing.spooled_bytes import SpooledBytes
from stagein.packing.store import Store

FORMAT = 1


class StateFile:
    """Its name has no ending, so that a search for data in OUT never finds it."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, f"{STATE_FOLDER}/pack-{name}"
        self.url = f"{store.url.rstrip('/')}/{self._name}"
        self.content = store.read(self._name)

    @contextmanager
    def parsing(self, loss: str) -> Iterator[None]:
        """Reports a malformed file. `loss` says what its removal costs."""
        try:
            yield
        except (ValueError, TypeError, KeyError, AttributeError, StopIteration):
            raise DestinationError(f"{self.url} is damaged. Remove it. {loss}") from None

    def require_known(self, number: int) -> None:
        if number > FORMAT:
            raise DestinationError(f"{self.url} is of a newer stagein. Upgrade this one.")

    def require_unchanged(self) -> None:
        if self._store.read(self._name) != self.content:
            raise self._overtaken()

    def save(self, content: SpooledBytes | None) -> None:
        """None removes the file."""
        if content == self.content:
            return
        if content is None:
            self._store.remove(self._name)
        elif not self._store.swap(self._name, self.content, content):
            raise self._overtaken()
        self.content = content

    def _overtaken(self) -> DestinationError:
        return DestinationError(f"Another pack has changed {self.url}. Run this one again.")
