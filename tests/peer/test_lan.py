"""A standalone node on a LAN that changes, seen with the real `ip` and `nft`. The lab's namespace is the LAN's host."""

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from cgroups import cgroup_pids
from support import Doc, Node, Peer, lab, pod_manifest, run, wait_for

REGISTRY_ONLY = True
CHURN_PODS = int(os.environ.get("CHURN_PODS", "40"))
AT_ONCE = 20
SLEEPER = "trap exit TERM; sleep 1000 & wait"


def on(node: Node, script: str) -> str:
    return lab("node-exec", node.name, "sh", "-ec", script).stdout


def put(node: Node, name: str, *objects: Doc) -> None:
    draft = node.manifests / ".draft"
    draft.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    draft.rename(node.manifests / f"{name}.json")


def pods(node: Node) -> list[Doc]:
    return list(json.loads(node.coracle("pods", "-o", "json").stdout)["items"])


def addresses(node: Node) -> list[str]:
    """Of the pods that are ready."""
    statuses = [pod["status"] for pod in pods(node)]
    return [status["podIP"] for status in statuses if status["containerStatuses"][0]["ready"]]


def in_pod(node: Node, *argv: str) -> str:
    return node.coracle("exec", f"app-{node.name}", "--", *argv).stdout


@contextlib.contextmanager
def lan(node: Node, prefix: str) -> Iterator[None]:
    """Brings up `PREFIX.0/24`, with the router at 1 and the node at 50."""
    run("ip", "address", "add", f"{prefix}.1/24", "dev", "lab0")
    try:
        on(node, f"ip address add {prefix}.50/24 dev eth0")
        yield
    finally:
        run("ip", "address", "delete", f"{prefix}.1/24", "dev", "lab0")


def await_reachable(address: str) -> None:
    wait_for(f"{address} to answer", lambda: run("busybox", "ping", "-c1", "-W1", address))


def test_pods_give_way_to_a_lan_that_comes_up_late_and_follow_its_mtu(peer: Peer) -> None:
    node = peer.start_node(apart=True)
    put(node, "app", pod_manifest("app", SLEEPER))
    wait_for("the usual subnet", lambda: addresses(node) == ["10.244.0.2"])
    with lan(node, "10.244.0"):
        await_reachable("10.244.0.50")
        wait_for("another subnet", lambda: addresses(node) == ["172.27.244.2"])
        in_pod(node, "ping", "-c1", "-W60", "10.244.0.1")
    assert "overlaps 10.244.0.0/24 on eth0, so pods use 172.27.244.0/24" in node.coracle("events").stdout

    on(node, "ip link set eth0 mtu 1380")
    wait_for("the MTU", lambda: in_pod(node, "cat", "/sys/class/net/eth0/mtu") == "1380\n")
    node.stop()
    node.start()
    assert wait_for("the pod's return", lambda: addresses(node)) == ["172.27.244.2"]


def test_a_chosen_subnet_never_cuts_the_node_off(peer: Peer) -> None:
    node = peer.start_node("--pod-cidr=10.77.0.0/24", "--service-cidr=10.77.1.0/24", apart=True)
    put(node, "app", pod_manifest("app", SLEEPER))
    wait_for("the pod", lambda: addresses(node))
    with lan(node, "10.77.0"), lan(node, "10.77.1"):
        await_reachable("10.77.0.50")
        await_reachable("10.77.1.50")
        for text in ("not ready: the pod subnet 10.77.0.0/24 overlaps", "the Service range 10.77.1.0/24 overlaps"):
            wait_for(text, lambda: text in node.coracle("events").stdout)  # noqa: B023
        assert addresses(node) == []
    on(node, "ip address delete 10.77.0.50/24 dev eth0")
    assert wait_for("the pod's return", lambda: addresses(node))[0].startswith("10.77.0.")


def holdings(node: Node) -> dict[str, object]:
    """All that a pod could leak."""
    held: dict[str, object] = {
        "links": on(node, "ip -o link | cut -d: -f2"),
        "addresses and routes": on(node, "ip -4 -o address; ip -4 route show table all"),
        "rules": on(node, "nft --stateless list ruleset"),
        # The machine's other namespaces come and go.
        "mounts": on(node, "cut -d' ' -f5 /proc/self/mountinfo | grep -v ^/run/netns/"),
        "cgroups": on(node, "find /sys/fs/cgroup -type d | sort"),
        "records": on(node, f"cd {node.state}; find run pods | sort"),
    }
    for process in (Path(f"/proc/{pid}") for pid in cgroup_pids(node.sandbox.cgroup)):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if (process / "comm").read_text().startswith(("coracle", node.binary.name[:15])):
                held[f"descriptors of {process}"] = len(list((process / "fd").iterdir()))
    return held


def test_starts_and_stops_leak_nothing(peer: Peer) -> None:
    """Each pod has a host port, a device and a place in a Service. The subnet has room for few more than a round."""
    os.mknod(peer.tmp / "bus", stat.S_IFCHR | 0o600, os.makedev(1, 5))
    node = peer.start_node("--pod-cidr=10.77.0.0/27", f"--device=bus={peer.tmp}/bus,shared={AT_ONCE}", apart=True)
    spec = {"selector": {"app": "churn"}, "ports": [{"port": 80}]}
    put(node, "service", {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "churn"}, "spec": spec})

    def pod(number: int) -> Doc:
        made = pod_manifest(f"p{number}", SLEEPER)
        made["metadata"]["labels"] = {"app": "churn"}
        port = {"containerPort": 80, "hostPort": 10000 + number, "protocol": ("TCP", "UDP")[number % 2]}
        made["spec"]["containers"][0] |= {"ports": [port], "resources": {"limits": {"coracle/bus": "1"}}}
        return made

    def start_and_stop(numbers: range) -> None:
        put(node, "round", *map(pod, numbers))
        wait_for("a round to start", lambda: len(set(addresses(node))) == len(numbers))
        put(node, "round")
        wait_for("a round to stop", lambda: not pods(node))

    def settled() -> dict[str, object] | None:
        seen = holdings(node)
        return seen if "dnat to 10.77.0.2" not in str(seen["rules"]) and seen == holdings(node) else None

    start_and_stop(range(1))
    before = wait_for("the node to settle", settled)
    assert sum(name.startswith("descriptors") for name in before) == 2, "the agent and the keeper"
    for first in range(1, CHURN_PODS, AT_ONCE):
        start_and_stop(range(first, first + AT_ONCE))

    def is_as_before() -> bool:
        after = holdings(node)
        leaked = {name: (held, after.get(name)) for name, held in before.items() if after.get(name) != held}
        # A descriptor may have been open in passing at the start.
        assert all(isinstance(old, int) and isinstance(new, int) and new < old for old, new in leaked.values()), leaked
        return True

    wait_for("everything to be given back", is_as_before)
