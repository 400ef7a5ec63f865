"""`coracle controller daemonset` in place of Kubernetes' own, with the manual's RBAC and Nodes that have no kubelet."""

import collections
import contextlib
import json
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from direct import Client
from support import DEADLINE, PKI, Doc, Peer, run, wait_for

LAB_ENV = {
    "LAB_KCM_FLAGS": "--controllers=*,-daemonset-controller,-node-lifecycle-controller",
    "LAB_APISERVER_FLAGS": "--disable-admission-plugins=TaintNodesByCondition",
}
ACCOUNT = "coracle-daemonset-controller"
LEASE = f"/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{ACCOUNT}"
SERVER = ("127.0.0.1", 6443)


@dataclass
class Instance:
    process: subprocess.Popen[bytes]
    log: Path

    def says(self, words: str) -> None:
        wait_for(f"{words!r} in the log", lambda: words in self.log.read_text())


def admin() -> Client:
    return Client((PKI / "admin.crt", PKI / "admin.key"), address=SERVER)


@contextlib.contextmanager
def cluster(peer: Peer, nodes: int, matching: int) -> Iterator[Callable[[], Instance]]:
    """Makes the Nodes and a DaemonSet, and gives a function that starts a controller."""
    manual = (Path(__file__).parents[2] / "docs/workloads.md").read_text()
    run("kubectl", "apply", "--filename=-", stdin=manual.split("```yaml\n")[1].split("```")[0])
    token = run("kubectl", "create", "token", "--namespace=kube-system", ACCOUNT).stdout
    server = {"server": "https://{}:{}".format(*SERVER), "certificate-authority": str(PKI / "ca.crt")}
    kubeconfig = {
        "clusters": [{"name": "lab", "cluster": server}],
        "users": [{"name": "lab", "user": {"token": token.strip()}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    (peer.tmp / "kubeconfig").write_text(json.dumps(kubeconfig))
    instances: list[Instance] = []

    def add_nodes(numbers: range) -> None:
        with contextlib.closing(admin().connect()) as connection:
            for number in numbers:
                metadata = {"name": f"n{number}", "labels": {"role": "edge" if number < matching else "core"}}
                node = {"metadata": metadata, "status": {"allocatable": {"cpu": "1", "memory": "1Gi", "pods": "9"}}}
                connection.request("POST", "/api/v1/nodes", json.dumps(node), {"Content-Type": "application/json"})
                response = connection.getresponse()
                assert (response.read(), response.status)[1] == 201

    def start() -> Instance:
        log = peer.tmp / f"controller-{len(instances)}.log"
        with log.open("w") as output:
            argv: list[str | Path] = [peer.binary, "controller", "daemonset", "--kubeconfig", peer.tmp / "kubeconfig"]
            instances.append(Instance(subprocess.Popen(argv, stderr=output), log))
        return instances[-1]

    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(add_nodes, [range(first, nodes, 4) for first in range(4)]))
        container = {"name": "main", "image": "one", "resources": {"requests": {"cpu": "500m"}}}
        pod = {"nodeSelector": {"role": "edge"}, "terminationGracePeriodSeconds": 0, "containers": [container]}
        template = {"metadata": {"labels": {"app": "a"}}, "spec": pod}
        spec = {"selector": {"matchLabels": {"app": "a"}}, "template": template}
        peer.apply({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "a"}, "spec": spec})
        yield start
        assert not [instance for instance in instances if "forbidden" in instance.log.read_text()]
    except BaseException:
        print(*(instance.log.read_text()[-3000:] for instance in instances), sep="\n")
        raise
    finally:
        for instance in instances:
            instance.process.kill()
            instance.process.wait()
        # kubectl would delete these one by one. The next test's controller must not find this DaemonSet.
        own = f"v1/namespaces/{peer.namespace}"
        for path in [LEASE, f"/apis/apps/{own}/daemonsets", f"/api/{own}/pods", "/api/v1/nodes"]:
            admin().request(path, "DELETE")


def pods(peer: Peer) -> list[Doc]:
    return json.loads(admin().get(f"/api/v1/namespaces/{peer.namespace}/pods"))["items"]


def images(peer: Peer) -> list[str]:
    return sorted(pod["spec"]["containers"][0]["image"] for pod in pods(peer))


def make_ready(peer: Peer, some: list[Doc]) -> None:
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    for pod in some:
        path = f"/api/v1/namespaces/{peer.namespace}/pods/{pod['metadata']['name']}/status"
        admin().send("PATCH", path, {"status": status})


def await_status(peer: Peer, **wanted: int) -> None:
    def matches() -> bool:
        status = peer.get("daemonset/a")["status"]
        assert {field: status.get(field, 0) for field in wanted} == wanted, status
        return True

    wait_for(f"the status {wanted}", matches)


def test_one_pod_a_node_across_a_kill(peer: Peer) -> None:
    with cluster(peer, 600, 550) as start:
        first = start()
        first.says("holding")
        start().says("waiting for Lease")
        wait_for("the first pod", lambda: pods(peer))
        first.process.kill()
        await_status(peer, desiredNumberScheduled=550, currentNumberScheduled=550, updatedNumberScheduled=550)
        made = pods(peer)
        assert collections.Counter(pod["spec"]["nodeName"] for pod in made) == {f"n{n}": 1 for n in range(550)}
        make_ready(peer, made[:7])
        await_status(peer, numberReady=7, numberAvailable=7, numberUnavailable=543, numberMisscheduled=0)
        assert not [log for log in peer.tmp.glob("*.log") if "SuccessfulDelete" in log.read_text()]


def test_rolling_update_undo_and_handover(peer: Peer) -> None:
    def await_images(wanted: list[str]) -> None:
        wait_for(f"the images {wanted}", lambda: images(peer) == sorted(wanted))

    def roll(old: str, new: str) -> None:
        for done in range(1, 4):
            await_images([new] * done + [old] * (3 - done))
            await_status(peer, updatedNumberScheduled=done, currentNumberScheduled=3, numberAvailable=2)
            make_ready(peer, [pod for pod in pods(peer) if pod["status"]["phase"] == "Pending"])
        peer.kubectl("rollout", "status", "daemonset/a", f"--timeout={DEADLINE}s")

    with cluster(peer, 4, 3) as start:
        first = start()
        await_status(peer, currentNumberScheduled=3, observedGeneration=1)
        make_ready(peer, pods(peer))
        await_status(peer, numberAvailable=3)
        second = start()
        second.says("waiting for Lease")
        peer.kubectl("set", "image", "daemonset/a", "main=two")
        roll("one", "two")
        assert "Successful" not in second.log.read_text()
        first.process.terminate()
        assert first.process.wait(DEADLINE) == 0
        assert "rolled back" in peer.kubectl("rollout", "undo", "daemonset/a").stdout
        roll("two", "one")
        assert peer.kubectl("rollout", "history", "daemonset/a").stdout.split()[3::2] == ["2", "3"]

        peer.kubectl("taint", "node", "n0", "a=b:NoSchedule")
        await_status(peer, desiredNumberScheduled=2, numberMisscheduled=1)
        peer.kubectl("label", "node/n0", "role-")
        await_status(peer, desiredNumberScheduled=2, numberMisscheduled=0)
        admin().send("PATCH", "/api/v1/nodes/n3/status", {"status": {"allocatable": {"cpu": "100m"}}})
        peer.kubectl("label", "node/n3", "role=edge", "--overwrite")
        wait_for("the event", lambda: "FailedPlacement" in peer.kubectl("describe", "daemonset/a").stdout)
        admin().send("PATCH", "/api/v1/nodes/n3/status", {"status": {"allocatable": {"cpu": "1"}}})
        await_status(peer, desiredNumberScheduled=3, currentNumberScheduled=3)

        admin().send("PATCH", LEASE, {"spec": {"holderIdentity": "another"}})
        assert second.process.wait(DEADLINE) == 1
        second.says("another has taken it")
