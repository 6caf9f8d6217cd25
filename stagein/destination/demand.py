"""A job's side of on-demand staging: it tells its node that it wants a data set.

The node listens on a socket beside each on-demand data set's folder, which every user may connect
to. A request has no content, so it can name nothing but that data set. That is not evicted while
the connection is open. The node answers only if it cannot stage it, with a JSON object.
"""

import hashlib
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stagein.destination.durable import opened
from stagein.destination.layout import Destination

ASK = b"?"


def socket_of(destination: Destination) -> Path:
    """Outside the folder, so that it outlasts an eviction."""
    digest = hashlib.sha256(os.fsencode(destination.root.name)).hexdigest()[:16]
    return destination.root.parent / f".stagein-{digest}.sock"


@contextmanager
def short_address(file: Path) -> Iterator[str]:
    """A name for a socket in a folder of any depth: an address may have only 107 bytes."""
    with opened(file.parent, getattr(os, "O_PATH", os.O_RDONLY)) as folder:
        through = f"/proc/self/fd/{folder}"
        yield f"{through}/{file.name}" if os.path.isdir(through) else str(file)


class Demand:
    """A job's wish for one data set, from when it is made until it is closed."""

    def __init__(self, destination: Destination) -> None:
        self._file = socket_of(destination)
        self._node: socket.socket | None = None
        self._has_asked, self._answer = False, b""
        self._connect()

    def ask(self) -> str | None:
        """Has the node stage the data set, if one listens. Returns its error, once it has failed.

        It never blocks. Call it at each look, so that a node which starts later is asked too.
        """
        if not (node := self._node or self._connect()):
            return None
        with suppress(OSError):
            if not self._has_asked:
                self._has_asked = bool(node.send(ASK, getattr(socket, "MSG_NOSIGNAL", 0)))
        try:
            while more := node.recv(1 << 16):
                self._answer += more
        except BlockingIOError:
            return None
        except OSError:
            pass
        answer = self._answer
        self.close()
        with suppress(ValueError, KeyError, TypeError):  # a node that stops says nothing
            return str(json.loads(answer)["error"])
        return None

    def close(self) -> None:
        if self._node:
            self._node.close()
        self._node, self._has_asked, self._answer = None, False, b""

    def _connect(self) -> socket.socket | None:
        self._node = socket.socket(socket.AF_UNIX)
        self._node.setblocking(False)
        try:
            with short_address(self._file) as address:
                self._node.connect(address)
        except OSError:
            self.close()
        return self._node
