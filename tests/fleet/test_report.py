import base64
import json
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from stagein.fleet.overview import NodeReport, Overview
from stagein.fleet.report import as_markdown, as_text, node_artifact, write_html
from stagein.fleet.status import DatasetStatus, from_artifact
from tests.support.browser import assert_reads_well, browser_page
from tests.support.environment import NOTHING_LISTENS

pytestmark = pytest.mark.slow

NAME = "<img src=x>|[a](b)"


def node(name, state, version, published_at=0, **more):
    status = DatasetStatus(
        "data", "ready", version, files=1, size=1, published_at=published_at, **more
    )
    return NodeReport(name, state, None, 0, None, [status])


def test_the_version_that_fewer_hold_stands_out_and_of_a_tie_the_older():
    old, new = node("a", "ready", "old"), node("b", "ready", "new", 1)
    for nodes, odd in (([old, new], "old"), ([old, new, node("c", "ready", "old")], "new")):
        text = as_text(Overview("status", 0, nodes))
        assert text.count("DIFFERS") == text.count(f"{odd} DIFFERS") == 1
        assert "Versions of data differ" in text


def test_a_files_name_stays_text(tmp_path):
    problems = [{"path": NAME, "problem": "missing"}]
    nodes = [node("a", "ready", "v1"), node("b", "failed", "v2", problems=problems)]
    overview = Overview("audit", 0, nodes)
    write_html(overview, tmp_path / "fleet.html")
    with browser_page() as page:
        page.goto((tmp_path / "fleet.html").as_uri())
        assert f"{NAME}: missing" in page.inner_text("body")
        assert page.locator("img").count() == 0
        assert page.locator("mark").all_inner_texts() == ["v2 differs"] * 2
        page.set_content(MarkdownIt().enable("table").render(as_markdown(overview)))
        assert f"b\tdata\t{NAME}: missing" in page.inner_text("body")
        assert page.locator("img, a").count() == 0


@pytest.mark.parametrize(
    ("error", "shown"),
    [("data: Disk full.", []), ("It did not finish in 30 s.", ["It did not finish in 30 s."])],
)
def test_a_runs_error_is_shown_unless_a_data_set_says_the_same(error, shown):
    report = replace(node("a", "failed", "v1", error="Disk full."), error=error)
    findings = [text for _, _, text in Overview("sync", 0, [report]).findings()]
    assert findings == [*shown, "Last run: Disk full."]


def test_only_a_table_of_this_format_is_read():
    statuses = [DatasetStatus("data", "ready")]
    assert from_artifact(node_artifact("a", statuses)[1]) == statuses
    for rows in (None, "text", [1], [{"format": 2, "dataset": "data"}], [{"format": 1}]):
        hidden = base64.urlsafe_b64encode(json.dumps(rows).encode()).decode()
        assert from_artifact(rows) == from_artifact(f'[stagein]: # "{hidden}"') == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["status", "--repair"], "--repair is an option of `stagein fleet audit` only"),
        (["sync", "--at-a-time", "0"], "--at-a-time must be 1 or more"),
        (["status", "--report", "no/such/folder.html"], "Cannot write no/such/folder.html"),
        (["status", "--report", f"{__file__}/fleet.html"], "in a writable folder"),
        (["forget"], "--node NAME"),
        (["status"], "Set PREFECT_API_URL"),
    ],
)
def test_bad_arguments_exit_2(stagein, words, said):
    assert said in stagein("fleet", *words, "--json", expect=2).json["error"]


def test_a_server_out_of_reach_exits_3(stagein):
    env = {"PREFECT_API_URL": f"{NOTHING_LISTENS}/api"}
    assert "out of reach" in stagein("fleet", "sync", env=env, expect=3).stderr


@pytest.mark.parametrize("width", [360, 1280])
def test_a_large_fleet_fits_the_screen_with_the_troubled_first(width, page, tmp_path):
    fine = node("", "ready", "3f9c2a7b1d04", checked_at=1798268745).datasets[0]
    statuses = [replace(fine, dataset=f"nemotron-cc-v2-part-{number}") for number in range(10)]
    nodes = [
        NodeReport(f"gpu-{number:03}", "ready", None, 0, None, statuses) for number in range(200)
    ]
    lost = [{"path": "/".join(["a-long-folder-name"] * 12), "problem": "missing"}]
    damaged = replace(statuses[9], state="not ready", problems=lost, problem_count=1)
    nodes[150] = replace(nodes[150], state="not ready", datasets=[*statuses[:9], damaged])
    write_html(Overview("status", 1798268745, nodes), tmp_path / "fleet.html")

    assert_reads_well(page, tmp_path / "fleet.html", width)
    assert page.locator(".cards tbody tr").first.inner_text().startswith("gpu-150")
