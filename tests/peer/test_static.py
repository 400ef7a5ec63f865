"""A node with no cluster, and the lab's real registry."""

import json
import urllib.request
from pathlib import Path

from support import Node, Peer, wait_for

REGISTRY_ONLY = True
REGISTRY = "127.0.0.1:5000"


def write_pod(node: Node, name: str, image: str, policy: str = "Never", **container: object) -> None:
    main = {"name": "main", "image": f"{REGISTRY}/{image}:1", **container}
    spec = {"restartPolicy": policy, "terminationGracePeriodSeconds": 600, "containers": [main]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    (node.manifests / f"{name}.json").write_text(json.dumps(pod, indent=1))


def listed(node: Node, what: str) -> list[dict]:
    return json.loads(node.coracle(what, "-o", "json").stdout)["items"]


def log_of(node: Node, name: str) -> str:
    return wait_for(f"the log of {name}", lambda: node.coracle("logs", name, "-f").stdout)


def test_lab_images(peer: Peer) -> None:
    node = peer.start_node()
    script = "cd /data; find . | sort; cat kept replaced hardlink; readlink symlink; stat -c '%u:%g %a' owned"
    write_pod(node, "layers", "layers", command=["sh", "-c", script])
    write_pod(node, "multiarch", "multiarch")
    write_pod(node, "user", "busybox", command=["id"], securityContext={"runAsUser": 1234})
    write_pod(node, "shell", "busybox")
    write_pod(node, "pause", "pause")
    tree = ". ./hardlink ./kept ./opaque ./opaque/new ./owned ./replaced ./symlink"
    assert log_of(node, "layers").split() == f"{tree} lower upper upper kept 1234:2345 640".split()
    assert log_of(node, "multiarch") == "amd64\n"
    assert log_of(node, "user") == "uid=1234(app) gid=2345(app) groups=2345(app),3456(extra)\n"
    want = {"layers", "multiarch", "user", "shell"}, {"pause"}

    def in_phase(phase: str) -> set[str]:
        return {p["metadata"]["name"].split("-")[0] for p in listed(node, "pods") if p["status"]["phase"] == phase}

    wait_for("the phases", lambda: (in_phase("Succeeded"), in_phase("Running")) == want)


def test_add_edit_break_and_remove(peer: Peer) -> None:
    node = peer.start_node()
    greeting = "args={} cwd=/home/app uid=1234 gid=2345 GREETING=hello\n"

    def container() -> str:
        return listed(node, "pods")[0]["status"]["containerStatuses"][0]["containerID"]

    def faults() -> list[dict]:
        return [event for event in listed(node, "events") if event["reason"] == "FailedValidation"]

    write_pod(node, "app", "config", "Always")
    wait_for("the first log", lambda: node.coracle("logs", "app").stdout == greeting.format("default args"))
    first, manifest = container(), node.manifests / "app.json"

    manifest.write_text(manifest.read_text()[:150])
    [fault] = wait_for("an event", faults)
    assert (fault["type"], fault["count"]) == ("Warning", 1), fault
    assert "app.json:" in fault["message"], fault
    assert container() == first

    # With a grace period of 600 s, only the image's own stop signal ends the old pod in time.
    write_pod(node, "app", "config", "Always", args=["edited"])
    wait_for("the new log", lambda: node.coracle("logs", "app").stdout == greeting.format("edited"))
    assert container() != first
    manifest.unlink()
    wait_for("the pod to go", lambda: not listed(node, "pods"))
    assert len(faults()) == 1


def test_web_example(peer: Peer) -> None:
    node = peer.start_node()
    example = (Path(__file__).parents[2] / "examples/web/web.yaml").read_text()
    example = example.replace("busybox:1.37", f"{REGISTRY}/busybox:1")

    def page() -> str:
        try:
            return urllib.request.urlopen("http://10.200.0.1:8080/", timeout=5).read().decode()
        except OSError:
            return ""

    for words in ("Served by coracle", "Changed in place"):
        (node.manifests / "web.yaml").write_text(example.replace("Served by coracle", words))
        wait_for("the page", lambda words=words: words in page())
    assert [event["count"] for event in listed(node, "events") if event["reason"] == "Started"] == [1]
