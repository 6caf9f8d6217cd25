"""What an operator reads on the screen, in Prefect's default UI, with a server on SQLite.

With STAGEIN_SCREENSHOTS set to a folder, pictures of these screens are written there.
"""

import contextlib
import os
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.fleet.rig import Fleet, is_ready, picture, until
from tests.fleet.sources import write_version
from tests.support import faults
from tests.support.faulty import FileServer

pytestmark = pytest.mark.timeout(900)
expect.set_options(timeout=120_000)
SMALL = {f"doc-{number:03}.txt": b"document %d" % number for number in range(600)}
CONFIG = """
[datasets.docs]
source = "docs"
cron = "0 3 * * *"
[datasets.labels]
source = "{labels}"
stall_timeout = 900
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, s3_server):
    folder = tmp_path_factory.mktemp("ui")
    write_version(folder / "docs", SMALL)
    write_version(folder / "labels", {"labels.txt": b"first"})
    with contextlib.ExitStack() as stack:
        fleet = Fleet(folder, s3_server, stack)
        fleet.env["STAGEIN_HOME"] = str(folder / "state")
        fleet.web = stack.enter_context(FileServer(folder / "labels"))
        fleet.config = CONFIG.format(labels=fleet.web.url)
        fleet.start_server(on_sqlite=True)
        for node in ("gpu-1", "gpu-2"):
            fleet.start_node(node, fleet.config)
        fleet.start_serving()
        for node in ("gpu-1", "gpu-2"):
            until(lambda node=node: fleet.told(node, "labels").get("last_run"))
            fleet.await_idle(node)
        yield fleet


class Screen:
    def __init__(self, fleet, page):
        self.fleet, self.page = fleet, page
        self.main = page.locator("main").last
        fleet.log_in(page)

    def open_deployment(self, name, more=""):
        deployment = self.fleet.deployment(name)["id"]
        self.page.goto(f"{self.fleet.url}/v2/deployments/deployment/{deployment}{more}")

    def submit(self, deployment, *switches, name=None, without=()):
        """Fills in the form, and returns the run's id."""
        self.open_deployment(deployment, "/run")
        for dataset in without:
            self.page.get_by_role("button", name=f"Remove {dataset} tag").click()
        for switch in switches:
            self.page.get_by_role("switch", name=switch).click()
        if name:
            self.page.locator("input[name=name]").fill(name)
        while True:
            with self.page.expect_response("**/create_flow_run") as made:
                self.page.get_by_role("button", name="Submit").click()
            if made.value.status != 503:  # SQLite was busy
                return made.value.json()["id"]

    def open_run(self, run, tab=None):
        self.page.goto(f"{self.fleet.url}/v2/runs/flow-run/{run}")
        if tab:
            self.page.get_by_role("tab", name=tab).click()

    def open_artifact(self, run, key):
        self.open_run(run, "Artifacts")
        self.main.get_by_role("heading", name=key, exact=True).click()

    def shows(self, *texts):
        for text in texts:
            expect(self.main).to_contain_text(text)
        return self.main.inner_text()


@pytest.fixture
def screen(fleet, page):
    return Screen(fleet, page)


@pytest.fixture
def status(stagein, fleet):
    return lambda *words, expect=None: stagein(
        "fleet", "status", *words, env=fleet.env, expect=expect
    )


def ended(fleet, run, kind="COMPLETED"):
    state = fleet.ending(run)
    assert state["type"] == kind, state["message"]
    return run


def test_a_deployment_has_its_description_and_its_next_run(screen, page):
    screen.open_deployment("stage/gpu-1")
    screen.shows("Next Run", "At 03:00 AM")
    picture(page, "fleet-schedule", 620)
    page.get_by_role("tab", name="Description").click()
    assert "deprecated" not in screen.shows("The data sets of gpu-1", "docs: synced at 0 3 * * *")


