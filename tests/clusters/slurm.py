"""A real Slurm on loopback: munged, a controller and two node daemons.

Each daemon has a mount and a host name namespace of its own. So every node has its own disk at
one path, as real nodes do, and finds this cluster's config in /etc/slurm.
"""

import contextlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.fleet.rig import until
from tests.support import servers
from tests.support.command import SCRIPTS, STAGEIN, missing, require
from tests.support.trees import CHECKOUT

NODES = ("gpu-1", "gpu-2")
_SITE_FEATURES = {"gpu-1": "h100,ib", "gpu-2": ""}
_CONFIG = """
ClusterName=stagein
SlurmctldHost=controller(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
MailProg=/bin/true
PartitionName=all Nodes=ALL Default=YES
"""
_ENTER = """
mount --bind "$1/etc" /etc/slurm && mount --bind "$1/etc/hosts" /etc/hosts &&
mount --bind "$1/disk-$2" "$1/scratch" && hostname "$2" && shift 2 && exec "$@"
"""


class Slurm:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.scratch = folder / "scratch"  # on each node, that node's own disk
        self.node_config = folder / "node.toml"
        self.daemons = {}

    def disk(self, node):
        """A node's `scratch`, as seen from outside."""
        return self.folder / f"disk-{node}"

    def command_on(self, machine, *words):
        enter = ["nsenter", "--mount", "--uts", "--target", self.daemons[machine].pid]
        return [str(word) for word in (*enter, f"--wdns={self.folder}", *words)]

    def run(self, *words, on="controller", code=0, **env):
        env = {**os.environ, "PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}", **env}
        command = self.command_on(on, *words)
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert code in (None, done.returncode), done.stdout + done.stderr
        return (done.stdout + done.stderr).strip()

    def submit(self, *words, **env):
        return self.run("sbatch", "--parsable", *words, **env)

    def show(self, kind, name):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", kind, name)))

    def output(self, job):
        file = self.folder / f"slurm-{job}.out"
        return file.read_text() if file.exists() else ""

    def ending(self, job):
        going = ("PENDING", "RUNNING", "COMPLETING")
        return until(lambda: (state := self.show("job", job)["JobState"]) not in going and state)

    def features(self, node, kind="Active"):
        return set(self.show("node", node)[f"{kind}Features"].split(",")) - {"(null)", ""}

    def set_features(self, node, available, active=None):
        features = [f"AvailableFeatures={available}", f"ActiveFeatures={active or available}"]
        self.run("scontrol", "update", f"NodeName={node}", *features)

    def processes(self, job, node):
        listed = self.run("scontrol", "listpids", job, on=node, code=None)
        return [psutil.Process(int(pid)) for pid in re.findall(r"(?m)^(\d+) ", listed)]

    def tasks(self, job, node):
        """The command lines of a job's processes on a node."""
        return [process.cmdline() for process in self.processes(job, node)]

    def start_health_checks(self):
        with (self.folder / "etc/slurm.conf").open("a") as config:
            config.write(f"HealthCheckProgram={self.folder}/health-check.sh\n")
            config.write("HealthCheckInterval=3\n")
        self.run("scontrol", "reconfigure")

    def start(self):
        self._write_files()
        socket = self.folder / "munge.socket"
        munged = [require("munged"), "--foreground", "--force", f"--socket={socket}"]
        munged += [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start("munged", munged, socket.exists)
        self._start_machine("controller", "slurmctld", "Running as primary controller")
        for node in NODES:
            self._start_machine(node, "slurmd", "slurmd started")
        until(lambda: self.run("sinfo", "--noheader", "--format=%D %T") == "2 idle")

    def _write_files(self):
        folder, etc = self.folder, self.folder / "etc"
        for made in (etc, self.scratch, *map(self.disk, ("controller", *NODES))):
            made.mkdir()
        subprocess.run([require("mungekey"), f"--keyfile={folder}/munge.key"], check=True)
        config = _CONFIG.format(folder=folder, port=servers.free_port())
        for node in NODES:
            config += f"NodeName={node} NodeAddr=127.0.0.1 Port={servers.free_port()} CPUs=64"
            config += " RealMemory=1000 Gres=gpu:8"
            config += f" Features={_SITE_FEATURES[node]}\n" if _SITE_FEATURES[node] else "\n"
        (etc / "slurm.conf").write_text(config)
        (etc / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
        for number in range(8):
            (folder / f"gpu{number}").symlink_to(os.devnull)
        (etc / "hosts").write_text(f"127.0.0.1 localhost controller {' '.join(NODES)}\n")
        script = (CHECKOUT / "deployments/slurm/health-check.sh").read_text()
        script = script.replace("/opt/stagein/bin/stagein", f'"{STAGEIN}"')
        script = script.replace("/etc/stagein/node.toml", str(self.node_config))
        (folder / "health-check.sh").write_text(script)
        (folder / "health-check.sh").chmod(0o755)

    def _start_machine(self, name, daemon, started):
        enter = ["unshare", "--mount", "--uts", "sh", "-c", _ENTER, "sh", self.folder, name]
        log = self.folder / f"{name}.log"
        self._start(name, [*enter, require(daemon), "-D"], lambda: started in log.read_text())

    def _start(self, name, command, is_up):
        running = servers.running(command, is_up, self.folder / f"{name}.log")
        self.daemons[name] = self._stack.enter_context(running)

    def cancel_all(self):
        self.run("scancel", "--partition=all")
        until(lambda: not self.run("squeue", "--noheader"))


@contextlib.contextmanager
def slurm_cluster():
    require("sbatch")
    if subprocess.run([require("unshare"), "--mount", "--uts", "true"], check=False).returncode:
        missing("the right to make namespaces")
    with contextlib.ExitStack() as stack:
        # Not pytest's folder, which is too deep for the names of sockets.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="stagein-slurm-"))
        slurm = Slurm(Path(folder), stack)
        slurm.start()
        stack.callback(slurm.cancel_all)
        yield slurm
