"""What a peer test gets: the binary, a scratch folder, a namespace in the lab's cluster, and a node on request."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import images
import nodes
from instance import HOME, NODE_IP, PKI

__all__ = [
    "BUSYBOX",
    "DEADLINE",
    "HOME",
    "NODE_IP",
    "PKI",
    "Doc",
    "Node",
    "Peer",
    "lab",
    "pod_manifest",
    "run",
    "wait_for",
]

BUSYBOX = f"{images.REGISTRY}/busybox:1"
DEADLINE = 180.0  # only a failing test spends it

T = TypeVar("T")
Doc = dict[str, Any]
Done = subprocess.CompletedProcess[str]


def run(*argv: object, stdin: str = "", check: bool = True, env: Mapping[str, str] | None = None) -> Done:
    """Runs a program to its end. `env` adds to the environment."""
    words = [str(word) for word in argv]
    environment = {**os.environ, **(env or {})}
    done = subprocess.run(
        words, input=stdin, capture_output=True, text=True, errors="replace", timeout=2 * DEADLINE, env=environment
    )
    assert not (check and done.returncode), f"{shlex.join(words)} ended with {done.returncode}:\n{done.stderr}"
    return done


def lab(*argv: object, stdin: str = "", check: bool = True, env: Mapping[str, str] | None = None) -> Done:
    """Runs one of the lab's commands, such as `apiserver stop`."""
    return run(Path(__file__).parent.parent / "lab/lab", *argv, stdin=stdin, check=check, env=env)


def wait_for(what: str, attempt: Callable[[], T | None], seconds: float = DEADLINE) -> T:
    """Repeats `attempt` until its result is true, and returns that. A failed assertion or look-up means "not yet"."""
    began = time.monotonic()
    while True:
        seen: object
        try:
            seen = result = attempt()
            if result:
                return result
        except (AssertionError, LookupError) as error:
            seen = error
        waited = time.monotonic() - began
        assert waited < seconds, f"gave up waiting for {what}; last saw {seen!r}"
        time.sleep(min(0.1 + waited / 4, 1))


class Node:
    """coracle as the lab's node."""

    def __init__(self, binary: Path, name: str, apart: bool = False) -> None:
        self.binary, self.name, self.apart = binary, name, apart
        self.sandbox = nodes.Node(name)
        self.manifests, self.state = self.sandbox.manifests, self.sandbox.state

    def start(self, *flags: object, wait: bool = True) -> None:
        """`flags` go after the lab's own. `wait` lasts until the node is Ready."""
        env = {"LAB_NODE_FLAGS": shlex.join(map(str, flags))}
        options = [*([] if wait else ["--no-wait"]), *(["--apart"] if self.apart else [])]
        lab("node", "coracle", self.binary, self.name, *options, env=env)

    def stop(self, keep_pods: bool = False) -> None:
        """Like a power cut, or with `keep_pods` the end of the agent alone."""
        lab("node-stop", self.name, *(["--keep-pods"] if keep_pods else []))

    def coracle(self, *argv: object, stdin: str = "", check: bool = True) -> Done:
        env = {"CORACLE_STATE_DIR": str(self.state)}
        return lab("node-exec", self.name, self.binary, *argv, stdin=stdin, check=check, env=env)

    def log(self) -> str:
        return (self.sandbox.dir / "agent.log").read_text(errors="replace")


class Peer:
    """One test's share of the lab."""

    def __init__(self, binary: Path) -> None:
        self.binary = binary
        self.namespace = f"peer-{secrets.token_hex(4)}"
        self.tmp = HOME / self.namespace
        self.tmp.mkdir()
        self.nodes: list[Node] = []
        if PKI.exists():
            self.kubectl("create", "namespace", self.namespace)
            wait_for("the default service account", lambda: self.get("serviceaccount/default"))

    def coracle(self, *argv: object, stdin: str = "", check: bool = True, env: Mapping[str, str] | None = None) -> Done:
        """Runs a command that needs no node, with a state folder under `tmp`."""
        env = {"CORACLE_STATE_DIR": str(self.tmp / "state"), **(env or {})}
        return run(self.binary, *argv, stdin=stdin, check=check, env=env)

    def start_node(self, *flags: object, name: str = "coracle", wait: bool = True, apart: bool = False) -> Node:
        """A node with a new state folder. With `apart`, or beside another, it has a network namespace of its own."""
        self.nodes.append(Node(self.binary, name, apart))
        self.nodes[-1].start(*flags, wait=wait)
        if wait and not PKI.exists():
            self.kubectl("create", "namespace", self.namespace)
        return self.nodes[-1]

    def kubectl(self, *argv: object, stdin: str = "", check: bool = True) -> Done:
        """As the administrator, in this test's namespace."""
        return run("kubectl", "--namespace", self.namespace, *argv, stdin=stdin, check=check)

    def get(self, *argv: str) -> Any:
        """The object, such as `pod/web`, or None if there is none."""
        return json.loads(self.kubectl("get", *argv, "--ignore-not-found", "--output=json").stdout or "null")

    def apply(self, manifest: Doc) -> None:
        self.kubectl("apply", "--filename=-", stdin=json.dumps(manifest))

    def run_pod(self, name: str, script: str, **spec: object) -> Any:
        """Runs a shell script in a container called `main` on the newest node, and returns the pod once it is Ready."""
        self.apply(pod_manifest(name, script, nodeName=self.nodes[-1].name, **spec))
        self.kubectl("wait", f"pod/{name}", "--for=condition=Ready", f"--timeout={DEADLINE}s")
        return self.get(f"pod/{name}")

    def close(self) -> None:
        """Leaves the lab ready for another test."""
        for node in self.nodes:
            lab("node-stop", node.name, check=False)
            shutil.rmtree(node.sandbox.dir, ignore_errors=True)
        if PKI.exists():
            lab("registry", "start")
            lab("apiserver", "start")
            self.kubectl("delete", "namespace", self.namespace, "--wait=false")
            self.kubectl("delete", "nodes", "--all")
            run("kubectl", "delete", "pods", "--all", "--all-namespaces", "--force", "--wait=false")
        shutil.rmtree(self.tmp)


def pod_manifest(name: str, script: str, **spec: object) -> Doc:
    containers: Sequence[Doc] = [{"name": "main", "image": BUSYBOX, "command": ["sh", "-c", script]}]
    spec = {"terminationGracePeriodSeconds": 1, "containers": containers, **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
