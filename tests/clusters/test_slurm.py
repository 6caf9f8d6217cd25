"""The shipped job script and health check, under a real controller and two node daemons."""

import json
import shutil
import subprocess

import psutil
import pytest

from stagein.staging.job import Job
from stagein.staging.sync import sync
from tests.clusters.slurm import NODES, slurm_cluster
from tests.fleet.rig import until
from tests.fleet.sources import write_version
from tests.support.command import STAGEIN
from tests.support.make_shards import make_shards
from tests.support.trees import CHECKOUT

pytestmark = pytest.mark.slow
SCRIPT = CHECKOUT / "deployments/train.sbatch"


@pytest.fixture
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def source(tmp_path):
    write_version(tmp_path / "source", {"a": b"first"})
    return tmp_path / "source"


def stage(slurm, source, node, name="data"):
    return sync(Job(source, slurm.disk(node) / name)).receipt.version


def said(slurm, job):
    """The words after `said` in each line that a job wrote with it."""
    lines = sorted(line.split() for line in slurm.output(job).splitlines())
    return [words[1:] for words in lines if words[:1] == ["said"]]


def test_a_job_waits_for_its_data_and_holds_it_until_scancel(slurm, source):
    data = slurm.scratch / "data"
    version = stage(slurm, source, "gpu-1")
    train = 'echo said $(hostname) $(cat "$DATA/a") $STAGEIN_DATA_VERSION; exec sleep 600'
    job = slurm.submit(SCRIPT, "sh", "-c", train, DATA=str(data))

    assert until(lambda: said(slurm, job)) == [["gpu-1", "first", version]]
    until(lambda: ["hold", str(data)] in [task[2:4] for task in slurm.tasks(job, "gpu-2")])
    assert len(said(slurm, job)) == 1
    stage(slurm, source, "gpu-2")
    until(lambda: said(slurm, job) == [[node, "first", version] for node in NODES])
    assert slurm.show("step", f"{job}.0")["CPUs"] == "128"

    write_version(source, {"a": b"second"})
    update = [STAGEIN, "sync", source, data, "--no-prefect"]
    for node in NODES:
        assert f"on {node}, Slurm job {job}" in slurm.run(*update, on=node, code=1)
        assert (slurm.disk(node) / "data/a").read_text() == "first"

    slurm.run("scancel", job)

    assert slurm.ending(job) == "CANCELLED"
    for node in NODES:
        slurm.run(*update, on=node)
        assert (slurm.disk(node) / "data/a").read_text() == "second"


@pytest.mark.parametrize("is_pinned", [True, False])
def test_a_node_with_another_version_ends_the_whole_job(is_pinned, slurm, source):
    version = stage(slurm, source, "gpu-1")
    write_version(source, {"a": b"second"})
    other = stage(slurm, source, "gpu-2")
    env = {"DATA": str(slurm.scratch / "data"), "VERSION": version * is_pinned, "WAIT_SECONDS": "0"}
    # A task writes such a file itself. What srun forwards can be lost when the step is killed.
    env |= dict.fromkeys(["SLURM_STDERRMODE", "SRUN_ERROR"], f"{slurm.folder}/task-%t.err")

    job = slurm.submit(SCRIPT, "sleep", "600", **env)

    assert slurm.ending(job) == "FAILED"
    assert f"holds version {other}, not {version}" in (slurm.folder / "task-1.err").read_text()
    assert slurm.run("sinfo", "--noheader", "--format=%D %T") == "2 idle"


def test_each_node_stages_and_holds_the_share_of_its_number(slurm, tmp_path):
    made = make_shards("mds", tmp_path / "mds", megabytes=1)
    everything = {name for name in made.expected if name.endswith(".mds")}
    env = {"DATA": str(slurm.scratch / "my share"), "SPLIT_FROM": str(made.source)}
    train = 'echo said $(hostname) $(stagein check "$DATA" --split $SLURM_NODEID/$1 --json)'

    def run_on(nodes, *options):
        job = slurm.submit(*options, SCRIPT, "sh", "-c", train, "train", len(nodes), **env)
        assert slurm.ending(job) == "COMPLETED", slurm.output(job)
        checks = {node: json.loads(" ".join(words)) for node, *words in said(slurm, job)}
        assert all(checks[node]["ok"] for node in nodes)
        return [checks[node]["split"] for node in nodes]

    def shards_on(node):
        folder = slurm.disk(node) / "my share"
        index = json.loads((folder / "index.json").read_text())
        names = {shard["raw_data"]["basename"] for shard in index["shards"]}
        assert names == {str(file.relative_to(folder)) for file in folder.rglob("*.mds")}
        return names

    assert run_on(["gpu-2"], "--nodes=1", "--nodelist=gpu-2") == [None]
    assert shards_on("gpu-2") == everything

    assert run_on(NODES, "--ntasks-per-node=2", "--cpus-per-task=32") == ["0/2", "1/2"]
    first, second = map(shards_on, NODES)
    assert first
    assert second
    assert sorted([*first, *second]) == sorted(everything)


