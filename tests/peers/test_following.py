"""A run that a tracker gives peers: what it takes from them, and what their faults cost."""

import contextlib
import json
import socket
import threading

import pytest

from stagein import audit, check
from stagein.destination.layout import Destination
from stagein.destination.receipt import published_records, read_receipt
from stagein.peers import known, peer, share_peer
from stagein.peers.tracker import Wanted, tracker_scope
from tests.peers.conftest import Given, eventually, rot, served, stage
from tests.support import faults
from tests.support.faulty import FileServer
from tests.support.handmade import MIB, noise
from tests.support.servers import free_port
from tests.support.trees import tree_of

PIECE = 8 * MIB


def proofs(folder):
    destination = Destination.at(folder)
    records = published_records(destination, read_receipt(destination))
    return {r.header.item: r.header.verified_by for r in records if r.header.role == "data"}


def size_of(source):
    return sum(file["bytes"] for file in source.manifest["files"].values())


def has_piece(folder, number):
    logs = folder.glob(".stagein/work/partial*/pieces")
    return any(f"\n{number} " in log.read_text() for log in logs)


@pytest.fixture
def ready(mixed, tmp_path):
    stage(mixed.folder, tmp_path / "ready")
    return tmp_path / "ready"


def hold_back(server, name, stack, **when):
    opened = threading.Event()
    stack.callback(opened.set)
    server.script.add(faults.call(lambda: opened.wait(120)), name, times=float("inf"), **when)
    return opened


def chain(url, folders, share, threads):
    """Starts a run for each folder, which follows the one before. Returns trackers and futures."""
    trackers, runs, parents = [], [], []
    for folder in folders:
        trackers.append(tracker := Given(*reversed(parents)))
        runs.append(threads.submit(tracker.stage, url, folder))
        eventually(lambda: tracker.joined or runs[-1].done())
        parents.append(share(folder))
    return trackers, runs


def test_a_late_node_takes_only_the_manifest_from_the_origin(mixed, server, ready, share, dest):
    tracker = Given(url := share(ready))
    result = tracker.stage(server.url, dest)
    assert (tree_of(dest), served(server)) == (mixed.expected, 0)
    assert result.peers == {url: result.bytes_fetched}
    assert result.version == check(ready).version
    assert tracker.joined == [(Wanted.of(result.receipt.origin), size_of(mixed), False)]
    assert tracker.is_complete
    at_peer = dict.fromkeys(["tree.tar", "zipped.tar.gz"], "sha256@peer")
    assert proofs(dest) == {"big.bin": "sha256", "notes.txt": "sha256"} | at_peer


def test_pieces_pass_down_a_chain_before_the_first_node_has_the_file(
    mixed, server, share, tmp_path, threads, stack
):
    last_part = hold_back(server, "big.bin.part02", stack)
    archive_end = hold_back(server, "tree.tar", stack, nth=2)
    folders = [tmp_path / name for name in "abc"]
    trackers, runs = chain(server.url, folders, share, threads)
    state = folders[-1] / ".stagein"
    eventually(lambda: has_piece(folders[-1], 0))
    eventually(lambda: any(file.stat().st_size > PIECE for file in state.glob("relay/*.0")))
    last_part.set(), archive_end.set()
    results = [run.result() for run in runs]
    assert [tree_of(folder) for folder in folders] == [mixed.expected] * 3
    assert served(server) == size_of(mixed)
    assert [result.bytes_from_peers for result in results] == [0, *[size_of(mixed)] * 2]
    assert set(proofs(folders[-1]).values()) == {"sha256"}
    assert not any(tracker.reports for tracker in trackers)


@pytest.mark.slow
def test_compressed_shards_travel_compressed_while_they_are_new(generated, share, tmp_path):
    mds = generated("mds")
    with FileServer(mds.source) as origin, contextlib.ExitStack() as sharing:
        first = Given().stage(origin.url, tmp_path / "a")
        early = Given(share(tmp_path / "a", sharing)).stage(origin.url, tmp_path / "b")
        sharing.close()  # which removes the relay
        late = Given(share(tmp_path / "a")).stage(origin.url, tmp_path / "c")
        assert served(origin) == first.bytes_fetched == early.bytes_from_peers
    assert late.bytes_from_peers == first.receipt.size > first.bytes_fetched
    assert first.version == early.version == late.version
    assert not (tmp_path / "a/.stagein/relay").exists()


