"""The running node that is being measured, and the pods that it is given."""

import json
import sys
import time
from dataclasses import dataclass

import images
from instance import PKI, wait_for
from nodes import Node

from .api import Api
from .usage import Doc, Usage

IMAGE = f"{images.REGISTRY}/busybox:1"
NAMESPACE = "/api/v1/namespaces/default"
PODS = f"{NAMESPACE}/pods"
OBEDIENT = "trap exit TERM; sleep 999999 & wait"  # ends at once when asked to
PATIENCE = 600


@dataclass
class Settings:
    samples: int
    settle: float
    window: float
    traffic_window: float
    megabytes: int


def mark(name: str) -> str:
    """Shell that keeps the present time in its programs' environment, so that a pod needs no volume to report it."""
    return f"export LAB_MARK={name}:$EPOCHREALTIME"


def pod(name: str, container: Doc | None = None, script: str = "exec sleep 999999", **spec: object) -> Doc:
    main = {"name": "main", "image": IMAGE, "command": ["sh", "-c", f"{mark(name)}; {script}"]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"lab": "measure"}},
        "spec": {"terminationGracePeriodSeconds": 1, **spec, "containers": [main | (container or {})]},
    }


class Subject:
    def __init__(self, settings: Settings) -> None:
        if not Node.running():
            sys.exit("measure: needs `lab up` and a running node")
        self.settings, self.node, self.api = settings, Node.running()[0], Api()
        self.usage = Usage(self.node)
        self.info = json.loads((self.node.dir / "node.json").read_text())
        self.in_cluster = PKI.exists()
        if self.api.call("GET", "/api/v1/pods")["items"]:
            sys.exit("measure: the cluster must have no pods")

    def create(self, *pods: Doc) -> tuple[float, float]:
        """Returns when the creation began and when the last pod was seen Ready."""
        names = {one["metadata"]["name"] for one in pods}
        with self.api.watch_ready(PODS) as ready:
            began = time.time()
            for one in pods:
                self.api.call("POST", PODS, one | {"spec": one["spec"] | {"nodeName": self.node.name}})
            wait_for("pods to be Ready", lambda: ready.keys() >= names, PATIENCE)
        return began, max(ready[name] for name in names)

    def clear(self) -> None:
        for path in self.node.manifests.glob("static-*.json"):
            path.unlink()
        for kind in ("pods", "configmaps"):
            self.api.call("DELETE", f"{NAMESPACE}/{kind}?labelSelector=lab%3Dmeasure")
        wait_for("pods to go", lambda: not self.api.call("GET", f"{PODS}?limit=1")["items"], PATIENCE)
        wait_for("workloads to end", lambda: not self.usage.workloads(), PATIENCE)

    def warm_up(self) -> None:
        """Caches the image and sets up the pod network."""
        self.create(pod("warm-up", script=OBEDIENT))
        self.clear()

    def allocations(self) -> int | None:
        """The agent's count so far. The kubelet has none, and nor has an older coracle."""
        return self.node.metric("coracle_heap_allocations_total") if self.info["binary"] else None

    def allocations_since(self, before: int | None, parts: float) -> int | None:
        """Divided by `parts`, and without the cost of asking."""
        now, again = self.allocations(), self.allocations()
        if before is None or now is None or again is None:
            return None
        return max(round((now - before - (again - now)) / parts), 0)
