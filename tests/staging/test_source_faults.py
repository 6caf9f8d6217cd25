"""Faults of the source and of the data, as the command line shows them."""

import gzip
import json
import math

import pytest

from stagein.sources import retry
from stagein.staging import sync as staging
from stagein.staging.job import Job
from tests.support import faults, s3_rules
from tests.support.faulty import FileServer, S3Proxy
from tests.support.handmade import MIB, noise, sha256, tarball
from tests.support.make_shards import make_shards
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow


@pytest.fixture(params=["http", "s3"])
def serve(request):
    """Puts a folder behind a misbehaving server, and returns its script and the options of sync."""
    stack = request.getfixturevalue("stack")

    def start(folder):
        if request.param == "http":
            server = stack.enter_context(FileServer(folder))
            return server.script, {"url": server.url}
        s3 = request.getfixturevalue("s3")
        proxy = stack.enter_context(S3Proxy(s3.endpoint))
        return proxy.script, {"url": s3.upload(folder), "env": proxy.env}

    return start


def test_a_storm_of_passing_faults_costs_only_the_pieces_hit(sync, source, dest, serve):
    storm = [faults.reset(), faults.short_body(), faults.stall(), faults.trickle()]
    storm += [faults.status(code) for code in (500, 502, 503)]
    storm += [faults.status(429, retry_after=1), faults.wrong_offset(), faults.empty_body()]
    source.file("big", noise(17 * MIB))
    for number in range(len(storm)):
        source.file(f"f{number}", noise(2 * MIB, number))
    script, where = serve(source.folder)
    rules = [script.add(fault, f"f{number}") for number, fault in enumerate(storm)]
    rules.append(script.add(faults.reset(), "big", nth=2))

    sync("--stall-timeout", 1, **where)
    assert tree_of(dest) == source.expected
    assert all(rule.hits for rule in rules)
    assert script.bytes_served("big") <= (17 + 8) * MIB


