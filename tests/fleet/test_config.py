import argparse
import socket
from datetime import UTC, datetime
from pathlib import Path

import pytest

from stagein.cli import sync
from stagein.errors import UsageError
from stagein.fleet.config import Share, load_config
from stagein.fleet.request import parse_request
from stagein.fleet.schedule import Schedule
from stagein.staging.job import SyncOptions

PLAIN = 'root = "/data"\n[datasets.a]\nsource = "s3://bucket/é"\n'
EVERY_OPTION = """
from = ["https://mirror/a", "beside"]
node = "shared-disk"
only = "*.bin"
force = true
prune = true
overwrite = true
replace = true
allow-older = true
allow-damage = true
keep_compressed = true
mutable = ["x", "y"]
min-free = "50G"
limit_rate = 2000
stall-timeout = "2m"
retry-for = 0
keep_mtimes = true
requester-pays = true
no-prefect = false
dask = "tcp://scheduler:8786"
no-manifest = true
require-hashes = true
extract = "*.tar"
exclude = ["*.md"]
split = "0/2"
first = "val/*"
decompress = false
wait = "2h"
keep_previous = true
verify = "parts"
expect = "0123abcd"
drain = true
"""


@pytest.fixture
def load(tmp_path):
    def load(content, node=None):
        file = tmp_path / "node.toml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(file, node)

    return load


def test_every_option_of_sync_is_a_key(load, tmp_path):
    parser = argparse.ArgumentParser(add_help=False)
    sync.add_arguments(parser)
    keys = {line.split()[0].replace("_", "-") for line in EVERY_OPTION.strip().splitlines()}
    assert {flag[2:] for flag in parser._option_string_actions} == keys

    dataset = load(PLAIN + EVERY_OPTION).datasets["a"]
    flags = ("force", "prune", "overwrite", "replace", "allow_older", "keep_compressed")
    flags += ("allow_damage",)
    assert dataset.job.options == SyncOptions(
        mirrors=("https://mirror/a", str(tmp_path / "beside")),
        node="shared-disk",
        only=("*.bin",),
        mutable=("x", "y"),
        min_free=50 * 10**9,
        limit_rate=2000,
        stall_timeout=120,
        retry_for=0,
        keep_mtimes=True,
        requester_pays=True,
        dask="tcp://scheduler:8786",
        extract=("*.tar",),
        exclude=("*.md",),
        split="0/2",
        first=("val/*",),
        wait=7200,
        expect="0123abcd",
        verify="parts",
        keep_previous=True,
        **dict.fromkeys((*flags, "no_manifest", "require_hashes", "drain"), True),
    )


def test_keys_at_the_top_are_defaults(load, tmp_path):
    config = load(f'prune = true\n{PLAIN}[datasets.b]\nsource = "b"\ndest = "to"\nprune = false')
    a, b = (dataset.job for dataset in config.datasets.values())
    assert (a.options.prune, a.destination.root) == (True, Path("/data/a").resolve())
    assert (b.options.prune, b.destination.root) == (False, tmp_path / "to")
    assert b.source == str(tmp_path / "b")


def test_the_keys_of_sharing(load, tmp_path):
    (pem := tmp_path / "node.pem").touch()
    keys = 'share = "[::]:7070"\nshare-url = "https://gpu-1:7070/"\nshare_rate = "1G"\n'
    config = load(f'{keys}share_certificate = "node.pem"\n{PLAIN}')
    assert config.share == Share("[::]:7070", "https://gpu-1:7070", 10**9, str(pem))
    assert load(PLAIN).share is None


def test_the_name_comes_from_the_flag_then_the_config_then_the_host(load):
    assert load(PLAIN).node == socket.gethostname()
    assert load(f'node = "n1"\n{PLAIN}').node == "n1"
    assert load(f'node = "n1"\n{PLAIN}', "n2").datasets["a"].job.options.node == "n2"


