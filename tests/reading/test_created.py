"""Which of two manifests is the older, in the spellings that ordinary tools print."""

import json

import pytest

from stagein.manifests.created import is_older, is_unclear, normalise
from tests.support.handmade import Handmade

# Each is 2026-09-08 11:10:37 UTC.
SPELLINGS = {
    "date +%s": "1788865837",
    "time.time()": "1788865837.25",
    "Date.now()": "1788865837250",
    "date": "Tue Sep  8 13:10:37 CEST 2026",
    "date, in en_US": "Tue 08 Sep 2026 04:10:37 AM PDT",
    "date -R": "Tue, 08 Sep 2026 13:10:37 +0200",
    "date +%Y%m%d%H%M%S": "20260908111037",
    "date +%Y%m%d_%H%M%S": "20260908_111037",
    "git log": "Tue Sep 8 13:10:37 2026 +0200",
    "ctime": "Tue Sep  8 11:10:37 2026",
    "HTTP": "Tue, 08 Sep 2026 11:10:37 GMT",
    "systemd": "Tue 2026-09-08 13:10:37 CEST",
    "Go": "2026-09-08 13:10:37.123456789 +0200 CEST",
    "JavaScript": "Tue Sep 08 2026 13:10:37 GMT+0200 (Central European Summer Time)",
    "PowerShell": "Tuesday, September 8, 2026 11:10:37 AM",
    "a spreadsheet": "8 Sep 2026 11:10:37",
    "ISO": "2026-09-08T13:10:37+02:00",
}


@pytest.mark.parametrize("written", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_is_read_to_the_second(written):
    created = normalise(written)
    assert not is_unclear(created)
    assert is_older("2026-09-08 11:10:36", than=created)
    assert is_older(created, than="2026-09-08 11:10:38")


@pytest.mark.parametrize("written", ["1788865837", "Tue Sep  8 11:10:37 2026", "20260908111037"])
def test_a_spelling_that_receipts_hold_as_it_was_written_stays_so(written):
    assert normalise(written) == written


@pytest.fixture
def update(stagein, tmp_path):
    """Stages one manifest, then another with other data. Returns the second run."""

    def run(staged, new, *flags, expect=0):
        (tmp_path / "source").mkdir(exist_ok=True)
        for created, code, more in ((staged, 0, ["--allow-older"]), (new, expect, flags)):
            source = Handmade(tmp_path / "source", created).file("a", json.dumps(created).encode())
            command = ["sync", source.folder, tmp_path / "dest", "--no-prefect", *more]
            result = stagein(*command, expect=code)
        return result

    return run


@pytest.mark.parametrize(
    ("staged", "new"),
    [(1790000000, 1700000000), ("2026-09-18", "Tue Sep  8 11:10:37 UTC 2026")],
)
@pytest.mark.slow
def test_an_older_manifest_is_refused(update, tmp_path, staged, new):
    assert "older than the staged one" in update(staged, new, expect=2).stderr
    assert json.loads((tmp_path / "dest/a").read_text()) == staged
    assert "Cannot tell" not in update(new, staged).stderr


@pytest.mark.parametrize(
    ("staged", "new"),
    [("1234568", "1234567"), ("2026-09-18", "e4d07091a466"), ("01/02/2026", "02/01/2026")],
)
@pytest.mark.slow
def test_two_that_cannot_be_ordered_get_one_warning(update, staged, new):
    assert update(staged, new).stderr.count("Cannot tell whether") == 1


@pytest.mark.parametrize(
    "written", ["18/09/2026 11:10:37", "9/18/2026 11:10:37", "18.09.2026 11:10"]
)
def test_a_day_over_12_tells_day_from_month(written):
    assert not is_unclear(written)
    assert is_older("2026-09-18 11:09:00", than=written)
    assert is_older(written, than="2026-09-18 11:11:00")


@pytest.mark.parametrize("written", ["v2", "41", "1.2.3", "yesterday", "9" * 99, "0001-01-01+1400"])
def test_other_text_is_never_taken_for_a_date(written):
    assert is_unclear(written)


def test_a_date_that_is_older_whichever_is_its_month_is_older():
    assert is_older("02/01/2026", than="03/01/2026")
    assert not is_older("02/01/2026", than="01/02/2026")
    assert not is_older("01/02/2026", than="02/01/2026")


@pytest.mark.slow
def test_an_idle_sync_and_two_commits_load_no_date_parser(update):
    for staged, new in (("1790000000", "1790000000"), ("e4d07091a466", "0a1b2c3d4e5f")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPROFILEIMPORTTIME", "1")
            log = update(staged, new).stderr
        assert "stagein.manifests.created" in log
        assert "dateparser" not in log
        assert "Cannot tell" not in log
