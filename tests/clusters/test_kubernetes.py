"""The shipped manifests under a real control plane, and their containers' commands as processes."""

import contextlib
import os
import secrets
import subprocess

import pytest

from tests.clusters.kubernetes import LocalPod, control_plane
from tests.fleet.rig import is_ready, until, version_of
from tests.fleet.sources import upload_version
from tests.support import servers
from tests.support.command import SCRIPTS
from tests.support.trees import CHECKOUT

pytestmark = pytest.mark.slow
MANIFESTS = CHECKOUT / "deployments/kubernetes"
NODES = ("gpu-1", "gpu-2")
APPLY = ("apply", "--validate=strict")


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.add_node("other", {})
        for node in NODES:
            cluster.add_node(node, {"stagein/node": "true"})
        cluster.kubectl(*APPLY, "--kustomize", MANIFESTS)
        cluster.kubectl(*APPLY, "--filename", MANIFESTS / "job.yaml")
        yield cluster


def pods_of(kubernetes, kind):
    """By node, once the scheduler has given one to each."""

    def scheduled():
        pods = kubernetes.get("pods", "--namespace=stagein")["items"]
        pods = [pod for pod in pods if pod["metadata"]["ownerReferences"][0]["kind"] == kind]
        by_node = {pod["spec"].get("nodeName"): pod for pod in pods}
        return None not in by_node and len(pods) >= (1 if kind == "Job" else len(NODES)) and by_node

    return until(scheduled)


def test_pods_are_admitted_and_land_on_the_labelled_nodes(kubernetes):
    assert sorted(pods_of(kubernetes, "DaemonSet")) == list(NODES)
    (node,) = pods_of(kubernetes, "Job")
    assert node in NODES


def test_the_server_refuses_a_misspelt_field(kubernetes):
    text = (MANIFESTS / "job.yaml").read_text().replace("readOnly", "readonly")
    refused = kubernetes.kubectl(*APPLY, "--filename=-", given=text, check=False)
    assert refused.returncode
    assert "unknown field" in refused.stderr


@pytest.fixture
def start(tmp_path):
    """Starts a pod's container, with nothing in its environment that the pod does not give."""
    with contextlib.ExitStack() as stack:

        def started(pod, container):
            command, env = pod.resolve(container)
            env |= servers.NO_TELEMETRY | {"AWS_EC2_METADATA_DISABLED": "true"}
            env["PATH"] = f"{SCRIPTS}{os.pathsep}{os.defpath}"
            process = stack.enter_context(subprocess.Popen(command, env=env, cwd=tmp_path))
            stack.callback(process.terminate)
            return process

        yield started


def test_nodes_stage_and_feed_each_other_and_the_job_waits_and_holds(
    kubernetes, s3, prefect_server, start, stagein, tmp_path
):
    source = s3.new_url()
    ports = {port: str(servers.free_port()) for port in ("7070", "9770")}
    upload_version(s3, source, {"a": b"first" * 1000})
    secret = s3.env | prefect_server.env | {"STAGEIN_SHARE_TOKEN": secrets.token_hex(16)}
    literals = (f"--from-literal={name}={value}" for name, value in secret.items())
    kubernetes.kubectl("create", "secret", "generic", "stagein", "--namespace=stagein", *literals)
    ((first, job_pod),) = pods_of(kubernetes, "Job").items()
    (second,) = set(NODES) - {first}
    addresses = {first: "127.0.0.2", second: "127.0.0.3"}

    def local(pod):
        node = pod["spec"]["nodeName"]
        here = {"0.0.0.0": addresses[node], "50G": "1M", **ports}
        here["s3://corpora/nemotron"] = source
        return LocalPod(kubernetes, pod, tmp_path / node, addresses[node], here)

    def passes(node, container, probe):
        asked = container[probe]["httpGet"]
        named = {one["name"]: ports[str(one["containerPort"])] for one in container["ports"]}
        return servers.answers(f"http://{addresses[node]}:{named[asked['port']]}{asked['path']}")

    def start_node(node):
        pod = local(pods_of(kubernetes, "DaemonSet")[node])
        (container,) = pod.spec["containers"]
        assert not passes(node, container, "startupProbe")
        process = start(pod, container)
        until(lambda: process.poll() is not None or passes(node, container, "startupProbe"))
        assert passes(node, container, "readinessProbe")
        assert passes(node, container, "livenessProbe")

    data = {node: tmp_path / node / "scratch/data/nemotron" for node in NODES}
    data[first].parent.mkdir(parents=True)
    job = local(job_pod)
    waiting = start(job, *job.spec["initContainers"])
    start_node(first)
    assert waiting.wait(150) == 0
    assert is_ready(data[first])

    s3.put(f"{source}/a", b"wrong" * 1000)  # so that only a peer has the right bytes
    start_node(second)
    until(lambda: is_ready(data[second]))
    assert version_of(data[second]) == version_of(data[first])
    status = ("fleet", "status", "--node", ",".join(NODES))
    until(lambda: stagein(*status, env=prefect_server.env, expect=None).code == 0)

    (tmp_path / "train.py").write_text("import time; open('started', 'w'); time.sleep(600)")
    training = start(job, *job.spec["containers"])
    until((tmp_path / "started").exists)
    upload_version(s3, source, {"a": b"second"})
    update = ("sync", source, data[first], "--no-prefect")
    assert f"process {training.pid}" in stagein(*update, expect=1).stderr
    training.terminate()
    stagein(*update, "--wait", 60)
    assert (data[first] / "a").read_bytes() == b"second"
