"""What this machine has packed to one OUT, and which version of it the machine saw last.

It spares a run the reading of unchanged files, and lets a stopped one resume. It lies in the
user's cache folder, and a pack is right without it.
"""

import fcntl
import hashlib
import json
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from stagein.disk_dict import DiskDict
from stagein.errors import DestinationError
from stagein.spool import Spool, batched

FORMAT_VERSION = 1
_LINES_AT_ONCE = 128
_log = logging.getLogger(__name__)


class LogEntry(NamedTuple):
    """A part of a bundle. Releases only add fields, and pass over lines that have more."""

    name: str  # that a first pack gives it
    made_from: str = ""
    tag: str = ""  # none for an object that the first release was about to write
    sha256: str = ""
    sha256_so_far: str = ""  # on a bundle's last part, that of the whole
    stored_as: str = ""  # if it has another name in OUT
    digest: str = ""  # on a bundle's last part, what the bundle adds to the version
    pieces: str = ""  # on a bundle's last part, its piece digests

    @property
    def stored(self) -> str:
        return self.stored_as or self.name


class PackLog:
    """The parts by name, and notes of what else a run has learnt."""

    def __init__(self, file: IO[bytes] | None, read_only: bool = False) -> None:
        self.objects = DiskDict[LogEntry]()
        self.notes: dict[str, str] = {}
        self._file, self._mutex = None if read_only else file, threading.Lock()
        self.written_at = os.fstat(file.fileno()).st_mtime_ns if file else 0  # before this run
        if file:
            file.seek(0)
            with open(file.fileno(), "rb", closefd=False) as lines:
                for line in lines:
                    self._load(line)

    def _load(self, line: bytes) -> None:
        with suppress(ValueError, TypeError):  # a line that a kill cut short
            match json.loads(line.decode()):
                case [dict(notes), *_]:
                    self.notes |= notes
                case [str(name), *fields]:
                    self.objects[name] = LogEntry(name, *fields)

    def add(self, objects: Iterable[LogEntry]) -> None:
        for batch in batched(objects, _LINES_AT_ONCE):
            with self._mutex:
                self.objects.update((written.name, written) for written in batch)
                self._append(batch)

    def note(self, notes: Mapping[str, str]) -> None:
        with self._mutex:
            self.notes |= notes
            # Padded, so that the first release passes over it.
            self._append([[notes, *[None] * len(LogEntry._fields)]])

    def has(self, name: str, made_from: str, tag: str | None) -> bool:
        """Whether a run made this object from `made_from`, and nothing has replaced it since."""
        known = self.objects.get(name, LogEntry(name))
        return (known.made_from, known.tag) == (made_from, tag)

    def rewrite(self, objects: Iterable[LogEntry]) -> None:
        """Keeps only these and the notes."""
        kept, self.objects = Spool(objects), DiskDict()
        if self._file:
            with suppress(OSError):
                self._file.truncate(0)
        self.note(self.notes)
        self.add(kept)

    def _append(self, lines: Iterable[object]) -> None:
        try:
            if self._file:
                self._file.write("".join(f"\n{json.dumps(line)}" for line in lines).encode())
        except OSError as error:
            self._file = None
            _warn(error)


@contextmanager
def open_log(url: str, command: str = "pack", read_only: bool = False) -> Iterator[PackLog]:
    """Opens and locks the log, which keeps a second run on this machine away from `url`."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    key = hashlib.sha256(os.fsencode(url.rstrip("/"))).hexdigest()[:32]
    path = cache / "stagein" / f"{command}-{key}.v{FORMAT_VERSION}.jsonl"
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            log = PackLog(file, read_only)
        except BlockingIOError:
            raise DestinationError(
                f"Another `stagein {command}` is writing to {url}. Wait for it, or write elsewhere."
            ) from None
        except OSError as error:
            _warn(error)
            log = PackLog(None)
        yield log


def _warn(error: OSError) -> None:
    _log.warning("This run cannot resume: %s. Set XDG_CACHE_HOME to a writable folder.", error)
