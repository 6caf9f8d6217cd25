"""Steps on an existing Dask cluster.

A task stays in the flow's process, with its retries and its cache, and hands the step to a
worker. So workers need not reach the Prefect server, and a lost one leaves no task Running.
"""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from stagein.errors import Cancelled, StageinError, UsageError
from stagein.progress import Progress, Tally
from stagein.runtime.cancellation import cancel_scope, is_cancelled, raise_if_cancelled
from stagein.runtime.ownership import owns_this_process
from stagein.runtime.threads import repeating
from stagein.sources import redact, scrub
from stagein.staging.peering import Peering
from stagein.staging.remote import Fetched, RemoteRunner
from stagein.staging.steps import Step

_CONNECT_SECONDS = 5
_POLL_SECONDS = 0.25
_ANSWER_SECONDS = 2


class ClusterLost(StageinError):
    """The cluster failed. No retry helps: Dask itself gives a lost worker's step to another."""


@contextmanager
def dask_client(address: str) -> Iterator[Any]:
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise UsageError(
            "--dask needs the dask extra: install stagein[dask], or prefect-dask."
        ) from None
    if owns_this_process():
        for library in ("distributed", "distributed.client", "tornado"):
            logging.getLogger(library).setLevel(logging.CRITICAL)
        logging.getLogger("asyncio").addFilter(_is_not_dasks)
    options = {"timeout": _CONNECT_SECONDS, "set_as_default": False}
    with ExitStack() as stack:
        try:
            if not address.strip():  # the runner would start a cluster of its own
                raise ValueError("the address is empty")
            runner: Any = DaskTaskRunner(address=address, client_kwargs=options)
            client = stack.enter_context(runner).client
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except (OSError, ValueError, TypeError, ImportError, RuntimeError) as error:
            raise UsageError(
                f"Cannot use the Dask cluster at {redact(address)}: "
                f"{scrub(str(error), address).rstrip('.')}. "
                "Give the address of a scheduler that has workers, such as tcp://head:8786."
            ) from None
        yield client


def _is_not_dasks(record: logging.LogRecord) -> bool:
    """A result that was lost with its worker leaves an exception that Dask never collects."""
    kind = record.exc_info and record.exc_info[0]
    return not (kind and kind.__module__.startswith("distributed"))


class Cluster:
    def __init__(
        self, client: Any, remote: RemoteRunner, tally: Tally, progress: Progress, peering: Peering
    ) -> None:
        self._client, self._remote, self._tally, self._progress = client, remote, tally, progress
        self._peering = peering
        # Twice the threads, so that no worker waits for its next step.
        self.width: int = 2 * max(sum(client.nthreads().values()), 1)
        self._had_workers_at = time.monotonic()

    def run(self, step: Step) -> None:
        raise_if_cancelled()
        with self._progress.bar(step.title, step.size) as bar:
            try:
                outcome = self._submit(_Payload(self._remote.only_for(step), step))
            except Exception as error:
                raise_if_cancelled()
                raise ClusterLost(
                    scrub(f"The Dask cluster could not {step.title}: {error!r}. Check that its ")
                    + "workers run this version of stagein, then run the same command again."
                ) from None
            if isinstance(outcome, StageinError):
                raise outcome
            self._tally.add(outcome.size)
            self._peering.count(outcome.from_peers)
            self._progress.advance(step.size, bar)

    def _submit(self, payload: "_Payload") -> Fetched | StageinError:
        from distributed import Event

        future = self._client.submit(_on_worker, payload, key=payload.key)
        ended = threading.Event()
        future.add_done_callback(lambda _: ended.set())
        while not is_cancelled():
            if ended.wait(_POLL_SECONDS):
                with suppress(TimeoutError):  # its worker may be lost, and the result with it
                    outcome: Fetched | StageinError = future.result(timeout=_ANSWER_SECONDS)
                    return outcome
            self._require_workers(self._remote.options.stall_timeout)
        Event(payload.key, self._client).set()  # type: ignore[no-untyped-call]
        ended.wait(_ANSWER_SECONDS)
        return Cancelled()

    def _require_workers(self, patience: float) -> None:
        """Raises if the cluster stays without workers, for which Dask would wait for ever."""
        without = time.monotonic() - self._had_workers_at
        if without > 1 and self._client.nthreads():
            self._had_workers_at = time.monotonic()
        elif without > 1 + patience:
            raise ConnectionError("it has no workers left")


class _Payload:
    """Dask walks dataclasses and shows arguments in its logs; this it only pickles."""

    def __init__(self, remote: RemoteRunner, step: Step) -> None:
        self.remote, self.step = remote, step
        self.key = f"stagein-{uuid.uuid4().hex}"  # names its task, and the event that stops it


def _on_worker(payload: _Payload) -> Fetched | StageinError:
    """Dask cannot interrupt a task, so it watches an event. An error is returned, not logged."""
    from distributed import Event, get_client

    asked: Any = Event(payload.key, get_client())  # type: ignore[no-untyped-call]

    def watch() -> None:
        with suppress(Exception):  # without its scheduler, the step has nobody to work for
            if not asked.is_set():
                return
        cancel.set()

    with cancel_scope() as cancel, repeating(watch, _POLL_SECONDS, join=False):
        try:
            return payload.remote.run(payload.step)
        except StageinError as error:
            return Cancelled() if cancel.is_set() else error
