"""One fleet for every test: a Prefect server on PostgreSQL with a password, MinIO, three nodes.

Each test leaves all nodes running and ready. With STAGEIN_SCREENSHOTS set to a folder, the
manual's pictures are written there.
"""

import contextlib
import os
import re
import signal
import subprocess
from types import SimpleNamespace

import duckdb
import httpx
import pytest

from tests.fleet.rig import PASSWORD, Fleet, is_ready, picture, until, version_of
from tests.fleet.sources import upload_version
from tests.support.make_transfer import make_transfer
from tests.support.servers import SECRET_KEY
from tests.support.trees import CHECKOUT, tree_of

pytestmark = pytest.mark.timeout(900)
NODES = ["gpu-1", "gpu-2", "gpu-3"]
MARKED = "marked-secret-4711"


@pytest.fixture(scope="module")
def world(tmp_path_factory, s3_server):
    folder = tmp_path_factory.mktemp("fleet")
    generated = make_transfer(folder / "generated", megabytes=2)
    nemotron, labels = s3_server.upload(generated.source), s3_server.new_url()
    upload_version(s3_server, labels, {"labels.txt": b"first"})
    config = f"""
        export = "exported"
        [datasets.nemotron]
        source = "{nemotron}"
        from = ["{nemotron}", "{s3_server.endpoint}/no-such-mirror?token={MARKED}"]
        [datasets.labels]
        source = "{labels}"
        limit-rate = "20k"
    """
    with contextlib.ExitStack() as stack:
        fleet = Fleet(folder, s3_server, stack)
        fleet.start_node("gpu-1", config)
        until(lambda: is_ready(folder / "gpu-1/labels"))  # with no server yet
        fleet.start_server()
        for node in NODES[1:]:
            fleet.start_node(node, config)
        for node in NODES:
            until(lambda node=node: fleet.told(node, "labels").get("last_run"))
            fleet.await_idle(node)
        yield SimpleNamespace(
            fleet=fleet,
            config=config,
            labels=labels,
            expected=generated.expected,
            new_labels=lambda content: upload_version(s3_server, labels, {"labels.txt": content}),
        )


@pytest.fixture
def fleet(world):
    return world.fleet


@pytest.fixture
def command(stagein, fleet):
    return lambda *words, **options: stagein("fleet", *words, env=fleet.env, **options)


def states(result):
    return {node["node"]: node["state"] for node in result.json["nodes"]}


def test_nodes_that_join_become_ready_with_or_without_a_server(world, fleet, command):
    for node in NODES:
        assert tree_of(fleet.folder / node / "nemotron") == world.expected
    status = command("status", "--json")
    assert states(status) == dict.fromkeys(NODES, "ready")
    assert status.json["versions"]["nemotron"] == {version_of(fleet.folder / "gpu-1/nemotron"): 3}
    assert fleet.log("gpu-1").count("Connection refused") == 1


def test_the_server_needs_its_password(fleet, stagein):
    assert httpx.post(f"{fleet.url}/api/flows/filter", trust_env=False).status_code == 401
    env = fleet.env | {"PREFECT_API_AUTH_STRING": "admin:wrong"}
    result = stagein("fleet", "status", "--json", env=env, expect=3)
    assert "PREFECT_API_AUTH_STRING" in result.json["error"]
    assert result.json["nodes"] == []


