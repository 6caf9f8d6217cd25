"""The stage flow on a configured server."""

import hashlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.flows.support import ENDED, eventually, warnings_of
from tests.support import faults
from tests.support.trees import tree_of

ITEMS = 10
VAL = "nemotron_cc_v2d1_hq_dqa/nemotron_rs_val.bin"
TOKENIZER = "tokenizer/llama2_32k/tokenizer.json"


def revise(source, created=None, files=None):
    manifest = json.loads((source / "manifest.json").read_text())
    manifest["created"] = created or manifest["created"]
    for name, content in (files or {}).items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content)
        digest = hashlib.sha256(content).hexdigest()
        manifest["files"][name] = {"bytes": len(content), "sha256": digest}
    (source / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("kind", ["s3", "nginx", "folder"])
def test_stages_with_a_task_for_each_item(kind, request, stagein, api, transfer_source, dest):
    source = transfer_source.source
    if kind == "s3":
        source = request.getfixturevalue("s3").upload(source)
    elif kind == "nginx":
        source = request.getfixturevalue("nginx").serve(source)

    result = stagein("sync", source, dest, "--json")

    assert tree_of(dest) == transfer_source.expected
    assert not warnings_of(result)
    run_id = result.json["flow_run_id"]
    assert api.flow_run(run_id)["state_name"] == "Completed"
    states = api.states(run_id, ITEMS + 3)
    assert set(states.values()) == {"Completed"}
    verbs = sorted(name.split()[0] for name in states)
    assert verbs == ["catalog", "extract", "extract", "join", "plan", "publish", *["pull"] * 7]
    artifacts = api.artifacts(run_id)
    assert artifacts["progress"] == 100
    assert result.json["version"] in artifacts["markdown"]


def test_the_cache_hits_only_what_is_intact(stagein, api, transfer_source, dest, tmp_path):
    source = transfer_source.source

    def sync(*options, tasks=ITEMS + 3):
        result = stagein("sync", source, dest, "--json", *options)
        assert not warnings_of(result)
        states = api.states(result.json["flow_run_id"], tasks)
        assert set(states.values()) <= {"Cached", "Completed"}
        ran = {name for name, state in states.items() if state != "Cached"}
        return result.json["bytes_fetched"], ran - {"plan", "catalog", "publish"}

    sync()
    assert sync(tasks=ITEMS + 1) == (0, set())

    (dest / VAL).unlink()
    assert sync() == ((source / VAL).stat().st_size, {f"pull {VAL}"})

    revise(source, "2099-01-01T00:00:00Z", {TOKENIZER: b"a new tokenizer"})
    fetched, ran = sync()
    assert (fetched, len(ran)) == (len(b"a new tokenizer"), ITEMS)

    fetched, ran = sync("--node", "another")  # which shares the stored results
    assert (fetched, len(ran)) == (0, ITEMS)

    for number, stored in enumerate(sorted((tmp_path / "results").iterdir())):
        stored.write_bytes(b"{garbage") if number % 2 else stored.unlink()
    (dest / VAL).unlink()
    fetched, ran = sync()
    assert (fetched, len(ran)) == ((source / VAL).stat().st_size, ITEMS)


def test_results_that_cannot_be_stored_do_no_harm(stagein, api, transfer_source, dest, tmp_path):
    (tmp_path / "results").write_text("a file where the folder should be")
    result = stagein("sync", transfer_source.source, dest, "--json")
    assert tree_of(dest) == transfer_source.expected
    assert api.flow_run(result.json["flow_run_id"])["state_name"] == "Completed"


def test_retries_only_what_may_pass(stagein, api, web, transfer_source, dest):
    outage = web.script.add(faults.status(503), TOKENIZER, times=float("inf"))
    (transfer_source.source / VAL).write_bytes(bytes((transfer_source.source / VAL).stat().st_size))

    process = stagein.start("sync", web.url, dest, "--json")
    next(line for line in process.stderr if "will be tried again" in line)
    outage.times = 0
    result = stagein.finish(process, expect=4)

    assert (result.json["staged"], result.json["failed"]) == (ITEMS - 1, 1)
    run_id = result.json["flow_run_id"]
    tasks = api.ended_tasks(run_id, ITEMS + 1)
    retried, failed = tasks[f"pull {TOKENIZER}"], tasks[f"pull {VAL}"]
    assert (retried["state_name"], retried["run_count"]) == ("Completed", 2)
    assert (failed["state_name"], failed["run_count"]) == ("Failed", 1)
    state = api.flow_run(run_id)["state"]
    assert state["name"] == "Failed"
    assert state["message"] == failed["state"]["message"] == result.json["error"]
    assert "will be tried again" in api.logs(run_id)
    assert "Traceback" not in api.logs(run_id)


def test_a_source_that_is_busy_from_the_start_is_retried(stagein, api, web, transfer_source, dest):
    outage = web.script.add(faults.status(503), times=float("inf"), methods=("GET", "HEAD"))
    process = stagein.start("sync", f"{web.url}/manifest.json", dest, "--json")
    next(line for line in process.stderr if "will be tried again" in line)
    outage.times = 0
    run_id = stagein.finish(process).json["flow_run_id"]

    plan = api.ended_tasks(run_id, ITEMS + 3)["plan"]
    assert (plan["state_name"], plan["run_count"]) == ("Completed", 2)
    history = api.ask(f"/task_run_states/?task_run_id={plan['id']}")
    assert "AwaitingRetry" in [state["name"] for state in history]
    assert tree_of(dest) == transfer_source.expected


def test_a_missing_manifest_is_a_failed_run(stagein, api, tmp_path, dest):
    result = stagein("sync", tmp_path / "nowhere", dest, "--json", expect=3)
    state = api.latest_run_for(dest)["state"]
    assert (state["name"], state["message"]) == ("Failed", result.json["error"])


def test_a_warning_from_planning_is_in_the_log(stagein, api, transfer_source, dest):
    stagein("sync", transfer_source.source, dest, "--no-prefect")
    revise(transfer_source.source, created="last week")
    run_id = stagein("sync", transfer_source.source, dest, "--json").json["flow_run_id"]
    assert eventually(lambda: api.logs(run_id).count("Cannot tell whether this manifest")) == 1


def test_names_stay_text(stagein, api, transfer_source, tmp_path):
    name = "{work} `x` ![a](b) <img src=c>.txt"
    dest = tmp_path / os.fsdecode(b"{dest} \xff")
    revise(transfer_source.source, files={name: b"theirs", "/".join(["x" * 200] * 10): b"far"})
    dest.mkdir()
    (dest / name).write_text("in the way")

    result = stagein("sync", transfer_source.source, dest, "--overwrite", "--node", "n", "--json")

    run_id = result.json["flow_run_id"]
    assert api.flow_run(run_id)["name"] == "{dest} \\xff on n"
    assert api.states(run_id, ITEMS + 5)[f"pull {name}"] == "Completed"
    assert f"- ``{name}``\n" in api.artifacts(run_id)["markdown"]


def test_no_secret_reaches_the_server(stagein, api, prefect_server, web, dest, tmp_path):
    secret = "MARKED-5ecret-7731"
    url = web.url.replace("//", f"//user:{secret}@") + f"/manifest.json?token={secret}"
    web.script.add(faults.status(403), VAL, times=float("inf"))

    result = stagein("sync", url, dest, "--json", expect=3, env={"HF_TOKEN": secret})

    assert any(secret in request.query for request in web.script.log)
    api.ended_tasks(result.json["flow_run_id"], ITEMS + 1)
    home = psutil.Process(prefect_server.process.pid).environ()["PREFECT_HOME"]
    files = [entry.path for folder in (home, tmp_path / "results") for entry in os.scandir(folder)]
    kept = b"".join(tmp_path.joinpath(file).read_bytes() for file in files if os.path.isfile(file))
    assert str(dest).encode() in kept
    assert secret.encode() not in kept
    assert secret not in result.stdout + result.stderr


@pytest.mark.parametrize("how", ["ui", "sigterm"])
def test_cancel_stops_the_transfer(how, stagein, api, web, transfer_source, dest):
    web.script.add(faults.stall(), VAL, times=float("inf"))
    process = stagein.start("sync", web.url, dest, "--stall-timeout", 600)
    run_id = eventually(lambda: api.latest_run_for(dest))["id"]
    api.ended_tasks(run_id, ITEMS)
    eventually(lambda: 0 < api.artifacts(run_id).get("progress", 0) < 100)

    if how == "ui":
        api.ask(f"/flow_runs/{run_id}/set_state", {"state": {"type": "CANCELLING"}})
    else:
        process.send_signal(signal.SIGTERM)
    result = stagein.finish(process, expect=1 if how == "ui" else 143, timeout=30)

    assert "Stopped" in result.stderr
    if how == "ui":
        eventually(lambda: api.flow_run(run_id)["state_type"] in ENDED)
        assert api.flow_run(run_id)["state_name"] == "Cancelled"
    web.script.clear()
    assert stagein("sync", web.url, dest, "--no-prefect", "--json").json["staged"] == 1
    assert not web.script.requests(TOKENIZER)
    assert tree_of(dest) == transfer_source.expected


IN_ONE_PROCESS = """
import shutil, sys
from prefect import flow
from stagein.flows.launch import sync_with_prefect
from stagein.flows.stage import stage_in_flow
from stagein.staging.job import Job

job = Job(*sys.argv[1:])
for _ in range(2):
    print(sync_with_prefect(job).flow_run_id)
    shutil.rmtree(sys.argv[2])

@flow
def their_own():
    print(stage_in_flow(job).flow_run_id)
    stage_in_flow(job)

their_own()
"""


def test_runs_again_in_one_process_and_in_any_flow(api, transfer_source, dest):
    command = [sys.executable, "-c", IN_ONE_PROCESS, transfer_source.source, dest]
    first, second, own = subprocess.check_output(command, text=True).split()
    for run_id in (first, second):
        assert set(api.states(run_id, ITEMS + 3).values()) == {"Completed"}
    api.ended_tasks(own, 2 * ITEMS + 4)
    assert [run["state_name"] for run in api.task_runs(own)].count("Cached") == ITEMS


AS_SUBFLOWS = """
import sys
from prefect import flow
import stagein
from stagein.flows.audit import audit
from stagein.flows.stage import stage
from stagein.sources import retry
from stagein.tasks import stage as tasks

good, bad, dest = sys.argv[1:]
retry.PATIENCE_SECONDS = 0.1
tasks.pull = tasks.pull.with_options(retries=1, retry_delay_seconds=0.1)

@flow
def their_own():
    result = stage(good, dest, prune=True, min_free="1M")
    print(result.flow_run_id, result.version == audit(dest).version)
    try:
        stage.with_options(name="renamed")(bad, f"{dest}-failed")
    except stagein.ItemsFailed as error:
        print(error.result.flow_run_id)

their_own()
"""


def test_as_a_subflow_and_with_options(api, web, transfer_source, dest):
    web.script.add(faults.status(503), TOKENIZER, times=float("inf"))
    command = [
        sys.executable,
        "-c",
        AS_SUBFLOWS,
        transfer_source.source,
        f"{web.url}?t=MARKED",
        dest,
    ]
    staged, is_intact, failed = subprocess.check_output(command, text=True).split()

    assert tree_of(dest) == transfer_source.expected
    assert is_intact == "True"
    assert api.flow_run(staged)["parent_task_run_id"]
    run = api.flow_run(failed)
    assert (run["state_name"], run["parameters"]["source"]) == ("Failed", web.url)
    retried = api.ended_tasks(failed, ITEMS + 1)[f"pull {TOKENIZER}"]
    assert (retried["state_name"], retried["run_count"]) == ("Failed", 2)


def test_the_server_may_come_from_a_profile(stagein, api, transfer_source, dest, tmp_path):
    profiles = tmp_path / "profiles.toml"
    profiles.write_text(f'active = "lab"\n[profiles.lab]\nPREFECT_API_URL = "{api.url}"\n')
    env = {"PREFECT_API_URL": None, "PREFECT_PROFILES_PATH": profiles}
    result = stagein("sync", transfer_source.source, dest, "--json", env=env)
    assert api.flow_run(result.json["flow_run_id"])["state_name"] == "Completed"


def test_audit_runs_as_a_flow_with_its_report(stagein, api, transfer_source, dest):
    stagein("sync", transfer_source.source, dest, "--no-prefect")
    status = (dest / VAL).stat()
    (dest / VAL).write_bytes(bytes(status.st_size))
    os.utime(dest / VAL, ns=(status.st_atime_ns, status.st_mtime_ns))

    stagein("audit", dest, expect=1)

    run = api.latest_run_for(dest)
    assert run["state_name"] == "Failed"
    assert all(name.startswith("audit ") for name in api.states(run["id"], 1))
    assert VAL in api.artifacts(run["id"])["markdown"]


def test_demo(stagein, api, tmp_path):
    result = stagein("demo", env={"TMPDIR": tmp_path, "XDG_CACHE_HOME": tmp_path / "cache"})
    (dest,) = tmp_path.glob("stagein-demo-*/data")
    stagein("check", dest)
    verbs = {name.split()[0] for name in api.states(api.latest_run_for(dest)["id"], 9)}
    assert verbs == {"plan", "join", "extract", "pull", "catalog", "publish"}
    assert "evals/add.jsonl" in result.stdout
    assert "5,200 documents" in result.stdout
