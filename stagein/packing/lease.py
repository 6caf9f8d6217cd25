"""One pack at a time: an object in OUT that its holder rewrites every few seconds.

A rival judges it by whether it changes, so no two clocks need agree.
"""

import json
import logging
import math
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stagein.errors import DestinationError, StageinError
from stagein.model import STATE_FOLDER
from stagein.packing.log import PackLog
from stagein.packing.spooled_bytes import SpooledBytes
from stagein.packing.store import Store
from stagein.runtime.cancellation import poll
from stagein.runtime.threads import repeating

LEASE = f"{STATE_FOLDER}/pack-lease"
_FORMER_LEASE = f"{LEASE}.json"  # of earlier releases
SILENCE_SECONDS = 30.0  # after which a holder counts as dead
_log = logging.getLogger(__name__)


class PackLease:
    def __init__(self, store: Store, owner: str) -> None:
        self._store, self._owner, self._mutex = store, owner, threading.Lock()
        self._written: SpooledBytes | None = None
        self._run, self._renewed_at = secrets.token_hex(8), -math.inf

    def take(self) -> None:
        if self._abandoned(_FORMER_LEASE):
            self._store.remove(_FORMER_LEASE)
        self._written = self._abandoned(LEASE)
        self.renew()

    def renew(self) -> None:
        """Raises if another pack has taken over."""
        with self._mutex:
            began = time.monotonic()
            holder = {"host": socket.gethostname(), "owner": self._owner, "run": self._run}
            fields = {"format": 1, **holder, "renewed_at": time.time()}
            content = SpooledBytes([json.dumps(fields).encode()])
            if not self._store.swap(LEASE, self._written, content):
                # A renewal whose answer was lost may still have been stored.
                found = self._store.read(LEASE)
                if not (self._is_own(found) and self._store.swap(LEASE, found, content)):
                    raise self._lost()
            self._written, self._renewed_at = content, began

    def confirm(self) -> None:
        """Renews it if a rival could soon take it, as after this process was suspended."""
        if time.monotonic() - self._renewed_at > SILENCE_SECONDS / 2:
            self.renew()

    def release(self) -> None:
        with suppress(StageinError):  # the next pack takes it over
            if self._is_own(self._store.read(LEASE)):
                self._store.remove(LEASE)

    def _abandoned(self, name: str) -> SpooledBytes | None:
        """What a dead holder left there. Raises if the holder is alive."""
        found = self._store.read(name)
        # The owner is a log's, and this run holds that log's lock: its last run is dead.
        if found is not None and _field(found, "owner") != self._owner:
            _log.warning(
                "A pack from %s holds %s. Waiting up to %.0f s to see if it is alive.",
                *(_field(found, "host"), self._store.url, SILENCE_SECONDS),
            )
            for _ in poll(SILENCE_SECONDS / 30, SILENCE_SECONDS):
                if (latest := self._store.read(name)) is None:
                    return None
                if latest != found:
                    raise self._lost(name)
        return found

    def _is_own(self, content: SpooledBytes | None) -> bool:
        return content is not None and _field(content, "run") == self._run

    def _lost(self, name: str = LEASE) -> DestinationError:
        host = _field(self._store.read(name), "host")
        return DestinationError(
            f"Another `stagein pack`, from {host}, is writing to {self._store.url}. "
            "Wait for it, or choose another OUT."
        )


@contextmanager
def leased(store: Store, log: PackLog) -> Iterator[PackLease]:
    if "owner" not in log.notes:
        log.note({"owner": secrets.token_hex(8)})
    # With the host, since a home may be copied to other machines.
    lease = PackLease(store.for_another_thread(), f"{log.notes['owner']}@{socket.gethostname()}")

    def keep_alive() -> None:
        with suppress(StageinError):  # `confirm` reports it
            lease.renew()

    try:
        lease.take()
        with repeating(keep_alive, SILENCE_SECONDS / 6):
            yield lease
    finally:
        lease.release()


def _field(content: SpooledBytes | None, key: str) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(bytes(content or b""))[key])
    return "another machine"
