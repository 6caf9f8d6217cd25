"""A real Kubernetes control plane on loopback. It has no kubelet, so pods are run as processes."""

import contextlib
import json
import re
import secrets
import subprocess
from base64 import b64decode

from tests.support import servers
from tests.support.command import require


class Kubernetes:
    def __init__(self, folder):
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"

    def kubectl(self, *words, given=None, check=True):
        command = [require("kubectl"), f"--kubeconfig={self.kubeconfig}", "--warnings-as-errors"]
        command += [f"--cache-dir={self.folder}/cache", *map(str, words)]
        done = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
        assert not (check and done.returncode), done.stderr
        return done

    def get(self, *words):
        return json.loads(self.kubectl("get", "--output=json", *words).stdout)

    def add_node(self, name, labels):
        """A machine with GPUs, tainted as clouds taint those."""
        room = {"cpu": "64", "memory": "1Ti", "pods": "100", "nvidia.com/gpu": "8"}
        node = {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": labels},
            "spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]},
            "status": {"capacity": room, "allocatable": room},
        }
        self.kubectl("create", "--filename=-", given=json.dumps(node))


@contextlib.contextmanager
def control_plane(folder):
    """etcd, the API server, the scheduler, and the controllers that make pods."""
    cluster, token = Kubernetes(folder), secrets.token_hex(16)
    certificate, key = servers.self_signed(folder)
    etcd, peer = (f"http://127.0.0.1:{servers.free_port()}" for _ in range(2))
    port = servers.free_port()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    cluster.kubeconfig.write_text(json.dumps(kubeconfig))
    client = {"kubeconfig": cluster.kubeconfig, "leader_elect": "false", "secure_port": 0}

    with contextlib.ExitStack() as stack:

        def start(program, health, **flags):
            words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            log = folder / f"{program}.log"
            stack.enter_context(servers.running([require(program), *words], health, log))

        start(
            "etcd",
            f"{etcd}/health",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        start(
            "kube-apiserver",
            lambda: cluster.kubectl("get", "--raw=/readyz", check=False).returncode == 0,
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # the others refuse a loopback address
            secure_port=port,
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="test",
            service_account_key_file=certificate,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.0.0.0/24",
            disable_admission_plugins="TaintNodesByCondition",  # no kubelet would say "ready"
        )
        controllers = "daemonset,job,serviceaccount"
        start("kube-controller-manager", lambda: True, controllers=controllers, **client)
        start("kube-scheduler", lambda: True, **client)
        yield cluster


class LocalPod:
    """A scheduled pod's commands, variables and volumes, as its kubelet would resolve them.

    Its machine's files lie below `machine`. `here` has more text to replace, such as its ports.
    """

    def __init__(self, cluster, pod, machine, address, here):
        self.spec = pod["spec"]
        self._get = lambda *words: cluster.get("-n", pod["metadata"]["namespace"], *words)
        self._machine, self._here = machine, here
        self._own = machine / "pods" / pod["metadata"]["name"]
        self._fields = {"spec.nodeName": self.spec["nodeName"], "status.podIP": address}

    def resolve(self, container):
        """Its command and its variables."""
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        mounted = {
            mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]
        }
        here = self._here | {path: str(self._folder(volume)) for path, volume in mounted.items()}

        def local(text):
            return re.sub("|".join(map(re.escape, here)), lambda found: here[found[0]], text)

        for volume in (volume for volume in mounted.values() if "configMap" in volume):
            for name, text in self._get("configmap", volume["configMap"]["name"])["data"].items():
                (self._folder(volume) / name).write_text(local(text))
        env = {}
        for source in container.get("envFrom", []):
            secret = self._get("secret", source["secretRef"]["name"])["data"]
            env |= {name: b64decode(value).decode() for name, value in secret.items()}
        for one in container.get("env", []):
            field = one.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            env[one["name"]] = self._fields[field] if field else local(one["value"])
        words = map(local, container["command"] + container.get("args", []))
        return [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in words], env

    def _folder(self, volume):
        host = volume.get("hostPath")
        folder = self._machine / host["path"].lstrip("/") if host else self._own / volume["name"]
        if not host or host["type"] == "DirectoryOrCreate":
            folder.mkdir(parents=True, exist_ok=True)
        assert folder.is_dir(), f"{folder} cannot be mounted"
        return folder
