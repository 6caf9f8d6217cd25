"""One writer for a destination.

The kernel's flock frees itself when its holder dies, but on some cluster file systems it does
nothing, or binds one node only. So the holder also leaves an owner file, which names it and which
it touches as a heartbeat. A holder that has not touched it of late looks before it writes again.
"""

import errno
import fcntl
import json
import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from stagein.destination.durable import disk_errors, make_folders, opened, try_flock
from stagein.destination.holders import kernel_text
from stagein.destination.layout import Destination
from stagein.destination.waiting import waits_for_this_job
from stagein.errors import DestinationError, Held, StageinError
from stagein.model import STATE_FOLDER
from stagein.runtime.cancellation import cancel_scope, poll, sleep
from stagein.runtime.threads import repeating
from stagein.tree import lstat

HEARTBEAT_SECONDS = 2.0
EXPIRY_SECONDS = 20.0  # after which a holder on another machine counts as dead
_POLL_SECONDS = 0.1
_CONFIRM_SECONDS = 0.2  # so that a removed destination is not written to for long
_log = logging.getLogger(__name__)


class Lease:
    def __init__(self, owner_file: Path, token: str | None, waited: bool) -> None:
        self.waited = waited
        self._owner_file, self._token = owner_file, token
        self._confirmed = self._renewed = time.time()
        self._lost = threading.Event()

    def confirm(self) -> None:
        """Raises if the lock is lost. It is cheap enough to call before each write."""
        if time.time() - self._confirmed > _CONFIRM_SECONDS:
            self.renew(older_than=EXPIRY_SECONDS / 2)

    def renew(self, older_than: float = -math.inf) -> None:
        """Raises if the lock is lost, and else touches the owner file if it is that old."""
        now, root = time.time(), self._owner_file.parents[1]
        with disk_errors(root), suppress(FileNotFoundError):
            if _read_owner(self._owner_file).get("token") == self._token:
                if now - self._renewed > older_than:
                    os.utime(self._owner_file)
                    self._renewed = now
                self._confirmed = now
                return
        self._lost.set()
        raise DestinationError(
            f"This run no longer holds the lock on {root}: that folder or its {STATE_FOLDER} was "
            "removed or moved, or another run took over while this one stood still. "
            "Run the same command again."
        ) from None

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Cancels the work inside once the lock is lost, and reports that, not its errors."""
        try:
            with cancel_scope(self._lost):
                yield
        except StageinError:
            self.renew()
            raise

    def heartbeat(self) -> None:
        with suppress(DestinationError):  # `confirm` reports it where it matters
            self.renew()

    def release(self) -> None:
        with suppress(DestinationError, OSError):
            self.renew()
            self._owner_file.unlink()


@contextmanager
def locked(
    destination: Destination, *, if_free: bool = False, to_delete: bool = False
) -> Iterator[Lease]:
    """Holds the destination's lock, after waiting for any other writer.

    With `if_free` it raises Held in place of waiting. With `to_delete` a full disk is no obstacle.
    """
    with ExitStack() as stack:
        lease = None
        with disk_errors(f"Cannot write to {destination.root}"):
            while lease is None:
                stack.close()
                make_folders(destination.state)
                # Truncating renews its mtime, so that a purge of old files leaves it.
                flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC
                try:
                    file = stack.enter_context(opened(destination.lock, flags))
                    lease = _acquire(file, destination, if_free, to_delete)
                except FileNotFoundError:
                    if destination.state.is_dir():  # or else a removal has just ended
                        raise
        stack.callback(lease.release)
        with repeating(lease.heartbeat, HEARTBEAT_SECONDS):
            yield lease


@contextmanager
def read_locked(destination: Destination) -> Iterator[None]:
    """Waits for a writer and keeps the next one out, for a user who can only read."""
    with ExitStack() as stack:
        with suppress(OSError):
            file = stack.enter_context(opened(destination.lock))
            if not try_flock(file, fcntl.LOCK_SH):
                _log.warning("Waiting for the run that is working on %s.", destination.root)
                for _ in poll(_POLL_SECONDS):
                    if try_flock(file, fcntl.LOCK_SH):
                        break
                    _require_no_deadlock(destination)
        yield


def _require_no_deadlock(destination: Destination) -> None:
    if waits_for_this_job(destination):
        raise Held(
            f"An update of {destination.root} has its lock, and waits for this very job to end. "
            "Run the command outside the job."
        )


def _acquire(
    descriptor: int, destination: Destination, if_free: bool, to_delete: bool
) -> Lease | None:
    """None if the lock's file has been removed meanwhile, as `stagein remove` does at its end."""
    token, waited = secrets.token_hex(8), False
    beats: dict[object, float] = {}
    while True:
        owner_file = destination.owner
        if try_flock(descriptor, fcntl.LOCK_EX):
            if not lstat(destination.lock):
                return None
            try:
                if _claim(owner_file, token):
                    return Lease(owner_file, token, waited)
            except OSError as error:
                if not (to_delete and error.errno in (errno.ENOSPC, errno.EDQUOT)):
                    raise
                owner_file.touch()  # an empty file needs no block
                return Lease(owner_file, None, waited)
            owner = _read_owner(owner_file)
            if _is_dead(owner, owner_file) or _has_stopped(owner, owner_file, beats):
                _evict(owner_file, owner)
                continue
        if if_free:
            raise Held(
                f"Another run is working on {destination.root}. Try again when it has ended."
            )
        _require_no_deadlock(destination)
        if not waited and (owner := _read_owner(owner_file)):
            waited = True
            _log.warning(
                "Waiting for process %s on %s, which has been working on %s since %s.",
                *(owner.get("pid"), owner.get("host"), owner_file.parents[1], owner.get("since")),
            )
        sleep(_POLL_SECONDS)


