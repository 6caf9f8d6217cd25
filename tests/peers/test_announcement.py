"""A share reads a run's announcement in runs, however many items it names."""

import pytest

from stagein.destination.layout import Destination
from stagein.peers import known
from stagein.peers.offer import Announcement, announcement_file, announcing


@pytest.mark.parametrize("count", [0, 1, 50])
def test_it_is_read_whole_or_not_at_all(tmp_path, monkeypatch, count):
    monkeypatch.setattr(known, "_ANNOUNCED_AT_ONCE", 23)
    destination, identities = Destination(tmp_path), [f"{n:032x}" for n in range(count)]
    destination.work.mkdir(parents=True)
    with announcing(destination, Announcement('a, ["b', identities)):
        version, read = known.KnownRecords(destination).announcement()
        assert (version, sorted(read)) == ('a, ["b', identities)
        file = announcement_file(destination)
        file.write_bytes(file.read_bytes()[:-1])
        with pytest.raises(ValueError, match="being written"):
            known.KnownRecords(destination).announcement()
