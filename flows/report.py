"""What a flow run shows in the UI besides its tasks: logs, progress and artifacts.

Nothing here holds up the data. One thread talks to the server, and may fail or hang.
"""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging.handlers import APILogHandler

from stagein.audit.markup import markdown_code
from stagein.flows.server import ANSWER_SECONDS, explain, impatient_client
from stagein.paths import printable
from stagein.progress import Progress
from stagein.sources import redact
from stagein.units import format_size

_LOOK_EVERY_SECONDS = 1.0
_MISSES_TO_GIVE_UP = 3
_LAST_WORDS_SECONDS = 1.0
_noticed_by: dict[UUID, object] = {}
_log = logging.getLogger(__name__)


def has_lost_server(flow_run_id: UUID) -> bool:
    return flow_run_id in _noticed_by


def warn_of_lost_server(flow_run_id: UUID) -> None:
    """Once for each flow run, however many threads notice."""
    mark = object()
    if _noticed_by.setdefault(flow_run_id, mark) is not mark:
        return
    _log.warning(
        "The Prefect server stopped answering. The work goes on, but its record of flow run "
        "%s will be incomplete.",
        flow_run_id,
    )


class Report:
    def __init__(
        self, flow_run_id: UUID, subject: str, progress: Progress, stop: threading.Event
    ) -> None:
        self.flow_run_id = flow_run_id
        self._subject, self._progress, self._stop = subject, progress, stop
        self._ended = threading.Event()
        self._summary: tuple[str, bool] | None = None
        self._bar: UUID | None = None
        self._percent = 0.0
        self._misses = 0
        self._thread = threading.Thread(target=copy_context().run, args=(self._keep,), daemon=True)
        self._thread.start()

    def conclude(self, markdown: str, is_complete: bool) -> None:
        self._summary = markdown, is_complete

    def close(self) -> None:
        self._ended.set()
        deadline = time.monotonic() + ANSWER_SECONDS
        while True:
            self._thread.join(_LAST_WORDS_SECONDS)
            if not self._thread.is_alive() or self._stop.is_set():
                return
            if has_lost_server(self.flow_run_id) or time.monotonic() > deadline:
                warn_of_lost_server(self.flow_run_id)
                return

    def _keep(self) -> None:
        with impatient_client() as client:
            while not self._ended.wait(_LOOK_EVERY_SECONDS):
                with self._missing_at_most(_MISSES_TO_GIVE_UP):
                    self._obey_cancel(client)
                    self._show_progress(client)
            with self._missing_at_most(1):
                self._show_summary(client)

    @contextmanager
    def _missing_at_most(self, misses: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _log.debug("Prefect: %s", explain(error))
            self._misses += 1
            if self._misses >= misses:
                warn_of_lost_server(self.flow_run_id)
        else:
            self._misses = 0

    def _obey_cancel(self, client: SyncPrefectClient) -> None:
        """No runner watches a flow that a command started, and a node's may be slow to."""
        state = client.read_flow_run(self.flow_run_id).state
        if state and (state.is_cancelling() or state.is_cancelled()):
            self._stop.set()

    def _show_progress(self, client: SyncPrefectClient) -> None:
        phase, _ = self._progress.snapshot()
        caption = phase.title
        if phase.total:
            self._percent = min(100.0, max(0.0, 100 * phase.done / phase.total))
            caption += f", {format_size(phase.done)} of {format_size(phase.total)}"
        self._set_bar(client, self._percent, caption)

    def _show_summary(self, client: SyncPrefectClient) -> None:
        if self._summary is None:
            return
        markdown, is_complete = self._summary
        self._create(client, "markdown", markdown, markdown_code(self._subject))
        if is_complete:
            self._set_bar(client, 100.0, "done")
        else:
            self._set_bar(client, self._percent, "not finished")

    def _set_bar(self, client: SyncPrefectClient, percent: float, caption: str) -> None:
        description = f"{markdown_code(self._subject)}: {caption}"
        if self._bar:
            client.update_artifact(self._bar, ArtifactUpdate(data=percent, description=description))
        else:
            self._bar = self._create(client, "progress", percent, description)

    def _create(self, client: SyncPrefectClient, kind: str, data: object, description: str) -> UUID:
        artifact = ArtifactCreate(
            type=kind, data=data, description=description, flow_run_id=self.flow_run_id
        )
        return client.create_artifact(artifact).id


class _LogsToServer(APILogHandler):
    def __init__(self) -> None:
        super().__init__()
        self._flow_context = copy_context()

    def emit(self, record: logging.LogRecord) -> None:
        # The core's own threads know of no flow run, and nor of the server's address.
        if TaskRunContext.get() or FlowRunContext.get():
            super().emit(record)
        else:
            self._flow_context.copy().run(super().emit, record)

    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(record.getMessage()))

    def flush(self) -> None:
        """Whoever runs the flow flushes, and knows how long to wait."""


@contextmanager
def reporting(
    subject: str,
    progress: Progress,
    stop: threading.Event,
    earlier_logs: Sequence[logging.LogRecord] = (),
) -> Iterator[Report]:
    """Reports to the current flow run, and sets `stop` when that is cancelled."""
    context = FlowRunContext.get()
    if not context or not context.flow_run:
        raise RuntimeError("This must be called in the body of a flow.")
    logger, handler = logging.getLogger("stagein"), _LogsToServer()
    if not logger.level:
        logger.setLevel(logging.INFO)
    for record in list(earlier_logs):
        handler.handle(record)
    logger.addHandler(handler)
    report = Report(context.flow_run.id, subject, progress, stop)
    try:
        yield report
    except BaseException as error:
        if not isinstance(error, Exception):  # Cancel, SIGTERM or Ctrl-C
            stop.set()
        raise
    finally:
        report.close()
        logger.removeHandler(handler)
