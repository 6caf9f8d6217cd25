"""A destination whose records fill many sections: as entries, and as the members of a tarball."""

import os
from unittest import mock

import pytest

import stagein as package
from stagein import spool
from stagein.auditing import overview
from stagein.destination import sections, suspects
from stagein.destination.layout import Destination
from stagein.destination.readiness import LEFT_OVER, MODIFIED, is_as_recorded, record_problems
from stagein.destination.receipt import read_receipt, stream_records, write_marks
from tests.staging.formats.leftovers import leave_over
from tests.support.handmade import Handmade

COUNT = 2500
ODD_NAME = os.fsdecode(b'm/caf\xe9\n["')


@pytest.fixture
def many(source, stage):
    with mock.patch.object(Handmade, "save"):
        for number in range(200):
            source.file(f"e/{number}", b"%d" % number)
    members = {f"m/{number}": b"%d" % number for number in range(COUNT)}
    source.tar("m.tar", {"m": None, **members, ODD_NAME: b"odd", "m/link": "0", "m/empty": None})
    stage()


@pytest.fixture(params=["here", "in children", "when no child starts"])
def small_sections(request, monkeypatch):
    monkeypatch.setattr(sections, "SECTION_BYTES", 3000)
    if request.param != "here":
        monkeypatch.setattr(suspects, "_BYTES_WORTH_A_PROCESS", 1)
    if request.param == "when no child starts":
        monkeypatch.setattr("sys.executable", "/nowhere")


def as_recorded(dest):
    destination = Destination.at(dest)
    return is_as_recorded(destination, read_receipt(destination))


def test_check_finds_each_kind_of_change_in_any_section(many, small_sections, dest):
    assert package.check(dest)
    assert as_recorded(dest)
    (dest / "e/0").unlink()
    os.utime(dest / "e/199", ns=(1, 1))
    (dest / "m/1500").write_bytes(b"longer")
    (dest / ODD_NAME).unlink()
    (dest / "m/link").unlink()
    (dest / "m/link").symlink_to("1")
    (dest / "m/empty").rmdir()
    (dest / "m/empty").touch()
    assert dict(package.check(dest).problems) == {
        "e/0": "missing",
        "e/199": MODIFIED,
        "m/1500": "6 bytes, not 4",
        ODD_NAME: "missing",
        "m/link": "links to 1, not to 0",
        "m/empty": "no longer a folder",
    }
    assert not as_recorded(dest)


def test_a_record_keeps_its_role_across_sections(many, small_sections, dest):
    leave_over(dest, "m.tar")
    (dest / "m/2400").unlink()
    found = package.check(dest)
    assert found
    assert not as_recorded(dest)
    assert len(found.leftovers) == COUNT + 1
    assert {why for _, why in package.check(dest, exact=True).problems} == {LEFT_OVER}


def test_one_long_record_is_looked_at_alone(many, small_sections, dest):
    destination = Destination.at(dest)
    records = stream_records(destination, read_receipt(destination))
    [tarball] = (record for record in records if record.header.item == "m.tar")
    for path in ("e/199", "m/0", "m/2499", ".stagein/catalog/files.pq"):
        (dest / path).unlink()
    expected = [("m/0", "missing"), ("m/2499", "missing")]
    assert list(record_problems(tarball.with_role("spare"), {})) == expected


def test_a_mark_fails_a_file_that_looks_right(many, small_sections, dest):
    write_marks(Destination.at(dest), {"m/2000": "content changed"})
    assert package.check(dest).problems == [("m/2000", "content changed")]
    assert not as_recorded(dest)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'[["e/150"', b'[\0\0e/150"'), (b']]\n["e/151"', b']] ["e/151"'), (b'"m/7",', b'"m",7,')],
)
def test_damaged_records_are_not_taken_for_ready(many, small_sections, dest, old, new):
    file = Destination.at(dest).records
    file.write_bytes(file.read_bytes().replace(old, new))
    [problem] = package.check(dest).problems
    assert "records is damaged" in problem.problem


def test_an_audit_finds_and_mends_damage_among_them(many, dest, monkeypatch):
    monkeypatch.setattr(spool, "MOST_IN_MEMORY", 7)
    (dest / "e/7").write_bytes(b"8")
    (dest / "m/2499").unlink()
    (dest / "m/mine").touch()
    found = package.audit(dest, no_prefect=True, repair=True)
    assert found.ok
    assert [each.path for each in found.repaired] == ["e/7", "m/2499"]
    assert found.foreign == ["m/mine"]
    assert {group.name: group.files for group in found.groups} == {"e": 200, "m": COUNT + 2}
    assert package.check(dest)


def test_a_folder_for_each_file_gives_no_group_for_each(source, stage, dest, monkeypatch):
    monkeypatch.setattr(overview, "MOST_GROUPS", 2)
    source.tar("m.tar", {f"train/{number}/x": b"x" for number in range(9)})
    stage()
    groups = package.audit(dest, no_prefect=True).groups
    assert [group[:2] for group in groups] == [("(all others)", 7), ("train/0", 1), ("train/1", 1)]


def test_a_removal_leaves_no_folder_whatever_the_order_of_the_files(source, stage, dest):
    source.tar("m.tar", dict.fromkeys(["a/b/c/1", "d/2", "a/e/3", "a/b/4", "ab/5", "a/6"], b"x"))
    stage()
    assert package.remove(dest, dry_run=True).left == {}
    assert package.remove(dest).files == 6
    assert not dest.exists()