def test_a_resync_from_the_ui_restores_a_deleted_file(world, fleet, page):
    dest = fleet.folder / "gpu-2/nemotron"  # gpu-1 staged with no server, so it has nothing cached
    next(dest.rglob("*val.bin")).unlink()
    fleet.log_in(page)

    def open_form():
        page.get_by_role("link", name="Deployments").first.click()
        page.get_by_role("cell", name="gpu-2 stage").get_by_role("link", name="gpu-2").click()
        page.get_by_role("button", name="Run", exact=True).click()
        page.get_by_role("menuitem", name="Custom run").click()
        for dataset in ("nemotron", "labels"):
            page.get_by_role("button", name=f"Remove {dataset} tag").click()
        page.get_by_role("button", name="Select datasets").click()
        page.get_by_role("option", name="nemotron").click()
        page.keyboard.press("Escape")

    def submit():
        with page.expect_response("**/create_flow_run") as made:
            page.get_by_role("button", name="Submit").click()
        run = made.value.json()
        assert fleet.ending(run["id"])["type"] == "COMPLETED"
        return run

    open_form()
    page.get_by_role("switch", name="dry_run").click()
    picture(page, "fleet-form", 860)
    assert submit()["parameters"] == {"datasets": ["nemotron"], "force": False, "dry_run": True}
    assert not is_ready(dest)

    open_form()
    run = submit()["id"]
    assert tree_of(dest) == world.expected
    assert {a["type"] for a in fleet.of_run("artifacts", run)} == {"progress", "markdown"}

    def not_cached():
        tasks = fleet.of_run("task_runs", run)
        return [task["name"] for task in tasks if task["state_name"] != "Cached"]

    until(lambda: len(not_cached()) == 4 and any("publish" in name for name in not_cached()))
    assert any(name.endswith("val.bin") for name in not_cached())
    page.goto(f"{fleet.url}/v2/runs/flow-run/{run}")
    page.get_by_role("tab", name="Task Runs").click()
    page.get_by_text("Cached", exact=True).first.wait_for()
    picture(page, "fleet-run", 1040)


def test_an_update_waits_for_the_job_and_is_fetched_once(world, fleet, command, stagein):
    dest = fleet.folder / "gpu-2/labels"
    before = tree_of(dest), version_of(dest)
    job = stagein.start("hold", dest, "--", "sh", "-c", "echo held; cat", stdin=subprocess.PIPE)
    assert job.stdout.readline() == "held\n"
    world.new_labels(b"during a job")

    result = command("sync", "--node", "gpu-2", "--dataset", "labels", "--json", expect=1)
    assert states(result) == {"gpu-2": "held"}
    assert "12 B fetched" in result.json["nodes"][0]["datasets"][0]["last_run"]
    assert (tree_of(dest), version_of(dest)) == before
    assert is_ready(dest)

    stagein.finish(job)
    until(lambda: fleet.told("gpu-2", "labels")["version"] != before[1])
    assert (dest / "labels.txt").read_bytes() == b"during a job"
    assert fleet.told("gpu-2", "labels")["last_run"].endswith(", 0 B fetched")


