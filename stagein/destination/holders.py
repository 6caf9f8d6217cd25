"""Who holds a destination, as far as this machine can tell. The locks bind; this only names.

The kernel lists this machine's holders, whatever their user or release. A holder that may write
also leaves a locked note, which names it on other machines and in other containers.
"""

import fcntl
import itertools
import json
import os
import pwd
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from stagein.destination.durable import opened, try_flock
from stagein.destination.layout import Destination, encode_state, read_state
from stagein.errors import DestinationError

HELD_VARIABLE = "STAGEIN_HELD"  # JSON: from each folder that the job holds to its version
_HELD_IN_VARIABLE = "STAGEIN_HELD_IN_JOB"
_NOTES_SWEPT = 16  # by each new holder: a thousand ranks must not each look at a thousand
held_here: list[Destination] = []  # by `stagein.hold` in this process


class Holder(NamedTuple):
    host: str
    pid: int
    user: str | None = None
    slurm_job: str | None = None
    command: str | None = None  # without its arguments, which may hold secrets
    has_ended: bool = False  # or is hidden from this user

    def __str__(self) -> str:
        text = f"process {self.pid}" + f" ({self.command})" * bool(self.command)
        text += f" on {self.host}" + f", Slurm job {self.slurm_job}" * bool(self.slurm_job)
        text += ", or a child that it left" * self.has_ended
        return f"{self.user}, {text}" if self.user else text


def holders_of(destination: Destination) -> list[Holder]:
    found = {(one.host, one.pid): one for one in _signed(destination)}
    for one in map(_described, _locking_pids(destination)):
        noted = found.get((one.host, one.pid)) if one.has_ended else None
        found[one.host, one.pid] = noted._replace(has_ended=True) if noted else one
    return [found[key] for key in sorted(found)]


def sign(destination: Destination, stack: ExitStack) -> list[int]:
    """Leaves a note if this user may. Returns its descriptor: the note counts while it is open."""
    for _ in _signed(destination, most=_NOTES_SWEPT):
        pass
    me = Holder(socket.gethostname(), os.getpid(), _user(os.getuid()), _slurm_job())
    with suppress(OSError):
        file = destination.state / f"holder-{me.slurm_job or 'none'}-{secrets.token_hex(8)}"
        note = stack.enter_context(opened(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        try_flock(note, fcntl.LOCK_EX)
        os.write(note, encode_state(me._asdict()))
        return [note]
    return []


def job_environment(versions: dict[str, str]) -> dict[str, str]:
    """The variables by which a job, and any hold inside it, know what it holds."""
    held = json.dumps(_inherited() | versions)
    return {HELD_VARIABLE: held, _HELD_IN_VARIABLE: _slurm_job() or ""}


def held_by_this_job() -> list[Destination]:
    return [*held_here, *(Destination(Path(root)) for root in _inherited())]


def is_this_jobs(destination: Destination) -> bool:
    """Whether this process, one above it, or another rank of its Slurm job holds it."""
    if destination in held_by_this_job():
        return True
    pids, job = _locking_pids(destination), _slurm_job()
    if not pids.isdisjoint(_ancestors()):
        return True
    holders = itertools.chain(map(_described, pids), _signed(destination, job or "*"))
    return job is not None and any(one.slurm_job == job for one in holders)


def _inherited() -> dict[str, str]:
    """`sbatch` hands the environment on to a new job, which holds nothing."""
    if os.environ.get(_HELD_IN_VARIABLE) == (_slurm_job() or ""):
        with suppress(ValueError, TypeError):
            return dict(json.loads(os.environ.get(HELD_VARIABLE, "")))
    return {}


def _signed(destination: Destination, job: str = "*", most: int | None = None) -> Iterator[Holder]:
    """The holders that left notes. Removes the notes of those that have ended."""
    for file in itertools.islice(destination.state.glob(f"holder-{job}-*"), most):
        with suppress(OSError, DestinationError, KeyError), opened(file) as note:
            if try_flock(note, fcntl.LOCK_SH):
                file.unlink()
            else:
                stored = read_state(file) or {}
                yield Holder(*(stored[name] for name in Holder._fields))


def _locking_pids(destination: Destination) -> set[int]:
    files = set()
    for path in (destination.hold, destination.root):
        with suppress(OSError):
            files.add(_name_in_locks(path))
    locks = re.findall(r"(?m)^\d+: FLOCK +\S+ +READ +(\d+) +(\S+)", kernel_text("/proc/locks"))
    return {int(pid) for pid, file in locks if file in files and int(pid)}


def _name_in_locks(path: Path) -> str:
    """Its mount's device and its inode. On btrfs and overlayfs, `stat` gives another device."""
    with opened(path) as descriptor:
        inode = os.fstat(descriptor).st_ino
        mount = _first(r"mnt_id:\s*(\d+)", f"/proc/self/fdinfo/{descriptor}")
    device = _first(rf"(?m)^{mount} \d+ (\d+:\d+) ", "/proc/self/mountinfo") or "0:0"
    return "{:02x}:{:02x}:{}".format(*map(int, device.split(":")), inode)


def _described(pid: int) -> Holder:
    process = f"/proc/{pid}"
    uid = _first(r"(?ms)^State:\s*[^Z\s].*^Uid:\s*(\d+)", f"{process}/status")
    if uid is None:
        return Holder(socket.gethostname(), pid, has_ended=True)
    # Anyone may read a process's cgroup, but only its user its environment.
    job = _first(r"(?:^|\0)SLURM_JOB_ID=(\w+)", f"{process}/environ")
    job = job or _first(r"slurm.*/job_(\d+)", f"{process}/cgroup")
    return Holder(socket.gethostname(), pid, _user(int(uid)), job, kernel_text(f"{process}/comm"))


def _ancestors() -> Iterator[int]:
    pid = os.getpid()
    while pid:
        yield pid
        pid = int(_first(r"(?m)^PPid:\s*(\d+)", f"/proc/{pid}/status") or 0)


def _slurm_job() -> str | None:
    return job if (job := os.environ.get("SLURM_JOB_ID", "")).isdecimal() else None


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def kernel_text(file: str) -> str:
    """Empty where this system has no such file, or this user may not read it."""
    try:
        return os.fsdecode(Path(file).read_bytes()).strip()
    except OSError:
        return ""


def _first(pattern: str, file: str) -> str | None:
    return found[1] if (found := re.search(pattern, kernel_text(file))) else None
