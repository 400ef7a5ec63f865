"""What the Mesos tests share: real Mesos on the lab's node, and a scheduler with the manual's RBAC and no more."""

import json
import os
import re
import signal
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cgroups import cgroup_pids
from control_plane import kubeconfig
from support import NODE_IP, Doc, Node, Peer, run, wait_for

EXAMPLES = Path(__file__).parents[2] / "examples/mesos"
MASTER = "http://127.0.0.1:5050/master"
HOST = "edge1"
K = "k8s.mesosphere.io/"
RECORD = "coracle-mesos-default-scheduler"
LAB_ENV = {"LAB_SCHEDULER": "off", "LAB_KCM_FLAGS": "--controllers=*,-daemonset-controller"}


def fetch(url: str) -> str:
    try:
        with urllib.request.urlopen(url, timeout=10) as reply:
            return str(reply.read().decode())
    except OSError as error:
        raise AssertionError(f"{url}: {error}") from error


class Framework(Node):
    """Everything runs in the node's sandbox, and so ends with the test."""

    def __init__(self, peer: Peer) -> None:
        super().__init__(peer.binary, HOST)
        self.peer = peer
        peer.nodes.append(self)
        self.sandbox.create()
        rbac = (f"--filename={EXAMPLES}/{role}-rbac.yaml" for role in ("scheduler", "executor"))
        run("kubectl", "apply", *rbac)
        run("kubectl", "delete", "--namespace=kube-system", "--ignore-not-found", "configmap,lease", RECORD)

    def start_mesos(self, settings: Mapping[str, str] | None = None) -> None:
        # A busy machine may keep an executor from coming back within the usual two seconds.
        settings = {"HOSTNAME": HOST, "EXECUTOR_REREGISTRATION_TIMEOUT": "8secs", **(settings or {})}
        script = Path(__file__).parents[1] / "lab/mesos"
        variables = (f"MESOS_{name}={value}" for name, value in settings.items())
        self.sandbox.start("mesos", *variables, script, "run", self.sandbox.dir / "mesos")
        wait_for("the Mesos agent", lambda: self.ask("slaves")["slaves"][0]["active"])

    def start_scheduler(self, *flags: object, master: str = MASTER) -> None:
        own, executors = (kubeconfig(role, f"/CN=coracle-mesos-{role}") for role in ("scheduler", "executor"))
        node = (f"--state-dir={self.state}", f"--manifests={self.manifests}", f"--node-ip={NODE_IP}")
        self.sandbox.start(
            "scheduler",
            *(self.binary, "mesos", "scheduler", "--master", master, "--kubeconfig", own),
            *("--executor-kubeconfig", executors),
            *(f"--executor-arg={flag}" for flag in (*node, "--cgroup-parent=pods")),
            *flags,
        )

    def kill(self, role: str, number: int = signal.SIGKILL) -> None:
        """`role` is mesos, scheduler or executor."""

        def find() -> int | None:
            return self.process("mesos executor") if role == "executor" else self.sandbox.pid(role)

        pid = find()
        assert pid, f"no {role} runs"
        os.kill(pid, number)
        wait_for(f"the {role} to end", lambda: find() != pid)

    def process(self, words: str) -> int | None:
        """One of the node's processes whose command line has these words."""
        for pid in sorted(cgroup_pids(self.sandbox.cgroup)):
            try:
                if words in Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " "):
                    return pid
            except OSError:
                continue
        return None

    def ask(self, what: str) -> Any:
        return json.loads(fetch(f"{MASTER}/{what}"))

    def tasks(self, pod: str) -> list[Doc]:
        """Every task that the master has had for a pod."""
        return [task for task in self.ask("tasks")["tasks"] if task["name"] == f"{pod}.{self.peer.namespace}.pod"]

    def await_task(self, pod: str, state: str) -> Doc:
        """The pod's one task."""
        wait_for(f"{state} for {pod}", lambda: [task["state"] for task in self.tasks(pod)] == [state])
        return self.tasks(pod)[0]

    def log(self) -> str:
        """The executors', which this Mesos mixes with its own, and then the scheduler's."""
        logs = (self.sandbox.dir / f"{role}.log" for role in ("mesos", "scheduler"))
        lines = (line for log in logs if log.exists() for line in log.read_text(errors="replace").splitlines(True))
        return "".join(line for line in lines if re.match(r"\d{4}-|coracle:|thread|[EF]\d{4} ", line))

    def check_rights(self) -> None:
        assert "is forbidden: User" not in self.log()