def test_a_dry_run_and_a_resync_name_the_file(fleet, screen, page):
    (fleet.folder / "gpu-1/docs/doc-417.txt").unlink()
    run = ended(fleet, screen.submit("stage/gpu-1", "dry_run", without=["labels"]))
    screen.open_run(run, "Logs")
    screen.shows("dry run of docs on gpu-1", "Completed", "doc-417.txt")
    screen.open_artifact(run, "dry-run-of-docs-on-gpu-1")
    screen.shows("nothing was changed", "1 item to stage, 599 cached", "doc-417.txt", "missing")
    picture(page, "dry-run", 700)
    assert not is_ready(fleet.folder / "gpu-1/docs")

    run = ended(fleet, screen.submit("stage/gpu-1", name="restore 417", without=["labels"]))
    screen.open_run(run, "Logs")
    log = screen.shows("restore 417", "Fetching doc-417.txt: missing", "1 staged, 599 cached")
    assert "Finished in state Cached" not in log
    picture(page, "fleet-run", 900)
    page.get_by_role("tab", name="Task Runs").click()
    expect(screen.main.get_by_text("pull doc-417.txt", exact=True)).to_be_visible()
    screen.open_artifact(run, "stage-docs-on-gpu-1")
    screen.shows("Ready", "doc-417.txt", "missing")
    picture(page, "sync-summary", 700)


def test_an_audit_names_the_file_and_a_fleet_repair_does_too(fleet, screen, page):
    file = fleet.folder / "gpu-2/docs/doc-005.txt"
    stamp = file.stat()
    file.write_bytes(file.read_bytes().upper())
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))

    run = ended(fleet, screen.submit("audit/gpu-2"), "FAILED")
    screen.open_run(run, "Logs")
    screen.shows("doc-005.txt: content changed", "`repair` switched on")
    page.get_by_role("tab", name="Artifacts").click()
    screen.shows("audit-docs-on-gpu-2", "audit-labels-on-gpu-2")
    assert len(fleet.of_run("artifacts", run)) == 2
    picture(page, "audit-artifacts", 800)
    screen.open_artifact(run, "audit-docs-on-gpu-2")
    report = screen.shows("Damaged: 1 problem", "doc-005.txt", " UTC")
    assert not re.search(r"\[object|\b\d{10}\b", report)
    picture(page, "audit-artifact", 900)

    run = ended(fleet, screen.submit("fleet-audit/fleet", "repair"))
    screen.open_artifact(run, "stagein-fleet")
    screen.shows("2 of 2 nodes ready", "repaired doc-005.txt")
    picture(page, "fleet-artifact", 900)
    page.get_by_role("link", name="The run on gpu-2").click()
    screen.shows("repair docs, labels on gpu-2")


def test_pause_stops_the_transfer_and_a_busy_node_goes_on_looking(fleet, screen, page, status):
    dest, content = fleet.folder / "gpu-1/labels", os.urandom(12 << 20)
    stall = faults.stall().after

    def stall_the_second_piece(request, reply):
        if request.headers.get("range", "").startswith(f"bytes={8 << 20}-"):
            stall(request, reply)

    fleet.web.script.add(faults.Fault(stall_the_second_piece), "labels.txt", times=2)
    write_version(fleet.folder / "labels", {"labels.txt": content})
    run = fleet.ask("stage/gpu-1", {"datasets": ["labels"]})
    until(lambda: fleet.told("gpu-1", "labels")["activity"] == "staging")

    missing = fleet.folder / "gpu-1/docs/doc-001.txt"
    missing.rename(fleet.folder / "aside")
    until(lambda: fleet.told("gpu-1", "docs")["state"] == "not ready")
    assert fleet.told("gpu-1", "labels")["activity"] == "staging"
    assert re.search(r"gpu-1 +not ready +docs +not ready +\w+ +[\d-]+ [\d:]+ UTC", status().stdout)
    (fleet.folder / "aside").rename(missing)

    screen.open_run(run)
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name="Pause").click()
    until(lambda: any(log.stat().st_size for log in dest.glob(".stagein/work/*/pieces")))
    page.get_by_role("button", name="Pause Flow Run").click()
    screen.shows("Suspended")
    until(lambda: fleet.told("gpu-1", "labels")["last_run"] == "paused in the UI")
    until(lambda: not (dest / ".stagein/owner").exists())
    assert fleet.state(run)["name"] == "Suspended"
    assert (dest / "labels.txt").read_bytes() == b"first"

    fleet.stop("gpu-1")  # a pause outlives a restart
    fleet.start_node("gpu-1", fleet.config)
    until(lambda: "docs: 0 staged" in fleet.log("gpu-1").rpartition("has stopped")[2])
    fleet.await_idle("gpu-1")
    assert (dest / "labels.txt").read_bytes() == b"first"
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name="Resume").click()
    page.get_by_role("button", name="Resume", exact=True).click()
    assert fleet.ending(run)["message"] == "labels: 1 staged, 0 cached, 4.2 MB fetched"
    assert (dest / "labels.txt").read_bytes() == content
    assert "Traceback" not in fleet.log("gpu-1")