def test_a_wrong_byte_costs_only_its_object(sync, source, dest, serve):
    source.file("join", noise(21 * MIB), parts=3).file("plain", noise(1000))
    source.tar("t.tar", {"t/a": noise(1000)}).tar("z.tar", {"z": noise(9000)}, 2, gzip.compress)
    script, where = serve(source.folder)
    for name, at in (("join.part01", 5), ("plain", 5), ("t.tar", 3), ("z.tar.part00", 12)):
        script.add(faults.flip_byte(at), name)

    sync(**where)
    assert tree_of(dest) == source.expected
    served = [script.bytes_served(f"join.part0{number}") // MIB for number in range(3)]
    assert served == [7, 14, 7]


@pytest.mark.parametrize("trait", ["ignore_range", "gzip_label", "refuse_head", "refuse_if_match"])
def test_a_servers_odd_ways_do_no_harm(sync, source, dest, serve, trait):
    source.file("a.gz", gzip.compress(noise(1000))).file("join", noise(20 * MIB), parts=2)
    script, where = serve(source.folder)
    script.add(getattr(faults, trait)())
    script.add(faults.refuse_listing())
    sync(**where)
    assert tree_of(dest) == source.expected


def test_a_name_is_never_a_pattern(sync, source, dest, serve):
    for name in ("a[0].bin", "a0.bin", "s*r?", "x#y", "50%25 + more", "dé jà/東京"):
        source.file(name, name.encode())
    sync(**serve(source.folder)[1])
    assert tree_of(dest) == source.expected


def test_all_missing_objects_are_listed_before_anything_is_fetched(sync, source, serve):
    source.file("here", noise(100)).file("lost1", b"1").file("lost2", noise(9), parts=2)
    (source.folder / "lost1").unlink()
    (source.folder / "lost2.part01").unlink()
    result = sync(**serve(source.folder)[1], expect=3)
    assert "lost1" in result["error"]
    assert "lost2.part01" in result["error"]
    assert result["bytes_fetched"] == 0


def test_the_same_wrong_hash_twice_fails_after_the_other_items(sync, source, dest, server):
    source.file("bad", b"right").file("good", noise(100))
    (source.folder / "bad").write_bytes(b"wrong")
    result = sync(url=server.url, expect=4)
    assert sha256(b"right") in result["error"]
    assert sha256(b"wrong") in result["error"]
    assert server.script.bytes_served("bad") == 10
    assert (result["staged"], result["failed"]) == (1, 1)
    assert tree_of(dest) == {}


def test_the_good_parts_of_a_failed_join_are_kept(sync, source, dest):
    source.file("join", noise(21 * MIB), parts=3)
    (source.folder / "join.part02").write_bytes(bytes(7 * MIB))
    assert "join.part02" in sync(expect=4)["error"]
    source.file("join", noise(21 * MIB), parts=3)
    assert sync()["bytes_fetched"] == 7 * MIB
    assert tree_of(dest) == source.expected


def test_parts_in_the_wrong_order_are_the_manifests_fault(sync, source):
    source.file("join", noise(100), parts=2).manifest["joins"]["join"]["parts"].reverse()
    source.save()
    result = sync(expect=4)
    assert "order of parts" in result["error"]
    assert result["bytes_fetched"] == 100


def test_a_tarball_that_matches_its_hash_but_is_cut_short(sync, source, dest):
    members = {"t/first": b"1", "t/second": noise(5000)}
    source.tar("t.tar", members, compress=lambda whole: whole[:3000])
    result = sync(expect=4)
    assert "t/first" in result["error"]
    assert result["bytes_fetched"] == 3000
    assert tree_of(dest) == {}


def test_parts_that_are_separate_archives_lose_no_member(sync, source, dest):
    source.tar("t.tar", {"a": b"a"}, parts=2, compress=lambda first: first + tarball({"b": b"b"}))
    sync()
    assert tree_of(dest).keys() == {"a", "b"}


@pytest.mark.parametrize("members", [{"../out": b"x"}, {"up": "../.."}, {".stagein/x": b"x"}])
def test_an_unsafe_member_publishes_nothing(sync, source, dest, members):
    source.tar("t.tar", {"fine": b"f"} | members)
    assert next(iter(members)) in sync(expect=4)["error"]
    assert tree_of(dest) == {}
    assert not list(dest.rglob("fine"))  # nor in the work area


@pytest.mark.parametrize(
    ("content", "what"), [(faults.LFS_POINTER, "Git LFS pointer"), (faults.LOGIN_PAGE, "HTML page")]
)
@pytest.mark.parametrize("same_size", [False, True])
def test_a_pointer_or_login_page_is_named(sync, source, server, content, what, same_size):
    source.file("model.bin", noise(len(content) if same_size else 5000))
    (source.folder / "model.bin").write_bytes(content)
    assert what in sync(url=server.url, expect=4)["error"]


@pytest.mark.parametrize("code", [401, 403, 404])
def test_a_refusal_is_not_retried(sync, source, server, code):
    source.file("a", b"a")
    rule = server.script.add(faults.status(code), "a", times=math.inf)
    assert "/a" in sync(url=server.url, expect=3)["error"]
    assert rule.hits <= 2


def test_an_outage_longer_than_a_ranges_patience_is_met_by_the_items_retry(sync, source, server):
    source.file("a", b"a")
    server.script.add(faults.status(500), "a", times=9)
    assert "will be tried again" in sync(url=server.url)["log"]


def test_a_partial_copy_is_no_success_when_the_source_is_down(stagein, sync, source, dest, server):
    source.file("a", b"a").file("b", b"b")
    sync(url=server.url)
    (dest / "b").unlink()
    server.script.add(faults.down())
    assert "out of reach" in sync(url=server.url, expect=3)["error"]
    stagein("check", dest, expect=1)


@pytest.mark.parametrize("kind", ["mds", "webdataset", "datacomp"])
def test_shards_without_hashes_recover_from_a_broken_download(sync, dest, tmp_path, s3, kind):
    made = make_shards(kind, tmp_path / "made", megabytes=1)
    victim = min(made.expected) + (".zstd" if kind == "mds" else "")
    size = (made.source / victim).stat().st_size
    with S3Proxy(s3.endpoint) as proxy:
        rule = proxy.script.add(faults.flip_byte(size - 1 if kind == "datacomp" else 1), victim)
        sync(url=s3.upload(made.source), env=proxy.env)
    assert rule.hits == 1
    assert made.expected.items() <= tree_of(dest).items()


def test_a_host_that_answers_403_for_what_it_lacks(sync, dest, tmp_path):
    def hide_absence(request, reply):
        if reply.status == 404:
            reply.become(403)

    made = make_shards("webdataset", tmp_path / "made", megabytes=1)
    (made.source / "manifest.json").rename(made.source / "index.json")
    with FileServer(made.source) as server:
        server.script.add(faults.Fault(hide_absence, methods=("GET", "HEAD"), lasting=True))
        sync(url=server.url)
        assert 403 in {request.status for request in server.script.log}
    assert made.expected.items() <= tree_of(dest).items()


def test_an_object_replaced_in_mid_transfer_is_never_mixed(sync, source, dest, server):
    old, new = (tarball({"0.bin": noise(20 * MIB, seed)}) for seed in (1, 2))
    (source.folder / "a.tar").write_bytes(old)
    manifest = {"num_pairs": 1, "shards": [{"file": "a.tar", "pairs": 1}]}
    (source.folder / "manifest.json").write_text(json.dumps(manifest))

    def replace():
        (source.folder / "next").write_bytes(new)
        (source.folder / "next").rename(source.folder / "a.tar")

    server.script.add(faults.call(replace), "a.tar", nth=2)
    assert "a.tar" in sync(url=server.url, expect=3)["error"]
    assert tree_of(dest) == {}
    sync(url=server.url)
    assert tree_of(dest)["a.tar"] == sha256(new)


def test_a_secret_reaches_no_output_and_no_file(stagein, source, dest, server):
    secret = "MARKED-SECRET-7391"
    url = server.url.replace("://", f"://user:{secret}@") + f"?token={secret}"
    env = {"AWS_SECRET_ACCESS_KEY": secret, "HF_TOKEN": secret}
    source.file("a", noise(100))
    runs = [stagein("plan", url, env=env), stagein("plan", url, dest, url, env=env, expect=2)]
    command = ("sync", url, dest, "--from", url, "--no-prefect", "--json")
    for fault, code in ((faults.status(403), 3), (faults.flip_byte(), 4)):
        server.script.add(fault, "a", times=math.inf)
        runs.append(stagein(*command, env=env, expect=code))
        server.script.clear()
    runs.append(stagein(*command, env=env))
    runs.append(stagein("audit", dest, "--no-prefect", "--json", env=env))

    assert secret in server.script.requests("a")[0].query
    assert not [run for run in runs if secret in run.stdout + run.stderr]
    assert not [f for f in dest.rglob("*") if f.is_file() and secret.encode() in f.read_bytes()]


def test_a_source_that_goes_down_is_not_asked_for_each_of_a_batch(
    source, server, dest, monkeypatch
):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 0.01)
    names = [f"f{number}" for number in range(250)]
    for name in names:
        source.file(name, b"x")
        server.script.add(faults.status(503), name, times=math.inf)
    result = staging.sync(Job.from_keywords(server.url, dest, retry_for=0))
    assert (result.failed, result.error.is_transient) == (250, True)
    assert 0 < sum(bool(server.script.requests(name)) for name in names) < 50


