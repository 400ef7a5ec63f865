"""Where a lab instance keeps things, and how programs run in it."""

import contextlib
import ctypes
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

LAB = os.environ.get("LAB", "lab")
TOOLS = Path(os.environ.get("LAB_TOOLS", "/var/tmp/coracle-lab-tools")).resolve()
HOME = Path(os.environ.get("LAB_HOME", "/var/tmp/coracle-lab")).resolve() / LAB
PKI = HOME / "pki"
INSTANCE = f"coracle-lab-{LAB}"  # names the network namespace and the top cgroup
NETNS = Path("/run/netns") / INSTANCE
NODE_IP = "10.200.0.1"
CLUSTER_DNS = "10.96.0.10"
CLONE_NEWNET = 0x40000000


def run(*argv: object, stdin: str = "") -> str:
    done = subprocess.run([str(arg) for arg in argv], input=stdin, text=True, capture_output=True)
    if done.returncode:
        sys.exit(f"lab: {shlex.join(done.args)} failed:\n{done.stderr}")
    return done.stdout


def succeeds(*argv: str) -> bool:
    return subprocess.run(argv, capture_output=True).returncode == 0


def poll(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def wait_for(what: str, condition: Callable[[], object], seconds: float = 180) -> None:
    if not poll(condition, seconds):
        sys.exit(f"lab: timed out waiting for {what}; logs are under {HOME}")


def write(path: Path, content: object) -> Path:
    """Writes text as it is and anything else as JSON, which YAML readers accept."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return path


def flags(**options: object) -> list[str]:
    return [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]


def extra(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def spawn(log: Path, *argv: object, before: Callable[[], None] | None = None) -> int:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as out:
        return subprocess.Popen(
            [str(arg) for arg in argv],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=out,
            cwd="/",
            start_new_session=True,
            preexec_fn=before,
        ).pid


def kill_all(find: Callable[[], set[int]]) -> None:
    def gone() -> bool:
        pids = find()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids

    wait_for("processes to exit", gone, 60)


def enter_network(namespace: Path) -> None:
    with namespace.open() as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), CLONE_NEWNET):
            sys.exit(f"lab: setns: {os.strerror(ctypes.get_errno())}")


def enter() -> None:
    """Moves this process into the lab's network namespace and sets up its environment."""
    if not NETNS.exists():
        sys.exit(f"lab: instance {LAB!r} is not up")
    enter_network(NETNS)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(
        PATH=f"{TOOLS}/bin:{os.environ['PATH']}:/usr/sbin:/sbin",
        LAB_NODE_IP=NODE_IP,
        KUBECONFIG=str(HOME / "admin.kubeconfig"),
        KUBECACHEDIR=str(HOME / "kubecache"),
    )


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def members() -> set[int]:
    """The processes in the lab's network namespace."""
    return set(map(int, run("ip", "netns", "pids", INSTANCE).split()))