@pytest.mark.parametrize(
    "content",
    [
        *(PLAIN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(PLAIN.replace("\n", end) for end in ("\r\n", "\r", "\n\xa0\xa0", "  \n\n")),
        PLAIN + "\x1a",
        PLAIN.replace(" = ", "\xa0=\xa0"),
        f"```toml\n{PLAIN}```\n",
    ],
)
def test_it_is_read_however_it_was_saved(load, content):
    assert load(content).datasets["a"].job.source == "s3://bucket/é"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (PLAIN + "prun = true", "datasets.a.prun: there is no such key here. Did you mean prune?"),
        (PLAIN + 'root = "/x"', "datasets.a.root: there is no such key here. It belongs above"),
        (PLAIN + 'cron = "0 25 * * *"', "datasets.a.cron: '0 25 * * *' is not a schedule"),
        (PLAIN + 'cron = "0 0 30 2 *"', "datasets.a.cron"),
        (PLAIN + 'timezone = "Mars/Olympus"', "datasets.a.timezone"),
        (PLAIN + 'jitter = "soon"', "datasets.a.jitter"),
        (PLAIN + 'prune = "false"', "datasets.a.prune: it must be true or false"),
        (PLAIN + "min_free = -1", "datasets.a.min_free"),
        (PLAIN + "min_free = 1\nmin-free = 2", "datasets.a.min-free: it is given twice"),
        (PLAIN + "limit_rate = 0", "datasets.a.limit_rate"),
        (PLAIN + "stall_timeout = 0", "datasets.a.stall_timeout"),
        (PLAIN + 'retry_for = "long"', "datasets.a.retry_for: 'long' is not a length of time"),
        (PLAIN + 'share = "h:1"', "datasets.a.share: there is no such key here. It belongs above"),
        (f"share = true\n{PLAIN}", 'share: it must be "HOST:PORT"'),
        (f'share = "http://h:1"\n{PLAIN}', 'share: it must be "HOST:PORT"'),
        (f'share = "h:70000"\n{PLAIN}', 'share: it must be "HOST:PORT"'),
        (f'share_rate = "1G"\n{PLAIN}', "share_rate: it needs share"),
        (f'share = "h:1"\nshare_url = "http://me:secret@h"\n{PLAIN}', "with no login"),
        (f'share = "h:1"\nshare_certificate = "no.pem"\n{PLAIN}', "there is no file"),
        (f'share = "h:1"\nshare_key = "node.toml"\n{PLAIN}', "it needs share_certificate"),
        (PLAIN + "only = [1]", "datasets.a.only"),
        (PLAIN + 'dest = "s3://bucket"', "datasets.a.dest"),
        (PLAIN + 'dask = "tcp://x"\nno_prefect = true', "datasets.a.dask"),
        (PLAIN + '[datasets.b]\nsource = "b"\ndest = "/data/a/"', "is also the folder of datasets"),
        (PLAIN + '[datasets.b]\nsource = "b"\ndest = "/data"', "inside the folder of datasets.b"),
        (PLAIN + '[datasets."../b"]\nsource = "b"', "'../b' cannot be a name"),
        (PLAIN + '[datasets.v1.5]\nsource = "b"', 'like [datasets."v1.5"]'),
        (PLAIN + "[datasets.b]", "datasets.b.source: it is missing"),
        (PLAIN.replace("s3:", "s4:"), "datasets.a.source"),
        ('node = "a/b"\n' + PLAIN, "node: 'a/b' cannot be a name"),
        ('export = "https://host/x"\n' + PLAIN, "export: https://host/x cannot take"),
        ('[datasets.a]\nsource = "a"', "datasets.a.dest: it is missing"),
        ('[[datasets]]\nsource = "a"', "datasets: it must be a table"),
        ("", "it names no data set"),
        ("root = /data", "not valid TOML: Invalid value (at line 1"),
        (PLAIN.encode("latin-1"), "Save the file as UTF-8"),
    ],
)
def test_a_bad_config_is_refused_by_its_key(load, content, said):
    with pytest.raises(UsageError) as refusal:
        load(content)
    assert said in str(refusal.value)


def test_every_bad_key_is_named_at_once(load):
    with pytest.raises(UsageError) as refusal:
        load(f'jitter = "soon"\n{PLAIN}prun = true\ntimezone = "Europe"\nfrom = [" "]')
    keys = [line.split(":")[0].strip() for line in str(refusal.value).splitlines()[1:]]
    assert keys == ["jitter", "datasets.a.timezone", "datasets.a.from", "datasets.a.prun"]


def test_the_command_shows_no_secret_and_exits_2_for_a_bad_config(stagein, tmp_path):
    file = tmp_path / "node.toml"
    assert "No such file" in stagein("node", file, expect=2).stderr
    file.write_text('root = "r"\n[datasets.a]\nsource = "https://me:hunter2@host/a?sig=hunter2"')
    assert "--node: 'a b' cannot be" in stagein("node", file, "--node", "a b", expect=2).stderr
    assert stagein("node", file, "--check", "--json").json["datasets"] == [
        {"name": "a", "source": "https://host/a", "dest": str(tmp_path / "r/a"), "cron": None}
        | {"audit_cron": None, "on_demand": False}
    ]


def test_parameters_only_choose_and_the_order_is_the_configs(load):
    config = load(PLAIN + '[datasets.b]\nsource = "b"')
    order = parse_request(config, "stage", {"datasets": ["b", "a", "b"], "force": True})
    assert order.datasets == parse_request(config, "stage", {"datasets": []}).datasets == ("a", "b")
    assert order.flags == {"force"}
    for bad in ({"datasets": "a"}, {"datasets": [{"$ref": 1}]}, {"force": "no"}, {"repair": True}):
        with pytest.raises(UsageError):
            parse_request(config, "stage", bad)


@pytest.mark.parametrize(
    ("cron", "jitter", "first", "spread"),
    [("0 3 * * *", None, 10800, 600), ("* * * * *", None, 60, 6), ("0 * * * *", 9000, 3600, 3600)],
)
def test_jitter_spreads_a_fleet_within_the_period(cron, jitter, first, spread):
    midnight = datetime(2026, 1, 1, tzinfo=UTC).timestamp()
    schedule = Schedule(cron, jitter=jitter)
    delays = [schedule.next_after(midnight, f"gpu-{n}") - midnight - first for n in range(200)]
    assert 0 <= min(delays) < spread / 10
    assert spread * 0.9 < max(delays) < spread


def test_a_cron_may_begin_with_seconds(load):
    schedule = load(PLAIN + 'cron = "*/5 * * * * *"').datasets["a"].schedule
    assert schedule.cron == "*/5 * * * * *"


def test_a_schedule_keeps_to_its_time_zone(load):
    config = load(PLAIN + 'cron = "@daily"\ntimezone = "Asia/Tokyo"\njitter = 0')
    due = config.datasets["a"].schedule.next_after(0, "")
    assert datetime.fromtimestamp(due, UTC).hour == 15
