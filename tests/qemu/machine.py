"""A running guest, and a coracle node in it."""

import base64
import contextlib
import json
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from system import HERE, Target, run, system_for

DEADLINE = 240.0  # for each wait: the processor is emulated, and the host may be busy
MANIFESTS = "/etc/coracle/manifests"


class Guest:
    """A machine with no network card, driven through a virtio serial port."""

    def __init__(self, link: socket.socket) -> None:
        link.settimeout(DEADLINE)
        self.link, self.answers = link, link.makefile("rb")
        assert self.answers.readline() == b"ready\n", "the guest did not boot"

    def attempt(self, script: str) -> tuple[int, str]:
        """Runs a script with `sh -e`, and returns its exit code and both its outputs."""
        self.link.sendall(base64.b64encode(script.encode()) + b"\n")
        code, _, output = self.answers.readline().partition(b" ")
        assert code, "the guest has stopped"
        return int(code), base64.b64decode(output).decode(errors="replace")

    def sh(self, script: str) -> str:
        code, output = self.attempt(script)
        assert code == 0, f"`{script}` ended with {code}:\n{output}"
        return output

    def wait(self, script: str, holds: Callable[[str], bool] = lambda _: True) -> str:
        """Repeats a script until it succeeds with an output that `holds`."""
        deadline = time.monotonic() + DEADLINE
        while True:
            code, output = self.attempt(script)
            if code == 0 and holds(output):
                return output
            assert time.monotonic() < deadline, f"gave up waiting on `{script}`, which ends with {code}:\n{output}"
            time.sleep(0.5)


@contextlib.contextmanager
def boot(target: Target, binary: Path, memory_mib: int = 512, kernel_arguments: str = "") -> Iterator[Guest]:
    system = system_for(target)
    with tempfile.TemporaryDirectory(prefix="coracle-guest-") as folder:
        root, disk, console = (Path(folder, name) for name in ("root", "disk", "console"))
        shutil.copytree(system / "root", root)
        shutil.copy(HERE / "guest/init", root)
        shutil.copy(binary, root / "usr/bin/coracle")
        run("mkfs.ext4", "-q", "-d", root, disk, "512M")
        ours, theirs = socket.socketpair()
        options = {
            "-m": memory_mib,
            "-display": "none",
            "-nic": "none",
            "-serial": f"file:{console}",
            "-kernel": system / "kernel",
            "-initrd": system / "initramfs",
            "-append": f"console={target.console} quiet panic=-1 cryptomgr.notests {kernel_arguments}",
            "-drive": f"file={disk},format=raw,if=virtio,cache=unsafe",
            "-chardev": f"socket,id=control,fd={theirs.fileno()}",
        }
        command = [*target.qemu.split(), "-no-reboot", *(str(word) for pair in options.items() for word in pair)]
        command += ["-device", "virtio-serial-pci", "-device", "virtserialport,chardev=control"]
        with ours, subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]) as qemu:
            theirs.close()
            try:
                yield Guest(ours)
            except Exception as error:
                error.add_note(
                    f"--- the console ---\n{console.read_text(errors='replace') if console.exists() else ''}"
                )
                raise
            finally:
                qemu.kill()


class Node:
    """coracle with its default folders. Pods go by the names in their manifests."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        guest.sh(f"rm -rf /var/lib/coracle /var/log/pods /tmp/agent.log {MANIFESTS}; mkdir -p {MANIFESTS}")
        self.before = self.traces()

    def start(self) -> None:
        self.guest.sh("setsid coracle run >>/tmp/agent.log 2>&1 & echo $! >/tmp/agent.pid")
        self.guest.wait("coracle pods")

    def kill(self) -> None:
        self.guest.sh("kill -9 $(cat /tmp/agent.pid)")
        self.guest.wait("test ! -e /proc/$(cat /tmp/agent.pid)/exe")

    def add(self, name: str, script: str, pod: dict[str, object] | None = None, **container: object) -> None:
        """A pod that runs `script` once, in a container called `main` on the guest's own busybox."""
        main = {"name": "main", "image": "host", "command": ["sh", "-ec", script], **container}
        spec = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [main], **(pod or {})}
        manifest = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
        self.guest.sh(f"printf %s {shlex.quote(manifest)} >/tmp/draft; mv /tmp/draft {MANIFESTS}/{name}.json")

    def status(self, name: str, phase: str) -> Any:
        """Waits for the pod to reach `phase`."""

        def pick(listing: str) -> Any:
            pods = {pod["metadata"]["name"]: pod["status"] for pod in json.loads(listing)["items"]}
            return pods.get(f"{name}-guest", {})

        settled = (phase, "Succeeded", "Failed")
        status = pick(self.guest.wait("coracle pods -o json", lambda listing: pick(listing).get("phase") in settled))
        assert status["phase"] == phase, f"{status}\n{self.guest.attempt(f'coracle logs {name}-guest')[1]}"
        return status

    def run(self, name: str, script: str, pod: dict[str, object] | None = None, **container: object) -> str:
        """Adds a pod, and returns its log once it has succeeded."""
        self.add(name, script, pod, **container)
        self.status(name, "Succeeded")
        return self.guest.sh(f"coracle logs {name}-guest")

    def exec(self, name: str, script: str) -> tuple[int, str]:
        return self.guest.attempt(f"coracle exec {name}-guest -- sh -ec {shlex.quote(script)}")

    def traces(self) -> str:
        """The guest's cgroups, links, mounts and programs."""
        return self.guest.sh(TRACES)

    def reset(self) -> None:
        self.guest.sh("coracle reset")
        self.guest.wait(TRACES, lambda traces: traces == self.before)


TRACES = """
find /sys/fs/cgroup -type d
ls /sys/class/net
cut -d' ' -f2 /proc/mounts
for process in /proc/[0-9]*; do if [ -e $process/exe ]; then cat $process/comm || true; fi; done
"""