def test_a_child_keeps_its_pieces_when_its_parent_dies(
    source, server, share, tmp_path, threads, stack, dest, caplog
):
    source.file("big.bin", noise(3 * PIECE), parts=3)
    with FileServer(source.folder) as other, contextlib.ExitStack() as sharing:
        rest = hold_back(other, "big.bin.part02", stack)
        first = Given()
        parent = threads.submit(first.stage, other.url, tmp_path / "a")
        eventually(lambda: first.joined)
        tracker = Given(url := share(tmp_path / "a", sharing))
        child = threads.submit(tracker.stage, server.url, dest)
        eventually(lambda: has_piece(dest, 1))
        sharing.close()
        assert child.result().bytes_from_peers == 2 * PIECE
        rest.set(), parent.result()
    assert (tree_of(dest), served(server)) == (source.expected, PIECE)
    assert tracker.reports == {url: "dead"}
    assert f"The peer {url} failed" in caplog.text


@pytest.mark.parametrize(("path", "cost"), [("big.bin", PIECE), ("tree/a", PIECE), ("tree/b", 3)])
def test_a_rotted_byte_costs_its_piece(mixed, server, ready, share, dest, caplog, path, cost):
    rot(ready / path, 1)
    Given(url := share(ready)).stage(server.url, dest)
    assert (tree_of(dest), served(server)) == (mixed.expected, cost)
    assert f"The peer {url} sent wrong bytes of {path}" in caplog.text


def test_another_peer_makes_up_for_a_rotted_one(mixed, server, ready, share, dest, tmp_path):
    stage(ready, tmp_path / "sound")
    for path in ("big.bin", "zipped/c", "notes.txt"):
        rot(ready / path)
    Given(share(ready), share(tmp_path / "sound")).stage(server.url, dest)
    assert (tree_of(dest), served(server)) == (mixed.expected, 0)


def test_a_compressed_archive_that_no_peer_has_whole_comes_from_the_origin(
    mixed, server, ready, share, dest
):
    rot(ready / "zipped/c")
    Given(share(ready)).stage(server.url, dest)
    assert tree_of(dest) == mixed.expected
    assert served(server) == mixed.manifest["files"]["zipped.tar.gz"]["bytes"]
    assert proofs(dest)["zipped.tar.gz"] == "sha256"


def test_a_piece_that_reached_the_parent_wrong_is_fetched_again_from_it(
    source, server, share, tmp_path, threads, stack, caplog
):
    source.file("big.bin", noise(3 * PIECE), parts=3)
    flip = server.script.add(faults.flip_byte(), "big.bin.part00")
    rest = hold_back(server, "big.bin.part02", stack)
    _, runs = chain(server.url, [tmp_path / "a", tmp_path / "b"], share, threads)
    eventually(lambda: has_piece(tmp_path / "b", 0))
    rest.set()
    assert [run.result().bytes_fetched for run in runs] == [4 * PIECE] * 2
    assert (flip.hits, served(server)) == (1, 4 * PIECE)
    assert tree_of(tmp_path / "b") == source.expected
    assert "The peer" not in caplog.text


def test_a_peer_whose_record_agrees_with_its_wrong_bytes_is_caught_by_the_manifest(
    source, server, share, tmp_path, dest, caplog
):
    content = noise(3 * PIECE)
    stage(source.file("big.bin", content).folder, tmp_path / "sound")
    stage(source.file("big.bin", b"x" + content[1:]).folder, tmp_path / "wrong")
    source.file("big.bin", content)
    sound, wrong = (tmp_path / name / ".stagein/records" for name in ("sound", "wrong"))
    identities = [json.loads(file.read_text().splitlines()[0])[1] for file in (wrong, sound)]
    wrong.write_text(wrong.read_text().replace(*identities))
    result = Given(url := share(tmp_path / "wrong"), share(tmp_path / "sound")).stage(
        server.url, dest
    )
    assert (tree_of(dest), served(server), result.bytes_fetched) == (source.expected, 0, 4 * PIECE)
    assert f"The peer {url} sent wrong bytes of big.bin" in caplog.text