def test_a_failed_sync_stays_until_one_succeeds(fleet, status, page):
    def ask(deployment, kind, **parameters):
        ended(fleet, run := fleet.ask(deployment, {"datasets": ["labels"], **parameters}), kind)
        until(lambda: fleet.told("gpu-2", "labels")["last_run_id"] == run)

    write_version(fleet.folder / "labels", {"labels.txt": b"third"})
    (fleet.folder / "labels/labels.txt").write_bytes(b"wrong")
    ask("stage/gpu-2", "FAILED")
    ask("stage/gpu-2", "COMPLETED", dry_run=True)
    ask("audit/gpu-2", "COMPLETED")
    shown = status("--node", "gpu-2", "--report", fleet.folder / "fleet.html", expect=1).stdout
    assert re.search("Syncs have failed since .* UTC: labels.txt has sha256", shown)
    page.goto((fleet.folder / "fleet.html").as_uri())
    expect(page.locator("header.bad")).to_contain_text("Failed: gpu-2")

    (fleet.folder / "labels/labels.txt").write_bytes(b"third")
    ask("stage/gpu-2", "COMPLETED")
    status("--report", fleet.folder / "fleet.html", expect=0)
    page.reload()
    expect(page.locator("header.warn")).to_contain_text("Versions of labels differ")


def test_a_fleet_run_has_lists_and_says_its_cause_in_one_line(fleet, screen, page, status):
    screen.open_deployment("fleet-sync/fleet", "/run")
    screen.shows("Which nodes", "Show what would be fetched")
    page.get_by_role("button", name="Select nodes").click()
    expect(page.get_by_role("option", name="gpu-2")).to_be_visible()
    picture(page, "fleet-sync-form", 900)

    (fleet.folder / "gpu-1/docs/doc-002.txt").unlink()
    dry = fleet.ask("fleet-sync/fleet", {"nodes": ["gpu-1"], "datasets": ["docs"], "dry_run": True})
    screen.open_run(ended(fleet, dry), "Logs")
    screen.shows("fleet dry run of docs on gpu-1", "would replace doc-002.txt: missing")

    fleet.stop("gpu-2", signal.SIGKILL)
    mistyped = ended(fleet, fleet.ask("fleet-status/fleet", {"nodes": ["gpu-22"]}), "FAILED")
    until(lambda: "offline" in status().stdout)
    offline = ended(fleet, fleet.ask("fleet-sync/fleet", {"nodes": ["gpu-2"]}), "FAILED")
    for run, cause in (
        (mistyped, "No node is named 'gpu-22'. Did you mean gpu-2?"),
        (offline, "gpu-2: offline (The server has not heard from it for"),
    ):
        assert "\n" not in fleet.state(run)["message"]
        screen.open_run(run, "Logs")
        log = screen.shows(cause, "Finished in state")
        assert not re.search("Traceback|unexpected exception", log)
    picture(page, "fleet-offline", 900)

    # The artifact of a node that has stopped.
    page.goto(f"{fleet.url}/v2/artifacts")
    screen.main.get_by_text(re.compile("^stagein-node-gpu-2-")).first.click()
    expect(screen.main).to_contain_text(re.compile(r"gpu-2 was ready as of [\d-]+ [\d:]+ UTC"))
    (artifact,) = fleet.api(
        "POST", "/artifacts/filter", {"artifacts": {"key": {"like_": "stagein-node-gpu-2-"}}}
    )
    page.goto(f"{fleet.url}/v2/artifacts/artifact/{artifact['id']}")
    assert "[stagein]" not in screen.shows("Looked at", "was ready as of")
    picture(page, "node-artifact", 700)
