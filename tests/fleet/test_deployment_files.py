import os
import re
import shlex
import subprocess

import pytest
import yaml

from stagein.fleet.config import load_config
from tests.fleet.rig import PASSWORD, compose_services, is_ready
from tests.fleet.sources import write_version
from tests.support.command import STAGEIN, require
from tests.support.trees import CHECKOUT

DEPLOYMENTS = CHECKOUT / "deployments"


def test_the_unit_verifies_and_its_command_reads_the_example(stagein, tmp_path):
    text = (DEPLOYMENTS / "stagein-node.service").read_text()
    text = text.replace("/opt/stagein/bin/stagein", f'"{STAGEIN}"')
    text = text.replace("/etc/stagein/node.toml", f'"{DEPLOYMENTS}/node.toml"')
    unit = tmp_path / "stagein-node.service"
    unit.write_text(text)
    command = [require("systemd-analyze"), "verify", "--man=no", unit]
    verified = subprocess.run(command, capture_output=True, text=True, check=True)
    assert unit.name not in verified.stdout + verified.stderr

    _, *arguments = shlex.split(re.search("ExecStart=(.*)", text)[1])
    datasets = stagein(*arguments, "--check", "--json").json["datasets"]
    assert len(datasets) == 4
    writable = os.path.realpath(re.search("ReadWritePaths=(.*)", text)[1])
    assert all(dataset["dest"].startswith(f"{writable}/") for dataset in datasets)


@pytest.mark.slow
def test_the_example_job_brings_in_a_data_set_that_is_on_demand(stagein, tmp_path):
    job = yaml.safe_load((DEPLOYMENTS / "kubernetes/job.yaml").read_text())
    (waiting,) = job["spec"]["template"]["spec"]["initContainers"]
    write_version(tmp_path / "source", {"a": b"a"})
    config = 'root = "data"\n[datasets.nemotron]\nsource = "source"\non_demand = true'
    (tmp_path / "node.toml").write_text(config)
    stagein.start("node", tmp_path / "node.toml")
    stagein(*(word.replace("/scratch", str(tmp_path)) for word in waiting["command"][1:]))
    assert is_ready(tmp_path / "data/nemotron")


def test_compose_has_a_password_and_opens_only_loopback():
    services = compose_services()
    auth = services["prefect"]["environment"]["PREFECT_SERVER_API_AUTH_STRING"]
    assert PASSWORD in auth
    for name in ("node-1", "node-2"):
        config, data = services[name]["volumes"]
        assert services[name]["environment"]["PREFECT_API_AUTH_STRING"] == auth
        (dataset,) = load_config(config["source"]).datasets.values()
        assert str(dataset.job.destination.root.parent) == os.path.realpath(data["target"])
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_compose_builds_its_image_once():
    ours = [one for one in compose_services().values() if one["image"] == "stagein:local"]
    assert sorted("build" in service for service in ours) == [False, False, False, True]
    assert {service["pull_policy"] for service in ours} == {"never"}
