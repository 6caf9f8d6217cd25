"""Child processes that fetch for a run, so that its GIL is no limit.

They have the first try at batches of tiny items and at large files, from one mirror. What they do
not fetch is left to the run's own process, so every change of mirror, and every error of the
source, is reported there.
"""

import errno
import os
import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from stagein import machine
from stagein.errors import DataError, StageinError, UsageError
from stagein.progress import Progress, Tally, progress_scope
from stagein.runtime.cancellation import POLL_SECONDS, cancel_scope
from stagein.runtime.processes import Processes, tell_parent
from stagein.runtime.threads import repeating
from stagein.staging.concurrency import AdaptiveConcurrency
from stagein.staging.peering import NamedFolders
from stagein.staging.plan import Pending
from stagein.staging.remote import RemoteRunner
from stagein.staging.step_runner import MOST_DEATHS
from stagein.staging.steps import Step, is_fetched_in_turn
from stagein.transfer.context import NotDone, OnProgress, TransferContext, Work
from stagein.transfer.proof import Proofs

Result = TypeVar("Result")
# Less does not pay for a process's start.
ITEMS_FOR_A_PROCESS, BYTES_FOR_A_PROCESS = 1000, 500_000_000
# More would pass the 5,500 requests a second that S3 allows a prefix, and outrun any link.
MOST_PROCESSES = 16
_FEWEST_CORES_FOR_FILES = 3  # on two the GIL is no limit, and children only double the memory
_CALLS_EACH = 8
_LOST_WRITES = errno.EIO, errno.ENOSPC, errno.EDQUOT  # a failed flush is reported only once


class _Counts(NamedTuple):
    received: int
    done: int
    retries: int


@dataclass(frozen=True)
class _Setting:
    """All that a child's connections and window depend on."""

    remote: RemoteRunner
    sharers: int


class Children:
    def __init__(
        self,
        remote: RemoteRunner,
        context: TransferContext,
        tally: Tally,
        progress: Progress,
        steps: Sequence[Step],
    ) -> None:
        self._remote = replace(remote, folders=NamedFolders(), proofs=Proofs())
        self._context, self._tally, self._progress = context, tally, progress
        items, size = _work_in(steps)
        for_items, for_bytes = items // ITEMS_FOR_A_PROCESS, size // BYTES_FOR_A_PROCESS
        if machine.cores() < _FEWEST_CORES_FOR_FILES:
            for_bytes = 0
        wanted = min(MOST_PROCESSES, max(1, for_items, for_bytes))
        if (asked := _asked_for()) is not None:
            wanted = for_items = for_bytes = max(1, asked)
        # A pool of their own, so that a slow source holds up no tarball. One process keeps a rate.
        self._processes = Processes(1 if remote.options.limit_rate else wanted, _CALLS_EACH)
        self._takes_files, self._takes_batches = for_bytes > 1, for_items > 1
        self._batch_turns = threading.Semaphore(self._processes.width)
        self._deaths = 0

    @property
    def width(self) -> int:
        return self._processes.width if self._processes.is_of_use and self._takes_files else 0

    def do(self, work: Work[Result], on_progress: OnProgress, room: int = 0) -> Result:
        done = 0

        def count(counts: _Counts) -> None:
            nonlocal done
            done += counts.done
            if counts.received:
                self._tally.add(counts.received)
            self._progress.count_retry(counts.retries)
            on_progress(counts.done)

        if not self._processes.is_of_use:
            raise NotDone
        checkpoint = self._context.checkpoint
        checkpoint()
        self._context.space.take(room)
        leading = self._remote.data_urls[self._context.source.leading_mirror]
        setting = _Setting(replace(self._remote, data_urls=(leading,)), self._processes.width)
        try:
            result: Result = self._processes.call(
                _do, setting, work, on_note=count, checkpoint=checkpoint
            )
        except DataError:
            raise
        except (OSError, StageinError) as error:
            if isinstance(error, OSError) and error.errno in _LOST_WRITES:
                raise
            checkpoint()
            self._deaths += isinstance(error, ChildProcessError)
            self._processes.is_of_use &= self._deaths < MOST_DEATHS * self._processes.width
            on_progress(-done)
            raise NotDone from None
        return result

    def fetch(self, pending: Sequence[Pending]) -> dict[str, Path]:
        """Has a child fetch a batch. Returns the identities that are now committed."""
        if pending and is_fetched_in_turn(pending[0].item):
            return self._fetch(pending) if self.width else {}
        with self._batch_turns:
            if not (self._takes_batches and pending):
                return {}
            if not (identities := self._fetch(pending)):
                self._takes_batches = False  # it may lack what only this process has, as a login
        return identities

    def close(self) -> None:
        self._processes.close()

    def _fetch(self, pending: Sequence[Pending]) -> dict[str, Path]:
        work = partial(_fetch_batch, self._remote, tuple(pending))
        try:
            return self.do(work, lambda _: None, sum(t.item.disk_size or 0 for t in pending))
        except NotDone:
            return {}


def _work_in(steps: Sequence[Step]) -> tuple[int, int]:
    """How many tiny items children could take, and about how many bytes of larger ones."""
    items = size = 0
    for step in (step for step in steps if step.pending and step.verb != "extract"):
        if len(step.pending) == 1 or is_fetched_in_turn(step.pending[0].item):
            size += len(step.pending) * (step.pending[0].item.disk_size or 0)
        else:
            items += len(step.pending)
    return items, size


def _asked_for() -> int | None:
    text = os.environ.get("STAGEIN_PROCESSES", "").strip()
    if text and not re.fullmatch("[0-9]{1,6}", text):
        raise UsageError(f"STAGEIN_PROCESSES is {text!r}. Make it a whole number, or unset it.")
    return int(text) if text else None


# From here on, in a child. It keeps its connections from call to call.
_kept_open = ExitStack()
_opening = threading.Lock()
_concurrency = cache(AdaptiveConcurrency)
_received: ContextVar[Tally] = ContextVar("received")  # by the call that this thread works for


def _do(setting: _Setting, work: Work[Result]) -> Result:
    received, done, progress, told = Tally(), Tally(), Progress(), _Counts(0, 0, 0)
    _received.set(received)

    def report() -> None:
        nonlocal told
        now = _Counts(received.total, done.total, progress.retries)
        news, told = _Counts(*(new - old for new, old in zip(now, told, strict=True))), now
        if not tell_parent(news):
            stop.set()

    with cancel_scope() as stop, progress_scope(progress):
        try:
            with repeating(report, POLL_SECONDS):
                with _opening:
                    context = _context_for(setting)
                return work(context, done.add)
        finally:
            report()


def _count_received(count: int) -> None:
    _received.get().add(count)


@cache
def _context_for(setting: _Setting) -> TransferContext:
    policy = setting.remote.options.read_policy(_count_received)
    opened = setting.remote.opened(replace(policy, may_stream=False), setting.sharers)
    return _kept_open.enter_context(opened)[0]


def _fetch_batch(
    remote: RemoteRunner, pending: tuple[Pending, ...], context: TransferContext, _: OnProgress
) -> dict[str, Path]:
    """Returns the identities that it committed."""
    runner = remote.runner(context, _concurrency())
    with suppress(StageinError):
        runner.run(Step([todo.item for todo in pending], "", pending))
    return runner.committed
