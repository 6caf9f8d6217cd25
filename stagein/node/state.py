"""The small files in which a node remembers things across a restart."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagein.destination.durable import write_atomically

FORMAT = 1
log = logging.getLogger(__name__)


class StateFile:
    def __init__(self, name: str) -> None:
        state_home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "stagein")
        folder = Path(os.environ.get("STAGEIN_HOME") or state_home).expanduser()
        self.file = folder / f"{name}.json"
        self.content: dict[Any, Any] = {}
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (saved := json.loads(self.file.read_bytes()))["format"] == FORMAT:
                self.content = dict(saved["content"])

    def save(self, content: dict[Any, Any]) -> None:
        if content == self.content:
            return
        self.content = content
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            encoded = json.dumps({"format": FORMAT, "content": content}, indent=1).encode()
            write_atomically(self.file, encoded)
        except OSError as error:
            advice = "Set STAGEIN_HOME to a writable folder."
            log.warning("A restart would forget %s: %s. %s", self.file, error.strerror, advice)
