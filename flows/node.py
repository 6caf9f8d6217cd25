"""The flows behind `stage/NODE` and `audit/NODE`."""

import logging
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect import flow, get_run_logger
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.objects import State, StateType
from prefect.events.worker import EventsWorker
from prefect.flow_engine import run_flow
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings

from stagein.fleet.status import to_table
from stagein.flows.node_work import Work, verdict
from stagein.flows.server import explain, impatient_client
from stagein.flows.supervise import quiet_prefect

log = logging.getLogger(__name__)


def run_as_flow(work: Work, run_id: str) -> None:
    """As the flow run that the server has made. If that fails, the node does what is left."""

    def body() -> State[Any]:
        if not work.attempts:  # once only, whatever retries the server has set
            work.carry_out(with_tasks=_server_answers)
            _summarize(work, run_id)
        kind, message = verdict(work.attempts)
        return State(type=StateType(kind), message=message)

    node_flow = flow(
        name=work.order.action,
        flow_run_name=f"{work.order.action} {', '.join(work.order.names)} on {work.config.node}",
        retries=0,
        persist_result=False,
        # Or the server could name a default storage, which is a path to write to.
        result_storage=get_current_settings().results.local_storage_path,
    )(body)
    quiet_prefect()
    # The node warns of a lost server, once. This would say it again.
    logging.getLogger("stagein.flows.report").disabled = True
    try:
        with impatient_client() as client:
            flow_run = client.read_flow_run(UUID(run_id))
        flow_run.parameters = {}  # the order has all that was taken from them
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 2}):
            run_flow(node_flow, flow_run, {}, return_type="state")
        for worker in (EventsWorker, APILogWorker):
            worker.drain_all()
    except Exception as error:
        log.debug("Prefect: %s", explain(error))


def _server_answers() -> bool:
    with suppress(Exception), impatient_client() as client:
        return client.hello().is_success
    return False


def _summarize(work: Work, run_id: str) -> None:
    for attempt in work.attempts:
        level = logging.ERROR if attempt.error else logging.INFO
        get_run_logger().log(level, "%s", verdict([attempt])[1])
    summary = ArtifactCreate(
        type="table",
        data=to_table(work.standings),
        description=f"The data sets on `{work.config.node}` after this run.",
        flow_run_id=UUID(run_id),
    )
    with suppress(Exception), impatient_client() as client:
        client.create_artifact(summary)
