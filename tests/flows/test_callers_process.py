"""A library call leaves its caller's process as it was, and still feels like a call."""

import logging
import signal
import sys

import psutil
import pytest

from tests.flows.support import eventually
from tests.support import faults
from tests.support.command import Stagein, has_ended
from tests.support.trees import CHECKOUT, tree_of

pytestmark = pytest.mark.slow

VAL = "nemotron_cc_v2d1_hq_dqa/nemotron_rs_val.bin"
PROGRAM = """
import json, logging, os, sys
import stagein

source, dest, log = sys.argv[1:]
logging.basicConfig(filename=log, filemode="w", format="%(levelname)s %(name)s %(message)s")
"""
EVERY_FUNCTION = """
import botocore.session  # with urllib3, it filters their own warnings as it is imported
from tests.support.process_state import noting_changes

def use(**options):
    changed = {}
    with noting_changes(changed):
        stagein.plan(source, dest)
        staged = stagein.sync(source, dest, exclude="tokenizer/*", **options)
        stagein.sync(source, dest, keep_previous=True, no_prefect=True)
        assert stagein.audit(dest, report=f"{dest}.html", **options)
        assert stagein.check(dest)
        with stagein.hold(dest):
            assert stagein.datasets(dest) and stagein.history(dest)
        stagein.rollback(dest)
        stagein.remove(dest)
    print(json.dumps([changed, staged.flow_run_id]))
"""
WITH_ITS_OWN_SETTINGS = """
from prefect import flow, settings

with settings.temporary_settings({settings.PREFECT_API_URL: os.environ["SERVER"]}):
    use()
"""
IN_ITS_OWN_FLOW = """
from prefect import flow

@flow
def train():
    print(json.dumps(stagein.sync(source, dest).flow_run_id))

train()
"""
AS_A_SUBFLOW = """
from prefect import flow
from stagein.flows.stage import stage

flow(lambda: stage(source, dest).version)()
print(json.dumps([logging.getLogger("stagein").level, logging.getLogger("stagein").handlers]))
"""


@pytest.fixture
def start(dest, tmp_path):
    """Starts a program that has a log file, and `source` and `dest` as variables."""
    python = Stagein(sys.executable)

    def start(code, source, **env):
        arguments = source, dest, tmp_path / "log"
        return python.start("-c", PROGRAM + code, *arguments, env=env, cwd=CHECKOUT)

    yield start
    python.close()


def printed_by(program):
    return Stagein().finish(program).json


@pytest.mark.parametrize("how", ["no Prefect", "embedded", "a server", "its own settings"])
def test_every_function_leaves_the_process_as_it_was(how, request, start, s3, transfer_source):
    code, env = "use()", {"DO_NOT_TRACK": None}
    if how == "no Prefect":
        code = "use(no_prefect=True)"
    elif how == "a server":
        env |= request.getfixturevalue("prefect_server").env
    elif how == "its own settings":
        code = WITH_ITS_OWN_SETTINGS
        env = {"SERVER": request.getfixturevalue("prefect_server").api_url}

    program = start(EVERY_FUNCTION + code, s3.upload(transfer_source.source), **env)

    changed, run_id = printed_by(program)
    assert changed == {}
    assert bool(run_id) == (how != "no Prefect")
    if how in ("a server", "its own settings"):
        assert request.getfixturevalue("api").flow_run(run_id)["state_name"] == "Completed"


def test_in_the_callers_flow_it_has_a_run_of_its_own(start, api, transfer_source):
    run_id = printed_by(start(IN_ITS_OWN_FLOW, transfer_source.source))
    assert api.flow_run(run_id)["state_name"] == "Completed"


def test_a_subflow_puts_the_log_level_back(start, api, transfer_source):
    assert printed_by(start(AS_A_SUBFLOW, transfer_source.source)) == [logging.NOTSET, []]


FAILING = """
try:
    stagein.sync(source, dest)
except stagein.ItemsFailed as error:
    kinds = [type(failure).__name__ for failure in error.failures.values()]
    print(json.dumps([kinds, error.result.staged, error.result.error is error]))
"""


def test_errors_and_warnings_reach_the_caller(start, api, web, transfer_source, tmp_path):
    outage = web.script.add(faults.status(503), VAL, times=float("inf"))
    (transfer_source.source / VAL).write_bytes(bytes((transfer_source.source / VAL).stat().st_size))
    program, log = start(FAILING, web.url), tmp_path / "log"
    eventually(lambda: log.exists() and "will be tried again" in log.read_text())
    outage.times = 0

    assert printed_by(program) == [["HashMismatch"], 9, True]
    (line,) = log.read_text().splitlines()
    assert line.startswith("WARNING stagein.staging.retry pull ")


STOPPABLE = """
import signal, threading
from stagein.flows.launch import sync_with_prefect
from stagein.progress import Progress, progress_scope
from stagein.runtime.cancellation import cancel_scope
from stagein.staging.job import Job

progress, stop = Progress(), threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: stop.set())
try:
    job = Job.from_keywords(source, dest, stall_timeout=600)
    with cancel_scope(stop), progress_scope(progress):
        result = sync_with_prefect(job)
    print(json.dumps([type(result.error).__name__, result.staged, progress.snapshot()[0].done > 0]))
except KeyboardInterrupt:
    print(json.dumps("Ctrl-C"))
"""


@pytest.mark.parametrize(
    ("number", "printed"),
    [(signal.SIGUSR1, ["Cancelled", 9, True]), (signal.SIGINT, "Ctrl-C"), (signal.SIGKILL, None)],
)
def test_the_run_ends_with_its_caller(number, printed, start, api, web, dest):
    web.script.add(faults.stall(), VAL, times=float("inf"))
    program = start(STOPPABLE, web.url)
    run_id = eventually(lambda: api.latest_run_for(dest))["id"]
    api.ended_tasks(run_id, 10)
    (child,) = psutil.Process(program.pid).children()

    program.send_signal(number)

    eventually(lambda: has_ended(child), seconds=30)
    if printed:
        assert printed_by(program) == printed
        assert api.flow_run(run_id)["state_name"] == "Cancelled"


IN_MEMORY = """
import fsspec

fsspec.filesystem("memory").put(source, "/set", recursive=True)
print(json.dumps(stagein.sync("memory://set", dest).staged))
"""


def test_a_source_that_only_the_caller_can_read(start, transfer_source, dest):
    assert printed_by(start(IN_MEMORY, transfer_source.source)) == 10
    assert tree_of(dest) == transfer_source.expected
