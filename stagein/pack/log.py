"""What this machine has packed to one OUT, so that a run resumes and replaces only its own.

The log lies in the user's cache folder, since OUT must hold the pack and nothing else.
"""

import fcntl
import hashlib
import json
import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from stagein.errors import DestinationError

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)


class LogEntry(NamedTuple):
    """With only a name, an object that is about to be written."""

    name: str
    made_from: str = ""
    tag: str = ""
    sha256: str = ""
    sha256_so_far: str = ""  # of its bundle, up to its own end


class PackLog:
    def __init__(self, file: IO[bytes] | None) -> None:
        self.objects: dict[str, LogEntry] = {}
        self._file, self._mutex = file, threading.Lock()
        if file:
            file.seek(0)
            for line in file.read().splitlines():
                with suppress(ValueError, TypeError):  # a line that a kill cut short
                    written = LogEntry(*json.loads(line))
                    self.objects[written.name] = written

    def add(self, objects: Iterable[LogEntry]) -> None:
        with self._mutex:
            added = {written.name: written for written in objects}
            self.objects |= added
            try:
                if self._file:
                    self._file.write("".join(f"\n{json.dumps(o)}" for o in added.values()).encode())
            except OSError as error:
                self._file = None
                _warn(error)

    def has(self, name: str, made_from: str, tag: str | None) -> bool:
        """Whether a run made this object from `made_from`, and nothing has replaced it since."""
        known = self.objects.get(name, LogEntry(name))
        return (known.made_from, known.tag) == (made_from, tag)

    def keep_only(self, names: Iterable[str]) -> None:
        kept, self.objects = [self.objects[name] for name in names], {}
        if self._file:
            with suppress(OSError):
                self._file.truncate(0)
        self.add(kept)


@contextmanager
def open_log(url: str) -> Iterator[PackLog]:
    """Opens and locks the log, which keeps a second run on this machine away from `url`."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    key = hashlib.sha256(os.fsencode(url.rstrip("/"))).hexdigest()[:32]
    path = cache / "stagein" / f"pack-{key}.v{FORMAT_VERSION}.jsonl"
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            log = PackLog(file)
        except BlockingIOError:
            raise DestinationError(
                f"Another `stagein pack` is writing to {url}. Wait for it, or choose another OUT."
            ) from None
        except OSError as error:
            _warn(error)
            log = PackLog(None)
        yield log


def _warn(error: OSError) -> None:
    _log.warning("This pack cannot resume: %s. Set XDG_CACHE_HOME to a writable folder.", error)