def test_dead_and_stale_peers_are_named_and_reported(mixed, server, ready, share, dest, caplog):
    mixed.file("notes.txt", b"new notes").save(created="2026-02-01 00:00:00")
    tracker = Given(dead := f"http://127.0.0.1:{free_port()}", stale := share(ready))
    tracker.stage(server.url, dest)
    assert tree_of(dest) == mixed.expected
    assert tracker.reports == {dead: "dead", stale: "stale"}
    assert f"{dead} failed" in caplog.text
    assert f"{stale} neither has this version" in caplog.text


def test_a_frozen_peer_is_left(mixed, server, dest, stack, monkeypatch):
    monkeypatch.setattr(peer, "SILENT_SECONDS", 0.5)
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    tracker = Given(url := f"http://127.0.0.1:{silent.getsockname()[1]}")
    tracker.stage(server.url, dest)
    assert (tree_of(dest), tracker.reports) == (mixed.expected, {url: "dead"})


@pytest.mark.slow
def test_a_peer_whose_sync_was_killed_gives_what_it_has(
    source, server, share, stagein, tmp_path, dest, stack, monkeypatch
):
    source.file("big.bin", noise(3 * PIECE), parts=3)
    rest = hold_back(server, "big.bin.part02", stack)
    parent = stagein.start("sync", server.url, tmp_path / "a", "--no-prefect")
    eventually(lambda: has_piece(tmp_path / "a", 1))
    parent.kill(), parent.wait(), rest.set()
    monkeypatch.setattr(known, "SILENT_SECONDS", 3)
    tracker = Given(url := share(tmp_path / "a"))
    assert tracker.stage(server.url, dest).bytes_from_peers == 2 * PIECE
    assert (tree_of(dest), tracker.reports) == (source.expected, {url: "stale"})


@pytest.mark.slow
def test_a_slow_peer_is_left(mixed, server, ready, share, dest, caplog, monkeypatch):
    monkeypatch.setattr(share_peer, "_PACE_SECONDS", 0.5)
    tracker = Given(url := share(ready, limit_rate=300_000))
    result = tracker.stage(server.url, dest)
    assert (tree_of(dest), tracker.reports) == (mixed.expected, {url: "slow"})
    assert result.bytes_from_peers < PIECE
    assert f"{url} sends under" in caplog.text


def test_an_update_and_a_repair_use_peers(mixed, server, ready, share, dest):
    stage(mixed.folder, dest)
    mixed.file("notes.txt", b"new notes").save(created="2026-02-01 00:00:00")
    stage(mixed.folder, ready)
    tracker = Given(share(ready))
    assert tracker.stage(server.url, dest).bytes_from_peers == len(b"new notes")
    for path in ("big.bin", "tree/b", "zipped/c"):
        rot(dest / path)
    with tracker_scope(tracker):
        result = audit(dest, repair=True, no_prefect=True)
    assert (result.bytes_fetched, served(server)) == (PIECE + 3 + 3000, 0)
    assert tree_of(dest) == mixed.expected


def test_many_small_files_take_few_requests(source, share, tmp_path, dest, monkeypatch):
    for number in range(300):
        source._object(f"f{number}", b"%d" % number, {})
    source.tar("many.tar", {f"many/{number}": b"%d" % number for number in range(1500)})
    first, routes = stage(source.folder, tmp_path / "a"), []
    send = share_peer.SharePeer._send
    monkeypatch.setattr(
        share_peer.SharePeer, "_send", lambda *given: routes.append(given[1]) or send(*given)
    )
    result = Given(share(tmp_path / "a")).stage(source.folder, dest)
    assert (result.version, result.bytes_from_peers) == (first.version, first.receipt.size)
    assert len(routes) <= 6


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_named_folder_whose_run_stands_still_is_left_for_the_origin(
    source, server, share, tmp_path, threads, stack, dest, caplog, is_shared
):
    source.file("big.bin", noise(3 * PIECE), parts=3)
    with FileServer(source.folder) as other:
        rest = hold_back(other, "big.bin.part02", stack)
        waiting = threads.submit(stage, other.url, folder := tmp_path / "a")
        eventually(lambda: has_piece(folder, 1))
        mirror = share(folder) if is_shared else folder
        result = stage(server.url, dest, mirrors=[mirror], stall_timeout=4)
        rest.set(), waiting.result()
    assert (tree_of(dest), served(server)) == (source.expected, PIECE)
    assert result.bytes_from_peers == 2 * PIECE
    assert "has sent nothing for a while" in caplog.text