def _claim(owner_file: Path, token: str) -> bool:
    me = {
        "token": token,
        "pid": os.getpid(),
        "since": time.strftime("%Y-%m-%d %H:%M:%S"),
        "started": _start_tick(os.getpid()),
        **_this_machine(),
    }
    try:
        with owner_file.open("x") as file:
            json.dump(me, file)
    except FileExistsError:
        return False
    except OSError:
        owner_file.unlink(missing_ok=True)
        raise
    return True


def _evict(owner_file: Path, dead: dict[str, Any]) -> None:
    """Removes a dead holder's file, in turns, so that no waiter removes another's new claim."""
    turn = owner_file.with_name("evicting")
    try:
        turn.mkdir()
    except FileExistsError:
        time.sleep(1)  # an eviction takes microseconds, so after this its maker is done or dead
    else:
        if _read_owner(owner_file) == dead:
            owner_file.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        turn.rmdir()


def _is_dead(owner: dict[str, Any], owner_file: Path) -> bool:
    """Whether the owner's death can be proven from here. The caller has the flock."""
    here = _this_machine()
    if not here["boot"] or not owner:
        return False
    if owner.get("boot") != here["boot"]:
        return all(owner.get(key) == here[key] for key in ("host", "machine"))  # a reboot
    if owner.get("pids") == here["pids"]:
        return _start_tick(owner.get("pid")) != owner.get("started")
    # Another container on this kernel: it would have the flock, if flock works here.
    with opened(owner_file.with_name("lock"), os.O_RDWR) as second:
        return not try_flock(second, fcntl.LOCK_EX)


def _has_stopped(owner: dict[str, Any], owner_file: Path, beats: dict[object, float]) -> bool:
    """Whether its heartbeat stands still. `beats` keeps when this machine first saw each."""
    here = _this_machine()
    if here["boot"] and all(owner.get(key) == here[key] for key in ("boot", "pids")):
        return False  # seen to be alive, however still it stands
    if not (found := lstat(owner_file)):
        return False
    since = beats.setdefault((found.st_mtime_ns, str(owner.get("token"))), time.monotonic())
    # A file with no owner in it is from a run that died as it claimed.
    return time.monotonic() - since > (EXPIRY_SECONDS if owner else 1.0)


def _read_owner(owner_file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(owner_file.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


def _this_machine() -> dict[str, str]:
    pid_space = Path("/proc/self/ns/pid")
    return {
        "host": socket.gethostname(),
        "machine": kernel_text("/etc/machine-id"),
        "boot": kernel_text("/proc/sys/kernel/random/boot_id"),
        "pids": os.readlink(pid_space) if pid_space.is_symlink() else "",
    }


def _start_tick(pid: object) -> str | None:
    """Tells a process from a later one with its id. None if it has ended."""
    fields = kernel_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return fields[19] if fields and fields[0] != "Z" else None
