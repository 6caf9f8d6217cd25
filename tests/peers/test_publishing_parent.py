"""A child is behind its parent, so its requests meet every moment of the parent's publish."""

import os

import pytest

from stagein.destination import journal
from stagein.destination.layout import Destination
from stagein.destination.work import finished_records
from stagein.peers.holdings import Holdings
from stagein.peers.protocol import Lacking, NotYet, Span
from tests.peers.conftest import stage
from tests.support.handmade import MIB, noise

TAIL = noise(20 * MIB)[16 * MIB :]


def answers(holdings, identities):
    def piece():
        with (extent := holdings.file_piece(identities["big.bin"], 2)).file:
            return os.pread(extent.file.fileno(), extent.length, extent.offset) == TAIL

    def span():
        return holdings.spans([Span(identities["tree.tar"], "tree/b", 0, 3)]).endswith(b"bee")

    def listing():
        return b"tree/b" in b"".join(holdings.listing(identities["tree.tar"]))

    for is_right in (piece, span, listing):
        try:
            yield "right" if is_right() else "wrong"
        except (NotYet, Lacking) as refusal:
            yield type(refusal).__name__


def identities_in(destination):
    return {record.header.item: record.header.identity for record in finished_records(destination)}


@pytest.mark.parametrize("has_served", [True, False], ids=["served-before", "first-request"])
def test_it_never_denies_having_what_it_is_publishing(mixed, dest, monkeypatch, has_served):
    destination, commit, heard = Destination.at(dest), journal.commit, set()

    def watched_commit(*arguments):
        identities, known = identities_in(destination), Holdings(destination)

        def asking_first(change):
            def changing(*arguments, **options):
                heard.update(answers(known if has_served else Holdings(destination), identities))
                return change(*arguments, **options)

            return changing

        with monkeypatch.context() as patch:
            for name in ("rename", "unlink", "rmdir"):
                patch.setattr(os, name, asking_first(getattr(os, name)))
            commit(*arguments)
        assert set(answers(known, identities)) == {"right"}

    monkeypatch.setattr(journal, "commit", watched_commit)
    stage(mixed.folder, dest)
    assert heard - {"NotYet"} == {"right"}


def test_it_keeps_nobody_waiting_for_a_publish_that_was_cut_off(mixed, dest):
    stage(mixed.folder, dest)
    destination = Destination.at(dest)
    destination.journal.write_text("{}")
    with pytest.raises(Lacking):
        Holdings(destination).file_piece("0" * 32, 0)
