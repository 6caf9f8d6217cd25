"""Which part a destination holds, what is left over beside it, and what a job is told."""

import json

import pytest

import stagein as package
from stagein.destination.part import Part, parse_split
from stagein.fleet.config import Dataset
from stagein.fleet.overview import NodeReport, Overview
from stagein.fleet.report import as_text
from stagein.fleet.status import read_status
from stagein.staging.job import Job
from tests.staging.formats.leftovers import leave_over
from tests.support.make_shards import tar_of
from tests.support.trees import tree_of


@pytest.fixture
def stage(source, dest):
    return lambda to=dest, **options: package.sync(source.folder, to, no_prefect=True, **options)


def shard(key):
    return tar_of([(f"{key}-{n}.{field}", b"x") for n in range(3) for field in ("txt", "cls")])


@pytest.mark.parametrize(
    ("text", "error"),
    [
        *((text, "is not I/N") for text in ("", "1", "/4", "-1/4", "1:4", "$RANK/4", "1/2/3")),
        ("0/0", "N must be 1 or more"),
        ("4/4", "counted from 0, so the last is 3/4"),
    ],
)
def test_a_split_that_cannot_be_meant(text, error):
    with pytest.raises(package.UsageError, match=error):
        parse_split(text)


@pytest.mark.parametrize(
    ("staged", "asked", "covers"),
    [
        ({}, {"only": "a", "exclude": "b"}, True),
        ({}, {"split": "0/2"}, False),
        ({"split": "0/1"}, {}, True),
        ({"split": "1/2"}, {"split": " 01/2", "only": "a"}, True),
        ({"split": "1/2"}, {"split": "1/3"}, False),
        ({"exclude": "b"}, {"exclude": ["c", "./b/"]}, True),
        ({"exclude": "b"}, {"only": "a"}, False),
        ({"only": "train"}, {"only": "train/0[0-3]*"}, True),
        ({"only": "train"}, {"only": "train*"}, False),
        ({"only": "*a*"}, {"only": "[ab]"}, False),
        ({"only": "?"}, {"only": "*"}, False),
    ],
)
def test_which_part_serves_which_job(staged, asked, covers):
    assert Part.of(**staged).covers(Part.of(**asked)) == covers


@pytest.mark.slow
def test_check_and_hold_know_their_share(stagein, stage, source, dest):
    source.file("0.tar", shard(0)).file("1.tar", shard(1)).file("notes", b"n")
    stage(split="1/2", exclude="notes")
    flags = ["--split", "1/2", "--exclude", "notes"]
    assert "--exclude 'notes' --split 1/2" in stagein("check", dest, *flags).stdout
    found = stagein("check", dest, "--json", expect=1).json
    assert (found["split"], found["exclude"]) == ("1/2", ["notes"])
    stagein("hold", dest, *flags, "--", "true")
    other = stagein("hold", dest, *flags, "--split", "0/2", "--wait", 0, "--", "true", expect=1)
    assert "holds share 1/2, not share 0/2" in other.stderr
    assert (
        "counted from 0" in stagein("hold", dest, "--split", "2/2", "--", "true", expect=2).stderr
    )
    assert not package.check(dest, split="1/2")
    with package.hold(dest, split="1/2", exclude="notes", wait=0) as data:
        assert data.split == "1/2"


@pytest.mark.slow
def test_a_job_holds_several_data_sets_and_is_told_their_versions(
    stagein, stage, source, dest, tmp_path
):
    other = tmp_path / "other set"
    source.file("a", b"1")
    one = stage().version
    source.file("a", b"2")
    two = stage(other).version
    source.file("a", b"3")
    script = (
        'for to; do "$0" sync "$SOURCE" "$to" --no-prefect >&2; echo $?; done;'
        "printenv STAGEIN_DATA_VERSION STAGEIN_DATA_PATH"
    )
    job = ["--", "sh", "-c", script, stagein.program, dest, other]
    expected = ["--expect", one, "--expect", two]
    ran = stagein("hold", dest, other, *expected, *job, env={"SOURCE": source.folder})
    assert ran.stdout.splitlines() == ["1", "1", f"{one} {two}", f"{dest}:{other}"]
    swapped = stagein("hold", other, dest, *expected, "--wait", 0, "--", "true", expect=1)
    assert f"{other} is not ready" in swapped.stderr
    few = stagein("hold", dest, other, "--expect", one, "--", "true", expect=2)
    assert "one --expect for each" in few.stderr


