"""A coracle node in a guest."""

import json
import shlex
from typing import Any

from machine import Guest

MANIFESTS = "/etc/coracle/manifests"
# Kernel threads have no program.
TRACES = """
find /sys/fs/cgroup -type d
ls /sys/class/net
cut -d' ' -f2 /proc/mounts
for process in /proc/[0-9]*; do if [ -e $process/exe ]; then read -r name <$process/comm && echo $name; fi; done; true
"""


class Node:
    """coracle with its default folders. Pods go by the names in their manifests."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        guest.sh(f"rm -rf /var/lib/coracle /var/log/pods /tmp/agent.log {MANIFESTS}; mkdir -p {MANIFESTS}")
        self.before = guest.sh(TRACES)

    def start(self, *flags: str) -> None:
        self.guest.sh(f"setsid coracle run {shlex.join(flags)} >>/tmp/agent.log 2>&1 & echo $! >/tmp/agent.pid")
        self.guest.wait("coracle pods")

    def kill(self) -> None:
        self.guest.sh("kill -9 $(cat /tmp/agent.pid)")
        self.guest.wait("test ! -e /proc/$(cat /tmp/agent.pid)/exe")

    def apply(self, name: str, manifest: dict[str, object]) -> None:
        self.guest.write(f"{MANIFESTS}/{name}.json", json.dumps(manifest))

    def add(self, name: str, script: str, pod: dict[str, object] | None = None, **container: object) -> None:
        """A pod that runs `script` once, in a container called `main`, by default on the guest's own busybox."""
        main = {"name": "main", "image": "host", "command": ["sh", "-ec", script], **container}
        spec = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [main], **(pod or {})}
        metadata = {"name": name, "labels": {"app": name}}
        self.apply(name, {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})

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

    def reset(self) -> None:
        """The guest's cgroups, links, mounts and programs must be as they were."""
        self.guest.sh("coracle reset")
        self.guest.wait(TRACES, lambda traces: traces == self.before)