def test_the_hash_decides_behind_a_balancer_whose_etags_differ(sync, source, dest, serve):
    source.file("large", noise(17 * MIB)).file("small", b"small")
    script, where = serve(source.folder)
    script.add(faults.ever_new_tags())
    sync(**where)
    assert tree_of(dest) == source.expected
    assert script.bytes_served("large") == 17 * MIB


def test_a_mirror_that_may_have_the_object_is_waited_for(sync, source, dest, server, tmp_path):
    source.file("a", b"a")
    (tmp_path / "empty").mkdir()
    rule = server.script.add(faults.status(503, retry_after=0), times=12, methods=("GET", "HEAD"))
    sync("--from", tmp_path / "empty", "--from", server.url)
    assert (rule.hits, tree_of(dest)) == (12, source.expected)


def test_a_repair_finds_a_source_with_a_hash_sign(stagein, sync, source, dest, s3):
    source.file("a", b"right")
    url = s3.upload(source.folder, s3.new_url() + "/run#2")
    sync(url=url)
    (dest / "a").write_bytes(b"wrong")
    stagein("audit", dest, "--repair", "--no-prefect")
    assert tree_of(dest) == source.expected


def test_a_receipt_with_a_shortened_source_causes_no_fetch(sync, source, dest, s3):
    del source.manifest["host"]
    source.file("a", b"a")
    url = s3.upload(source.folder, s3.new_url() + "/run#2")
    first, short = sync(url=url), url.removesuffix("#2")
    receipt = dest / ".stagein/receipt"
    assert json.loads(receipt.read_text())["origin"]["host"] == short
    receipt.write_text(receipt.read_text().replace(url, short))
    again = sync(url=url)
    assert (again["bytes_fetched"], again["version"]) == (0, first["version"])
    assert json.loads(receipt.read_text())["origin"]["source"] == url


def test_a_requester_pays_bucket_is_staged_when_asked(sync, source, dest, s3):
    url = s3.upload(source.file("a", b"a").folder)
    with S3Proxy(s3.endpoint) as proxy:
        proxy.script.add(s3_rules.requester_pays())
        assert "--requester-pays" in sync(url=url, env=proxy.env, expect=3)["error"]
        sync("--requester-pays", url=url, env=proxy.env)
    assert tree_of(dest) == source.expected
