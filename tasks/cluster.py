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
from functools import partial
from typing import Any

from stagein.errors import Cancelled, StageinError, UsageError, raise_if_set
from stagein.sources import redact
from stagein.staging.executor import Crew
from stagein.staging.remote import RemoteWorker
from stagein.staging.run import Run
from stagein.staging.steps import Step

_CONNECT_SECONDS = 5
_POLL_SECONDS = 0.25
_ANSWER_SECONDS = 2


class ClusterLost(StageinError):
    """Not worth another try: Dask itself gives the step of a lost worker to the others."""


@contextmanager
def connected(address: str) -> Iterator["Cluster"]:
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise UsageError(
            "--dask needs the dask extra: install stagein[dask], or prefect-dask."
        ) from None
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
                redact(f"Cannot use the Dask cluster at {address}: {str(error).rstrip('.')}. ")
                + "Give the address of a scheduler that has workers, such as tcp://head:8786."
            ) from None
        yield Cluster(client)


def _is_not_dasks(record: logging.LogRecord) -> bool:
    """A result that was lost with its worker leaves an exception that Dask never collects."""
    kind = record.exc_info and record.exc_info[0]
    return not (kind and kind.__module__.startswith("distributed"))


class Cluster:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._threads: int = sum(client.nthreads().values())
        self._had_workers_at = time.monotonic()

    def crew(self, run: Run) -> Crew:
        # Twice the threads, so that no worker waits for its next step.
        return Crew(partial(self._run_step, run, run.remote_worker()), 2 * max(self._threads, 1))

    def _run_step(self, run: Run, worker: RemoteWorker, step: Step) -> None:
        if step.is_intact:
            return
        raise_if_set(run.stop)
        with run.progress.bar(step.title, step.size) as bar:
            try:
                outcome = self._hand_over(run, _Parcel(worker, step))
            except Exception as error:
                raise_if_set(run.stop)
                raise ClusterLost(
                    redact(f"The Dask cluster could not {step.title}: {error!r}. Check that its ")
                    + "workers run this version of stagein, then run the same command again."
                ) from None
            if isinstance(outcome, StageinError):
                raise outcome
            run.tally.add(outcome)
            run.progress.advance(step.size, bar)

    def _hand_over(self, run: Run, parcel: "_Parcel") -> int | StageinError:
        from distributed import Event

        future = self._client.submit(_on_worker, parcel, key=parcel.key)
        ended = threading.Event()
        future.add_done_callback(lambda _: ended.set())
        while not run.stop.is_set():
            if ended.wait(_POLL_SECONDS):
                with suppress(TimeoutError):  # its worker may be lost, and the result with it
                    outcome: int | StageinError = future.result(timeout=_ANSWER_SECONDS)
                    return outcome
            self._require_workers(run.job.options.stall_timeout)
        Event(parcel.key, self._client).set()  # type: ignore[no-untyped-call]
        ended.wait(_ANSWER_SECONDS)
        return Cancelled()

    def _require_workers(self, patience: float) -> None:
        """Dask would wait for ever for a new one."""
        without = time.monotonic() - self._had_workers_at
        if without > 1 and self._client.nthreads():
            self._had_workers_at = time.monotonic()
        elif without > 1 + patience:
            raise ConnectionError("it has no workers left")


class _Parcel:
    """Dask walks dataclasses and shows arguments in its logs; this it only pickles."""

    def __init__(self, worker: RemoteWorker, step: Step) -> None:
        self.worker, self.step = worker, step
        self.key = f"stagein-{uuid.uuid4().hex}"  # names its task, and the event that stops it


def _on_worker(parcel: _Parcel) -> int | StageinError:
    """Dask cannot interrupt a task, so it watches an event. An error is returned, not logged."""
    from distributed import Event, get_client

    asked: Any = Event(parcel.key, get_client())  # type: ignore[no-untyped-call]
    stop = threading.Event()

    def watch() -> None:
        with suppress(Exception):  # without its scheduler, the step has nobody to work for
            while not stop.wait(_POLL_SECONDS) and not asked.is_set():
                pass
        stop.set()

    threading.Thread(target=watch, daemon=True).start()
    try:
        return parcel.worker.run(parcel.step, stop)
    except StageinError as error:
        return Cancelled() if stop.is_set() else error
    finally:
        stop.set()