def test_cancel_stops_a_transfer(world, fleet):
    dest = fleet.folder / "gpu-3/labels"
    before = tree_of(dest)
    world.new_labels(bytes(20_000_000))  # 1000 s at this data set's rate
    run = fleet.ask("stage/gpu-3", {"datasets": ["labels"]})
    until(lambda: any("of 20.0 MB" in a["description"] for a in fleet.of_run("artifacts", run)))
    fleet.api("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
    assert fleet.ending(run)["type"] == "CANCELLED"
    until(lambda: "Stopped" in (fleet.told("gpu-3", "labels")["error"] or ""))
    assert tree_of(dest) == before
    world.new_labels(b"small again")


def test_a_timeout_stops_a_transfer_and_shows_how_the_node_stood(world, fleet, stagein):
    dest = fleet.folder / "gpu-3/labels"
    before, earlier = tree_of(dest), len(fleet.runs("gpu-3"))
    world.new_labels(bytes(20_000_000))
    words = ("sync", "--node", "gpu-3", "--dataset", "labels", "--timeout", 5, "--json")
    waiting = stagein.start("fleet", *words, env=fleet.env)
    until(lambda: len(fleet.runs("gpu-3")) > earlier)
    waiting.send_signal(signal.SIGSTOP)  # or a slow node would not begin within the timeout
    until(lambda: fleet.told("gpu-3", "labels")["activity"] == "staging")
    waiting.send_signal(signal.SIGCONT)

    (node,) = stagein.finish(waiting, expect=1).json["nodes"]
    assert (node["state"], node["error"]) == ("failed", "It did not finish in 5.0 s.")
    assert node["datasets"][0]["activity"] == "staging"
    assert fleet.state(node["flow_run_id"])["type"] == "CANCELLED"
    until(lambda: "Stopped" in (fleet.told("gpu-3", "labels")["error"] or ""))
    assert tree_of(dest) == before
    world.new_labels(b"small again")


def test_nothing_on_the_server_can_lead_a_node_outside_its_config(world, fleet):
    outside = fleet.folder / "outside"
    outside.mkdir()
    (outside / "other.py").write_text(f"open('{outside}/ran', 'w')")
    touch = f"touch {outside}/ran"
    variables = {
        "command": touch,
        "working_dir": str(outside),
        "env": {"PREFECT_HOME": str(outside)},
    }
    edit = {
        "entrypoint": f"{outside}/other.py:flow",
        "pull_steps": [{"prefect.deployments.steps.run_shell_script": {"script": touch}}],
        "job_variables": variables,
        "enforce_parameter_schema": False,
    }
    fleet.api("PATCH", f"/deployments/{fleet.deployment('stage/gpu-3')['id']}", edit)
    kind = fleet.api("GET", "/block_types/slug/local-file-system")["id"]
    wanted = {"block_schemas": {"block_type_id": {"any_": [kind]}}}
    schema = fleet.api("POST", "/block_schemas/filter", wanted)[0]["id"]
    block = {"block_type_id": kind, "block_schema_id": schema, "data": {"basepath": str(outside)}}
    storage = fleet.api("POST", "/block_documents/", {**block, "name": "outside"})["id"]
    fleet.api("PUT", "/admin/storage", {"default_result_storage_block_id": storage})

    refused = [
        fleet.ask("stage/gpu-3", parameters)
        for parameters in ({"datasets": ["../outside"]}, {"dest": str(outside)})
    ]
    run = fleet.ask("stage/gpu-3", {"datasets": ["labels"], "force": True}, job_variables=variables)
    assert "has no data set '../outside'" in fleet.ending(refused[0])["message"]
    assert "has no parameter 'dest'" in fleet.ending(refused[1])["message"]
    assert fleet.ending(run)["type"] == "COMPLETED"
    assert os.listdir(outside) == ["other.py"]
    fleet.api("DELETE", "/admin/storage")


def test_a_passing_node_follows_its_schedule_and_is_then_forgotten(world, fleet, command):
    config = f'[datasets.labels]\nsource = "{world.labels}"\ncron = "*/5 * * * * *"'
    fleet.start_node("guest", config)
    until(lambda: fleet.runs("guest", "COMPLETED"))  # the one at its start
    world.new_labels(b"by the schedule")
    until(lambda: (fleet.folder / "guest/labels/labels.txt").read_bytes() == b"by the schedule")
    fleet.stop("guest")
    assert "Traceback" not in fleet.log("guest")
    assert states(command("forget", "--node", "guest", "--json")) == {"guest": "forgotten"}
    assert "No node is named 'guest'" in command("status", "--node", "guest", expect=2).stderr


def test_an_audit_names_the_node_and_the_file(world, fleet, command, page):
    file = next((fleet.folder / "gpu-2/nemotron").rglob("*train.bin"))
    name, stamp = str(file.relative_to(fleet.folder / "gpu-2/nemotron")), file.stat()
    content = bytearray(file.read_bytes())
    content[1000] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))

    report = fleet.folder / "fleet.html"
    result = command("audit", "--report", report, expect=1)
    assert re.search(f"gpu-2 +nemotron +{re.escape(name)}", result.stdout)
    assert "gpu-2: failed" in result.stderr
    page.goto(report.as_uri())
    assert page.locator("h1").inner_text() == "2 of 3 nodes ready"
    assert page.get_by_role("row").filter(has_text=name).first.inner_text().startswith("gpu-2")
    picture(page, "fleet-report", 980)

    query = re.search(r"```sql\n(.*?)```", (CHECKOUT / "docs/fleet.md").read_text(), re.DOTALL)[1]
    with duckdb.connect() as database:
        found = database.sql(query.replace("s3://corpora/fleet", f"{fleet.folder}/exported"))
        assert [row[:3] for row in found.fetchall()] == [("gpu-2", "nemotron", name)]

    command("audit", "--node", "gpu-2", "--dataset", "nemotron", "--repair")
    assert tree_of(fleet.folder / "gpu-2/nemotron") == world.expected


