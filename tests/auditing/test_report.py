"""The report in a real browser and a real Markdown renderer, and the history in DuckDB."""

import json
import re
import shutil
from dataclasses import replace

import duckdb
import pytest
from markdown_it import MarkdownIt

from stagein.auditing import last_audit, render_html, render_json, render_markdown
from stagein.auditing.result import Group
from stagein.destination.layout import Destination
from tests.auditing.helpers import flip, stage, tarball, write_source
from tests.support.browser import assert_reads_well, browser_page
from tests.support.make_shards import make_shards
from tests.support.trees import CHECKOUT

pytestmark = pytest.mark.slow

# Each name, and how it is shown.
AWKWARD = {
    name: name
    for name in (
        "<img src=x onerror=document.title=1>",
        '"><script>document.title=1<',
        "a|b `c` ``d **e** &amp; {{ 7*7 }}",
        "[click](www.example.org) ![x](y)",
        "`",
    )
} | {
    "two\n# lines": "two\\n# lines",
    "caf\udce9": "caf\\xe9",
    "gnp.\u202eexe": "gnp.\\u202eexe",
}


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """The names are those of damaged files, of groups and of foreign files, and are a node's."""
    folder = tmp_path_factory.mktemp("awkward")
    members = {f"{name}/f": b"data" for name in [*AWKWARD, "slash\\|<b>bar"]}
    source = write_source(folder / "source", {"<i>[x](y)|.tar": tarball(members)})
    staged = stage(source, folder / "dest")
    for name in members:
        flip(staged.dest / name)
        (staged.dest / f"{name}.foreign").touch()
    return staged.audit(node="<b>node</b>")


@pytest.mark.parametrize("form", ["html", "markdown"])
def test_names_stay_text(page, awkward, form):
    markdown = MarkdownIt("commonmark").enable("table")
    html = render_html(awkward) if form == "html" else markdown.render(render_markdown(awkward))
    page.set_content(html)
    assert page.locator("img, script, a, b, i, em").count() == 0
    assert page.locator("h1").all_inner_texts() == ["Damaged: 9 problems"]
    shown = set(page.locator("code").all_text_contents())
    for name in AWKWARD.values():
        assert {name, f"{name}/f", f"{name}/f.foreign"} <= shown
    assert "<b>node</b>" in shown
    assert page.get_by_text("Fetch 4 B of <i>[x](y)|.tar.").count() == 9


@pytest.mark.parametrize("width", [360, 1280])
def test_it_fits_the_screen_with_long_paths(page, awkward, width, tmp_path):
    long = awkward.problems[0]._replace(path="/".join(["a-long-folder-name"] * 12))
    result = replace(awkward, problems=[long, *awkward.problems[:2]])
    (tmp_path / "audit.html").write_text(render_html(result))
    assert_reads_well(page, tmp_path / "audit.html", width)


def test_names_are_valid_unicode_in_json(awkward):
    report = json.loads(render_json(awkward))
    json.dumps(report, ensure_ascii=False).encode()
    assert {"two\n# lines/f", "caf\\xe9/f"} <= {found["path"] for found in report["problems"]}


def test_the_page_leads_with_the_verdict_and_needs_nothing_else(page, staged, tmp_path):
    flip(staged.dest / "plain/d.bin")
    staged.audit()
    staged.repair()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    (tmp_path / "report.html").write_bytes((staged.dest / ".stagein/report-html").read_bytes())
    url = (tmp_path / "report.html").as_uri()
    page.goto(url)
    text = page.locator("body").inner_text()
    assert requests == [url]
    assert text.startswith("Repaired")
    for said in ("packer", "2026-01-01", str(staged.source), "discarded", "1 problem"):
        assert said in text
    widths = {bar.bounding_box()["width"] for bar in page.locator(".bar").all()}
    assert len(widths) > 2


def test_data_without_hashes_is_not_said_to_be_proven_by_hash(tmp_path):
    source = make_shards("webdataset", tmp_path / "generated", megabytes=0.3).source
    result = stage(source, tmp_path / "dest").audit(sha256=True)
    assert {proof.basis for proof in result.proofs} == {"count", "generated"}
    assert "sample count only" in render_html(result)


def test_a_hundred_thousand_problems_make_a_small_report(awkward):
    problems = [awkward.problems[0]._replace(path=f"file-{n}") for n in range(100_000)]
    groups = [Group(f"group-{n}", 1, 1, 1) for n in range(100_000)]
    result = replace(awkward, problems=problems, groups=groups)
    for report in (render_html(result), render_markdown(result)):
        assert len(report) < 100_000
        assert "99,900 more" in report
    assert len(json.loads(render_json(result))["problems"]) == 100_000


def test_the_manuals_query_finds_the_damage_among_many_nodes_audits(staged, tmp_path, monkeypatch):
    other = stage(staged.source, tmp_path / "other")
    flip(staged.dest / "tree/deep/b.bin")
    staged.audit(node="gpu-1")
    staged.audit(node="gpu-1", repair=True)
    flip(other.dest / "plain/d.bin")
    other.audit(node="gpu-2")
    for node in (staged, other):
        shutil.copytree(node.dest / ".stagein/audits", tmp_path / "audits", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    [query] = re.findall("```sql\n(.*?)```", (CHECKOUT / "docs/audit.md").read_text(), re.DOTALL)
    assert duckdb.sql(query).fetchall() == [("gpu-2", "plain/d.bin", "content changed")]
    latest = last_audit(Destination.at(other.dest))
    assert (latest.node, latest.ok, latest.damaged) == ("gpu-2", False, ["plain/d.bin"])