@pytest.mark.parametrize("env", [{}, {"DATA": "share", "VERSION": "3f9c"}])
def test_a_split_job_needs_a_folder_of_its_own_and_no_version(env):
    command = [shutil.which("bash"), SCRIPT, "true"]
    env = {"SPLIT_FROM": "source", "PATH": "", **env}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, "set DATA" in done.stderr) == (2, True)


def write_config(slurm, source, *names):
    tables = (f'[datasets."{name}"]\nsource = "{source}"\n' for name in names)
    slurm.node_config.write_text(f'root = "{slurm.scratch}"\n{"".join(tables)}')


def check_health(slurm, node):
    return slurm.run(slurm.folder / "health-check.sh", on=node)


def test_the_health_check_lands_jobs_where_their_data_is(slurm, source):
    write_config(slurm, source, "text-v1.5", "images")
    stage(slurm, source, "gpu-1", "images")
    stage(slurm, source, "gpu-2", "text-v1.5")

    def lands_on(name):
        options = ["--nodes=1", f"--constraint=stagein-{name}"]
        env = {"DATA": str(slurm.scratch / name), "WAIT_SECONDS": "0"}
        job = slurm.submit(*options, SCRIPT, "sh", "-c", "echo said $(hostname)", **env)
        assert slurm.ending(job) == "COMPLETED", slurm.output(job)
        return said(slurm, job)

    slurm.start_health_checks()
    until(lambda: slurm.features("gpu-1") == {"h100", "ib", "stagein-images"})
    until(lambda: slurm.features("gpu-2") == {"stagein-text-v1.5"})
    assert lands_on("text-v1.5") == [["gpu-2"]]
    assert lands_on("images") == [["gpu-1"]]

    (slurm.disk("gpu-1") / "images/a").unlink()
    (slurm.disk("gpu-2") / "text-v1.5/a").unlink()
    until(lambda: slurm.features("gpu-1") == {"h100", "ib"})
    until(lambda: slurm.features("gpu-2") == set())
    slurm.run("sbatch", "--constraint=stagein-images", "--wrap=true", code=1)


def test_features_of_the_site_stay_as_they_are(slurm, source):
    write_config(slurm, source, "data")
    stage(slurm, source, "gpu-1")
    slurm.set_features("gpu-1", "h100,ib,stagein-dropped", active="ib,stagein-dropped")

    assert check_health(slurm, "gpu-1").splitlines() == [
        "gpu-1 has stagein-data.",
        "Added: stagein-data.",
        "Removed: stagein-dropped.",
    ]
    assert slurm.features("gpu-1", "Available") == {"h100", "ib", "stagein-data"}
    assert slurm.features("gpu-1", "Active") == {"ib", "stagein-data"}
    assert check_health(slurm, "gpu-1") == "gpu-1 has stagein-data."


def test_a_queued_job_goes_on_when_its_data_is_back(slurm, source):
    write_config(slurm, source, "data")
    stage(slurm, source, "gpu-2")
    check_health(slurm, "gpu-2")
    blocker = slurm.submit("--nodes=2", "--exclusive", "--wrap=sleep 600")
    until(lambda: slurm.show("job", blocker)["JobState"] == "RUNNING")
    queued, held = (slurm.submit("--constraint=stagein-data", "--wrap=true") for _ in range(2))
    unrelated = slurm.submit("--constraint=h100", "--wrap=true")
    slurm.set_features("gpu-1", "ib")
    (slurm.disk("gpu-2") / "data/a").unlink()
    check_health(slurm, "gpu-2")
    slurm.run("scancel", blocker)
    for job in (queued, held, unrelated):
        until(lambda job=job: slurm.show("job", job)["Reason"] == "BadConstraints")
    slurm.run("scontrol", "hold", held)

    stage(slurm, source, "gpu-2")

    assert check_health(slurm, "gpu-2").endswith(f"Released jobs: {queued}.")
    assert slurm.ending(queued) == "COMPLETED"
    assert slurm.show("job", held)["JobState"] == "PENDING"


def test_features_says_what_is_wrong(slurm, source, stagein):
    write_config(slurm, source, "data")
    command = ["features", slurm.node_config]
    assert "gpu-9 not found" in slurm.run(STAGEIN, *command, "--node=gpu-9", code=2)
    assert "ALL" in slurm.run(STAGEIN, *command, "--node=ALL", code=2)  # scontrol's word for all
    assert "Slurm's commands on PATH" in stagein(*command, env={"PATH": ""}, expect=2).stderr


def test_the_cluster_listens_only_on_loopback(slurm):
    job = slurm.submit("--nodes=2", "--wrap=srun sh -c 'echo said up; exec sleep 600'")
    until(lambda: len(said(slurm, job)) == 2)
    processes = [psutil.Process(daemon.pid) for daemon in slurm.daemons.values()]
    processes += slurm.processes(job, "gpu-1")
    assert "srun" in [process.name() for process in processes]
    sockets = [one for process in processes for one in process.net_connections()]
    assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}