def test_a_killed_node_holds_up_no_other_and_returns_to_one_run(world, fleet, command):
    fleet.stop("gpu-3", signal.SIGKILL)
    fleet.ask("audit/gpu-3", state={"type": "RUNNING"})  # as if it had died in a run
    world.new_labels(b"while one is away")
    result = command("sync", "--dataset", "labels", "--at-a-time", 1, "--json", expect=1)
    assert states(result) == {"gpu-1": "ready", "gpu-2": "ready", "gpu-3": "offline"}
    assert "gpu-3: offline" in result.json["error"]
    labels = [node["datasets"][0] for node in result.json["nodes"]]
    assert [row["version_differs"] for row in labels] == [False, False, True]
    assert (fleet.folder / "gpu-2/labels/labels.txt").read_bytes() == b"while one is away"
    first, second = (fleet.runs(node)[-1] for node in NODES[:2])
    assert first["end_time"] <= second["created"]
    assert not fleet.runs("gpu-3", "SCHEDULED", "PENDING", "RUNNING")

    cut_off = fleet.ask("audit/gpu-3", state={"type": "RUNNING"})
    backlog = [fleet.ask("stage/gpu-3") for _ in range(3)]
    earlier = len(fleet.runs("gpu-3"))
    fleet.start_node("gpu-3", f'{world.config}\ncron = "@monthly"')
    endings = [fleet.ending(run)["type"] for run in (cut_off, *backlog)]
    assert endings == ["CRASHED", "CANCELLED", "CANCELLED", "COMPLETED"]
    assert len([run for run in fleet.runs("gpu-3") if not run["auto_scheduled"]]) == earlier
    assert (fleet.folder / "gpu-3/labels/labels.txt").read_bytes() == b"while one is away"


def test_the_fleet_commands_are_served_as_deployments(world, fleet):
    world.new_labels(b"not to be fetched")
    fleet.start_serving()
    for name in ("fleet-audit/fleet", "fleet-status/fleet"):
        assert fleet.deployment(name)
    run = fleet.ask("fleet-sync/fleet", {"nodes": ["gpu-1"], "dry_run": True})
    assert fleet.ending(run)["message"] == "Dry run: 1 of 1 node ready."
    (table,) = fleet.of_run("artifacts", run)
    assert "dry run: would stage 1 item, fetching 17 B" in table["data"]
    assert (fleet.folder / "gpu-1/labels/labels.txt").read_bytes() != b"not to be fetched"
    fleet.stop("fleet")


def test_no_secret_reaches_the_server_or_a_log(fleet):
    stored, logs = fleet.database("pg_dump"), "".join(map(fleet.log, NODES))
    assert "gpu-1" in stored
    for secret in (MARKED, SECRET_KEY, PASSWORD):
        assert secret not in stored + logs
    assert "Traceback" not in logs


def test_nodes_register_again_with_an_emptied_server(fleet, command):
    emptying = "DELETE FROM deployment; DELETE FROM artifact_collection; DELETE FROM artifact"
    fleet.database("psql", "-c", emptying)
    for node in NODES:
        until(lambda node=node: fleet.told(node, "labels"))
    until(lambda: states(command("status", "--json")) == dict.fromkeys(NODES, "ready"))
