"""Notices that a node's config has changed, and reads it again."""

from collections.abc import Callable
from pathlib import Path

from stagein.errors import UsageError
from stagein.fleet.config import Config
from stagein.fleet.config_values import MAX_CONFIG_BYTES


class ConfigWatcher:
    """Goes by the file's content, since a mounted config changes by a swap of links."""

    def __init__(self, file: Path, load: Callable[[], Config]) -> None:
        self._file, self._load = file, load
        self._seen = self._read = self._content()
        self.first = load()

    def changed(self) -> Config | None:
        """The new config, once two looks agree: an editor may be midway. Raises if it is bad."""
        before, self._seen = self._seen, self._content()
        if self._seen == self._read or self._seen != before:
            return None
        self._read = self._seen
        config = self._load()
        if config.node != self.first.node:
            raise UsageError(
                f"{self._file}: node: only a restart gives a node another name. "
                f"Restart it, or go back to {self.first.node!r}."
            )
        return config

    def _content(self) -> bytes | None:
        if not self._file.is_file():  # a pipe can be read only once
            return None
        try:
            with self._file.open("rb") as stream:
                return stream.read(MAX_CONFIG_BYTES + 1)
        except OSError:
            return None