@pytest.mark.slow
def test_leftovers_of_format_1_are_reported_and_fail_only_an_exact_check(
    stagein, stage, source, dest
):
    source.file("0.tar", shard(0)).file("1.tar", shard(1)).file("2.tar", shard(2))
    stage()
    source.drop("1.tar").drop("2.tar")
    leave_over(dest, "1.tar", "2.tar")
    (dest / "2.tar").unlink()
    (dest / "mine").touch()
    assert "1 file left over" in stagein("check", dest).stdout
    exact = stagein("check", dest, "--exact", "--json", expect=1).json
    assert [found["path"] for found in exact["problems"]] == exact["leftovers"] == ["1.tar"]
    refused = stagein("hold", dest, "--exact", "--", "true", expect=1)
    assert "stagein sync" in refused.stderr
    patient = stagein("hold", dest, "--exact", "--wait", 0.1, "--", "true", expect=1)
    assert "Waiting for" in patient.stderr
    assert "1 file left over" in stagein("audit", dest, "--no-prefect").stdout
    report = json.loads((dest / ".stagein/report-json").read_text())
    assert (report["leftovers"], report["foreign"]) == (["1.tar"], ["mine"])
    assert "Leftovers" in (dest / ".stagein/report-html").read_text()
    assert stage().left_over == 1
    assert package.check(dest, exact=True)


@pytest.mark.slow
def test_a_warning_of_sync_is_shown_in_later_audits(stagein, stage, source, dest):
    source.file("0.tar", shard("same")).file("1.tar", shard("same"))
    [warning] = stage().receipt.warnings
    assert "duplicate key" in warning
    assert warning in stagein("audit", dest, "--no-prefect").stdout
    assert package.audit(dest, no_prefect=True).warnings == [warning]
    assert "duplicate key" in (dest / ".stagein/report-md").read_text()


@pytest.mark.parametrize("part", [{"only": "a"}, {"exclude": ["b", "c"]}])
def test_a_sync_of_a_part_leaves_a_whole_destination_whole(stage, source, dest, part):
    source.file("a", b"a1").file("b", b"b1").file("c", b"c1")
    old, tree = stage().version, source.expected
    with package.hold(dest):
        assert stage(**part, prune=True).version == old
    assert stage(**part, force=True).bytes_fetched == 2
    assert package.check(dest, expect=old)

    source.file("b", b"b2").drop("c")
    assert stage(**part, prune=True).bytes_fetched == 0
    source.file("a", b"a2")
    for run in (lambda: stage(**part), lambda: package.plan(source.folder, dest, **part)):
        with pytest.raises(package.UsageError, match=r"would mix two versions.*\n  b$"):
            run()
    assert package.check(dest, expect=old)
    assert tree_of(dest) == tree

    stage(prune=True)
    source.file("a", b"a3")  # the part is all that has changed
    assert stage(**part).version == stage(dest.with_name("fresh")).version
    assert package.check(dest)

    stage(**part, replace=True)
    assert not package.check(dest)
    assert package.check(dest, **part)


def test_fleet_status_reports_leftovers_and_compares_versions_within_a_share(stage, source, dest):
    def node(name, split, *left):
        job = Job.from_keywords(source.folder, dest / name, split=split)
        stage(dest / name, split=split)
        leave_over(dest / name, *left)
        return NodeReport(name, "ready", None, 0, None, [read_status(Dataset("set", job))])

    source.file("0.tar", shard(0)).file("1.tar", shard(1)).file("dropped", b"d")
    outdated = node("outdated", "0/2")
    source.drop("dropped")
    nodes = [node("untidy", "0/2", "0.tar", "1.tar"), node("tidy", "0/2"), node("other", "1/2")]
    assert all(one.datasets[0].ready for one in nodes)
    text = as_text(Overview("status", 0, nodes))
    assert "set has leftovers on untidy;" in text
    assert "differ" not in text.lower()
    overview = Overview("status", 0, [*nodes, outdated])
    assert [one.node for one, status in overview.cells() if overview.differs(status)] == [
        "outdated"
    ]
