"""A node's data follows its config, also across a restart and a rollback."""

import shutil
from pathlib import Path

import pytest

from stagein.fleet.config import load_config
from stagein.fleet.execution import NodeRun
from stagein.fleet.request import RunRequest
from stagein.staging.sync import sync
from tests.fleet.rig import version_of
from tests.fleet.sources import write_version
from tests.fleet.test_node import read_up_to, write_config

pytestmark = pytest.mark.slow


def test_a_config_that_changed_while_the_node_was_down_is_followed(stagein, tmp_path):
    def run_node(**datasets):
        """Until it has synced `last`, which a schedule makes it do at every start."""
        config = write_config(tmp_path, **datasets, last='cron = "0 0 1 1 *"')
        node = stagein.start("node", config, env={"STAGEIN_HOME": tmp_path / "home"})
        read_up_to(node, "last: ")
        node.terminate()
        stagein.finish(node)

    write_version(tmp_path / "last", {"a": b"first"})
    write_version(tmp_path / "tuned", {"a": b"first"})
    archive = shutil.make_archive(tmp_path / "set", "tar", tmp_path / "last", "a")
    write_version(tmp_path / "changed", {"set.tar": Path(archive).read_bytes()})
    run_node(changed="", tuned="")
    write_version(tmp_path / "tuned", {"a": b"second"})

    run_node(changed='extract = "*.tar"', tuned='limit_rate = "1G"')

    assert [file.read_bytes() for file in (tmp_path / "root/changed").rglob("a")] == [b"first"]
    assert (tmp_path / "root/tuned/a").read_bytes() == b"first"


def test_a_rollback_that_the_config_would_undo_is_refused(tmp_path):
    def config_with(more):
        return load_config(write_config(tmp_path, data=f"keep_previous = true\n{more}"))

    def roll_back(config):
        updates = []
        NodeRun(config, RunRequest("rollback", ("data",)), updates.append).roll_back("data")
        return updates[-1].result.error

    versions = []
    for content in (b"good", b"bad"):
        write_version(tmp_path / "data", {"a": content})
        versions.append(sync(config_with("").datasets["data"].job).version)
    good, bad = versions

    assert f'expect = "{bad[:6]}"' in roll_back(config_with(f'expect = "{bad[:6]}"'))
    assert version_of(tmp_path / "root/data") == bad
    assert roll_back(config_with(f'expect = "{good}"')) is None
    assert version_of(tmp_path / "root/data") == good
