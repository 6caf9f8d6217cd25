"""Steps on an existing Dask cluster.

A task stays in the flow's process, with its retries and its cache, and hands the step to a
worker. So workers need not reach the Prefect server, and a lost one leaves no task Running.
"""

import logging
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from stagein.errors import Cancelled, SourceUnavailable, StageinError, UsageError
from stagein.sources import redact
from stagein.staging.executor import Crew
from stagein.staging.run import Run
from stagein.staging.steps import Step
from stagein.staging.worker import RemoteWorker, raise_if_set

_CONNECT_SECONDS = 5
_POLL_SECONDS = 0.25
_STOP_SECONDS = 2


class ClusterLost(SourceUnavailable):
    """A worker or the scheduler went away."""


@contextmanager
def cluster_crew(run: Run, address: str) -> Iterator[Crew]:
    try:
        from prefect_dask import DaskTaskRunner
    except ImportError:
        raise UsageError("--dask needs the dask extra: pip install 'stagein[dask]'.") from None
    for library in ("distributed", "tornado"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    options = {"timeout": _CONNECT_SECONDS, "set_as_default": False}
    with ExitStack() as stack:
        try:
            runner: Any = DaskTaskRunner(address=address, client_kwargs=options)
            client = stack.enter_context(runner).client
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
            threads = sum(client.nthreads().values())
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise UsageError(
                redact(f"Cannot use the Dask cluster at {address}: {str(error).rstrip('.')}. ")
                + "Give the address of a scheduler that has workers, such as tcp://head:8786."
            ) from None
        # Twice the threads, so that no worker waits for its next step.
        yield Crew(partial(_hand_over, client, run, run.remote_worker()), 2 * max(threads, 1))


def _hand_over(client: Any, run: Run, worker: RemoteWorker, step: Step) -> None:
    from distributed import Event, wait

    if step.is_intact:
        return
    raise_if_set(run.stop)
    key = f"stagein-{uuid.uuid4().hex}"
    with run.progress.bar(step.title, step.size) as bar:
        try:
            future = client.submit(_on_worker, _Parcel(worker, step, key), key=key)
            while not future.done() and not run.stop.is_set():
                with suppress(TimeoutError):
                    wait(future, timeout=_POLL_SECONDS)
            if not future.done():
                Event(key, client).set()  # type: ignore[no-untyped-call]
            outcome = future.result(timeout=_STOP_SECONDS if run.stop.is_set() else None)
        except Exception as error:
            raise_if_set(run.stop)
            raise ClusterLost(
                redact(f"The Dask cluster could not {step.title}: {error!r}. Check that its ")
                + "workers run and have this version of stagein, then run the same command again."
            ) from None
        if isinstance(outcome, StageinError):
            raise outcome
        run.meter.add(outcome)
        run.progress.advance(step.size, bar)


class _Parcel:
    """Dask walks dataclasses and shows arguments in its logs; this it only pickles."""

    def __init__(self, worker: RemoteWorker, step: Step, stop_name: str) -> None:
        self.worker, self.step, self.stop_name = worker, step, stop_name


def _on_worker(parcel: _Parcel) -> int | StageinError:
    """Dask cannot interrupt a task, so it watches an event. An error is returned, not logged."""
    from distributed import Event, get_client

    asked: Any = Event(parcel.stop_name, get_client())  # type: ignore[no-untyped-call]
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
