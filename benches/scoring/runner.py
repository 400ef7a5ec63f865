"""Runs each step on a new node of a lab of its own, so that no step inherits another's state or failure."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self

from .plan import Doc, Step

LAB_TOOLS = Path(__file__).resolve().parents[2] / "tests/lab"


class Failure(Exception):
    pass


def run_program(*argv: object) -> None:
    done = subprocess.run([str(word) for word in argv], text=True, capture_output=True, check=False)
    if done.returncode:
        raise Failure(f"`{argv[0]}` failed: {done.stderr.strip()}")


class Runner:
    def __init__(self, binary: Path, out: Path, measure_flags: list[str], patience: float, tag: str = "") -> None:
        """Runners that work at the same time need different tags."""
        self.logs, self.measure_flags, self.patience = out / "logs", measure_flags, patience
        self.logs.mkdir(exist_ok=True)
        self.scratch = Path(tempfile.mkdtemp(prefix="coracle-budgets-", dir="/var/tmp"))
        # A copy shares no page with another node that runs the same file, which would lower the PSS.
        self.binary = shutil.copy(binary, self.scratch / "coracle")
        self.environment = {"LAB": f"budgets-{os.getpid()}"} | dict(os.environ)
        self.environment["LAB"] += tag
        self.home: Path | None = None
        self.disk: Path | None = None
        self.has_cluster = False
        self.nodes = 0
        self.child: subprocess.Popen[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Another thread may be in the middle of a step.
        if (child := self.child) and child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
        self.down()
        shutil.rmtree(self.scratch)

    def call(self, tool: str, *argv: object, **variables: str) -> str:
        command, pipe = [str(LAB_TOOLS / tool), *map(str, argv)], subprocess.PIPE
        environment = self.environment | variables
        with subprocess.Popen(command, env=environment, text=True, stdout=pipe, stderr=pipe, process_group=0) as child:
            self.child = child
            try:
                output, errors = child.communicate(timeout=self.patience)
            except subprocess.TimeoutExpired:
                raise Failure(f"`{tool} {argv[0]}` took more than {self.patience:.0f} s") from None
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
        if child.returncode:
            raise Failure(errors.strip() or f"`{tool} {argv[0]}` ended with {child.returncode}")
        return output.strip()

    def down(self) -> None:
        self.home = None
        try:
            self.remove_disk()
            self.call("lab", "down")
        except Failure as failure:
            print(f"cannot remove the lab {self.environment['LAB']}: {failure}")
            self.environment["LAB"] += "x"

    def up(self, with_cluster: bool) -> Path:
        if self.home and self.has_cluster != with_cluster:
            self.down()
        if not self.home:
            self.home = Path(self.call("lab", "up", *([] if with_cluster else ["--registry-only"])))
            self.has_cluster = with_cluster
        return self.home

    def add_disk(self, point: Path) -> None:
        """A new ext4 with a journal, as on a card."""
        image = self.scratch / "disk"
        point.mkdir(exist_ok=True)
        run_program("mkfs.ext4", "-qj", "-E", "lazy_itable_init=0,lazy_journal_init=0", image, "2G")
        run_program("mount", "-o", "loop", image, point)
        self.disk = point
        image.unlink()

    def remove_disk(self) -> None:
        point, self.disk = self.disk, None
        if point:
            run_program("umount", "--lazy", point)

    def run(self, step: Step) -> Doc:
        """The step's figures, or an `error`."""
        try:
            return self.attempt(step)
        except (Failure, OSError, ValueError) as failure:
            kept = self.logs / step.name.replace("/", "-")
            logs = self.home.glob("nodes/*/*.log") if self.home else []
            with contextlib.suppress(OSError):
                kept.write_text("\n".join([str(failure), *(log.read_text(errors="replace") for log in logs)]))
            self.down()
            return {"error": str(failure).strip().rpartition("\n")[2][:300]}

    def attempt(self, step: Step) -> Doc:
        home = self.up(step.needs_cluster)
        if step.needs_own_disk:
            self.add_disk(home / "nodes")
        # The kernel is still freeing the last node's namespaces and files.
        os.sync()
        time.sleep(1)
        if step.subject == "reference":
            return dict(json.loads(self.call("measure", step.section, *self.measure_flags))[step.section])
        self.nodes += 1
        name = f"node-{self.nodes}"
        kind = ["kubelet"] if step.subject == "kubelet" else ["coracle", self.binary]
        self.call("lab", "node", *kind, name, LAB_NODE_FLAGS=self.node_flags(name))
        report = json.loads(
            self.call("measure", "node", "--sections", step.section, "--leave-pods", *self.measure_flags)
        )
        self.call("lab", "node-stop", name)
        shutil.rmtree(home / "nodes" / name)
        self.remove_disk()
        if self.has_cluster:
            for path in (f"nodes/{name}", "namespaces/default/pods?gracePeriodSeconds=0"):
                self.call("lab", "exec", "kubectl", "delete", "--raw", f"/api/v1/{path}")
            if step.section == "probes":
                self.call("lab", "exec", "kubectl", "delete", "configmaps", "--selector=lab=measure", "--wait=false")
        return dict(report[step.section]) | {key: report[key] for key in ("node", "executables", "empty")}

    def node_flags(self, name: str) -> str:
        """The node alone reaches the API server at the lab's own address, where `measure` counts its bytes."""
        if not self.has_cluster:
            return ""
        config = self.scratch / "node.kubeconfig"
        config.write_text(Path(self.call("lab", "kubeconfig", name)).read_text().replace("127.0.0.1", "10.200.0.1"))
        return f"--kubeconfig={config}"
