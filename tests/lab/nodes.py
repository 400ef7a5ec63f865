"""The node under test: the real kubelet with containerd, or coracle."""

import contextlib
import http.client
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import images
import link
from cgroups import cgroup_pids, hierarchies, join_cgroup, make_cgroup, remove_cgroup
from control_plane import node_kubeconfig
from instance import (
    CLUSTER_DNS,
    HOME,
    INSTANCE,
    NODE_IP,
    PKI,
    TOOLS,
    extra,
    flags,
    kill_all,
    poll,
    run,
    spawn,
    succeeds,
    wait_for,
    write,
)

CNI_BIN = Path("/usr/lib/cni")
# kubelet writes these host-wide values unless it finds them set, so it is shown private copies.
KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


class Node:
    """A node's sandbox: private mount and cgroup namespaces, kept alive by a holder process."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.dir = HOME / "nodes" / name
        self.manifests = self.dir / "manifests"
        self.state = self.dir / "state"
        self.cgroup = f"{INSTANCE}/{name}"
        self.own_address = self.dir / "address"

    @property
    def is_apart(self) -> bool:
        """Whether it has a network namespace of its own, and not the lab's."""
        return self.own_address.exists()

    @property
    def ip(self) -> str:
        return self.own_address.read_text() if self.is_apart else NODE_IP

    def set_apart(self) -> None:
        if not self.is_apart:
            taken = {path.read_text() for path in HOME.glob("nodes/*/address")}
            write(self.own_address, next(address for address in link.ADDRESSES if address not in taken))

    @staticmethod
    def running() -> list["Node"]:
        return [Node(path.parent.name) for path in HOME.glob("nodes/*/holder.pid")]

    def pid(self, role: str) -> int | None:
        """The recorded pid of `role`, if that process is still in this node's cgroup."""
        with contextlib.suppress(FileNotFoundError):
            pid = int((self.dir / f"{role}.pid").read_text())
            return pid if pid in cgroup_pids(self.cgroup) else None
        return None

    def metric(self, name: str) -> int | None:
        """From a coracle agent's socket, if it has such a series."""
        with contextlib.closing(http.client.HTTPConnection("agent")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(f"/proc/{self.pid('holder')}/root{self.state}/run/agent.sock")
            connection.request("GET", "/metrics")
            found = re.search(rf"^{name} (\d+)", connection.getresponse().read().decode(), re.MULTILINE)
        return int(found[1]) if found else None

    def create(self) -> None:
        if self.pid("holder"):
            return
        for name in ("manifests", "lib", "log"):
            (self.dir / name).mkdir(parents=True, exist_ok=True)
        resolv = write(self.dir / "resolv.conf", "nameserver 127.0.0.1\n")
        ready = self.dir / "sandbox.ready"
        ready.unlink(missing_ok=True)
        mounts = hierarchies()
        steps: list[list[object]] = [["umount", "-l", "/sys"], ["mount", "-t", "sysfs", "sysfs", "/sys"]]
        steps += [["mount", "-t", "tmpfs", "tmpfs", path] for path in ("/run", "/dev/shm", "/sys/fs/cgroup")]
        steps += [["mount", "--mkdir", "-t", kind, "-o", options, kind, path] for path, kind, options in mounts]
        steps += [
            ["mount", "--bind", source, target]
            for source, target in (
                (self.dir / "lib", "/var/lib"),
                (self.dir / "log", "/var/log"),
                (resolv, "/etc/resolv.conf"),
            )
        ]
        steps += [["mount", "--make-rshared", "/"], ["touch", ready], ["exec", "sleep", "infinity"]]
        for name in (INSTANCE, self.cgroup):
            make_cgroup(name)
        pid = spawn(
            self.dir / "holder.log",
            "unshare",
            "--mount",
            "--cgroup",
            *(["--net"] if self.is_apart else []),
            "sh",
            "-ec",
            "\n".join(shlex.join(map(str, step)) for step in steps),
            before=lambda: join_cgroup(self.cgroup),
        )
        write(self.dir / "holder.pid", pid)
        wait_for("the node sandbox", ready.exists, 30)
        for root, _, _ in mounts:  # cgroup v2 wants processes out of a parent before it delegates
            (root / self.cgroup / "agent").mkdir(exist_ok=True)
            with contextlib.suppress(OSError):
                (root / self.cgroup / "agent/cgroup.procs").write_text(str(pid))
        for leaf in ("agent", "pods"):
            make_cgroup(f"{self.cgroup}/{leaf}")
        self.join(pid)
        if self.is_apart:
            link.plug_in(pid, self.ip)
            ready.unlink()
            relay = (sys.executable, link.__file__, f"/proc/{pid}/ns/net", ready)
            spawn(self.dir / "relay.log", *relay, before=self.join)
            wait_for("the node's relay", ready.exists, 30)

    def join(self, pid: int = 0) -> None:
        join_cgroup(f"{self.cgroup}/agent", pid)

    def inside(self, *argv: object) -> list[str]:
        holder = self.pid("holder") or sys.exit(f"lab: node {self.name!r} is not running")
        return ["nsenter", f"--target={holder}", "--mount", "--cgroup", "--net", "--", *map(str, argv)]

    def start(self, role: str, *argv: object) -> None:
        pid = spawn(self.dir / f"{role}.log", *self.inside("env", "-u", "KUBECONFIG", *argv), before=self.join)
        write(self.dir / f"{role}.pid", pid)

    def stop_agent(self) -> None:
        if pid := self.pid("agent"):
            os.kill(pid, signal.SIGTERM)
            if not poll(lambda: not self.pid("agent"), 15):
                kill_all(lambda: {pid} & cgroup_pids(self.cgroup))

    def stop(self) -> None:
        """Like a power cut: processes, mounts, cgroups and networking go; files stay."""
        self.stop_agent()
        remove_cgroup(self.cgroup)
        for path in self.dir.glob("*.pid"):
            path.unlink()
        if all(other.is_apart for other in Node.running()):
            for found in json.loads(run("ip", "-json", "link")):
                if found["ifname"] not in ("lo", "lab0", "lab1"):
                    succeeds("ip", "link", "del", found["ifname"])
            run("nft", "flush", "ruleset")


def start_kubelet(node: Node) -> list[str]:
    runtime = shutil.which(os.environ.get("LAB_OCI_RUNTIME", "crun")) or sys.exit("lab: no such OCI runtime")
    network = write(
        node.dir / "cni.template",
        {
            "cniVersion": "1.0.0",
            "name": "lab",
            "plugins": [
                {
                    "type": "bridge",
                    "bridge": "cni0",
                    "isDefaultGateway": True,
                    "hairpinMode": True,
                    "ipam": {"type": "host-local", "subnet": "{{.PodCIDR}}"},
                },
                {"type": "portmap", "capabilities": {"portMappings": True}},
            ],
        },
    )
    (node.dir / "cni").mkdir(exist_ok=True)
    cri = 'plugins."io.containerd.grpc.v1.cri"'
    unused = [f"io.containerd.snapshotter.v1.{name}" for name in ("aufs", "btrfs", "devmapper", "zfs")]
    containerd = write(
        node.dir / "containerd.toml",
        f"""version = 2
disabled_plugins = {json.dumps(["io.containerd.internal.v1.opt", *unused])}
[{cri}]
sandbox_image = "{images.REGISTRY}/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
[{cri}.cni]
bin_dir = "{CNI_BIN}"
conf_dir = "{node.dir}/cni"
conf_template = "{network}"
[{cri}.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{runtime}" }}
[{cri}.registry.mirrors."*"]
endpoint = ["http://{images.REGISTRY}"]
[{cri}.registry.mirrors."{images.PRIVATE_REGISTRY}"]
endpoint = ["http://{images.PRIVATE_REGISTRY}"]
""",
    )
    cluster = PKI.exists()
    config = write(
        node.dir / "kubelet.json",
        {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "cgroupfs",
            "cgroupRoot": "/pods",
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "staticPodPath": str(node.manifests),
            "volumePluginDir": "/var/lib/kubelet/flexvolume",
            "clusterDNS": [CLUSTER_DNS],
            "clusterDomain": "cluster.local",
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
            **(
                {"authentication": {"x509": {"clientCAFile": str(PKI / "ca.crt")}}}
                if cluster
                else {
                    "podCIDR": "10.244.0.0/24",
                    "authentication": {"webhook": {"enabled": False}},
                    "authorization": {"mode": "AlwaysAllow"},
                    "enableServer": False,
                    "readOnlyPort": 10255,
                }
            ),
            **json.loads(os.environ.get("LAB_KUBELET_CONFIG", "{}")),
        },
    )
    if not node.pid("containerd"):
        for key, value in KUBELET_SYSCTLS.items():
            run(*node.inside("mount", "--bind", write(node.dir / "sysctl" / key, f"{value}\n"), f"/proc/sys/{key}"))
        node.start("containerd", "containerd", "--config", containerd)
        wait_for("containerd", Path(f"/proc/{node.pid('holder')}/root/run/containerd/containerd.sock").exists)
    node.start(
        "agent",
        "kubelet",
        *flags(config=config, hostname_override=node.name, node_ip=node.ip),
        *(flags(kubeconfig=node_kubeconfig(node.name)) if cluster else []),
        *extra("LAB_NODE_FLAGS"),
    )
    programs = ("kubelet", "containerd", "containerd-shim-runc-v2", "iptables")
    return [
        *(str(shutil.which(name)) for name in programs),
        runtime,
        str(TOOLS / "pause"),
        *(str(CNI_BIN / name) for name in ("bridge", "host-local", "loopback", "portmap")),
    ]


def start_coracle(node: Node, binary: str) -> list[str]:
    # Tests put files under the kubelet's root folder, such as seccomp profiles, by one path on either kind of node.
    if not (node.dir / "lib/kubelet").is_symlink():
        (node.dir / "lib/kubelet").symlink_to(node.state)
    arguments = flags(
        node_name=node.name, manifests=node.manifests, state_dir=node.state, node_ip=node.ip, cgroup_parent="pods"
    )
    if PKI.exists():
        arguments += flags(kubeconfig=node_kubeconfig(node.name), cluster_dns=CLUSTER_DNS)
    elif node.is_apart:
        arguments += flags(api_listen=node.ip)
    node.start("agent", binary, "run", *arguments, *extra("LAB_NODE_FLAGS"))
    return [binary]


def start_node(name: str, binary: str | None, apart: bool = False) -> Node:
    """Starts coracle from `binary`, or kubelet if there is none, without waiting for Ready."""
    node = Node(name)
    if node.pid("agent"):
        sys.exit(f"lab: node {name!r} is running; stop it or use another name")
    if not node.pid("holder") and (apart or not all(other.is_apart or other.name == name for other in Node.running())):
        node.set_apart()
    if PKI.exists():
        node_kubeconfig(name)
    node.create()
    started = time.time()
    executables = start_coracle(node, binary) if binary else start_kubelet(node)
    write(node.dir / "node.json", {"binary": binary, "executables": executables, "started": started})
    return node


def use_own_api(node: Node, binary: str) -> None:
    """Points the lab's kubectl at a standalone coracle."""

    def answers() -> bool:
        if not node.pid("agent"):
            sys.exit(f"lab: the node agent exited; see {node.dir}/agent.log")
        asked = subprocess.run(node.inside(binary, "kubeconfig", "--state-dir", node.state), capture_output=True)
        (HOME / "admin.kubeconfig").write_bytes(asked.stdout)
        return asked.returncode == 0 and succeeds("kubectl", "get", "node", node.name)

    wait_for(f"the API of node {node.name}", answers)


def wait_until_schedulable(node: Node) -> None:
    def ready() -> bool:
        if not node.pid("agent"):
            sys.exit(f"lab: the node agent exited; see {node.dir}/agent.log")
        found = json.loads(run("kubectl", "get", "node", node.name, "--ignore-not-found", "-ojson") or "{}")
        conditions = {c["type"]: c["status"] for c in found.get("status", {}).get("conditions", [])}
        taints = [t for t in found.get("spec", {}).get("taints", []) if t["key"].startswith("node.kubernetes.io/")]
        return conditions.get("Ready") == "True" and not taints

    wait_for(f"node {node.name} to be Ready", ready)
