"""Runtimes that are not Kubernetes nodes: podman, and a bare OCI runtime."""

import contextlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator

import images
from instance import run, write
from nodes import Node

from .subject import Settings, pod
from .usage import Doc, Usage, percentiles


@contextlib.contextmanager
def sandbox(name: str) -> Iterator[Node]:
    if Node.running():
        sys.exit("measure: stop the running node first")
    node = Node(name)
    node.create()
    try:
        yield node
    finally:
        node.stop()


def podman_pods(settings: Settings) -> Doc:
    with sandbox("podman") as node:
        usage = Usage(node)
        config = write(
            node.dir / "containers.conf",
            f"""[containers]
default_ulimits = []
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "crun"
infra_image = "{images.REGISTRY}/pause:1"
[network]
network_config_dir = "{node.dir}/networks"
""",
        )
        command = node.inside("env", f"CONTAINERS_CONF={config}", "podman")

        def podman(*argv: object) -> None:
            subprocess.run([*command, *map(str, argv)], check=True, stdout=subprocess.DEVNULL, preexec_fn=node.join)

        def play(*names: str) -> tuple[float, float]:
            """Seconds until the last first instruction, and until the command returned."""
            manifest = write(node.dir / "pods.yaml", "\n---\n".join(json.dumps(pod(name)) for name in names))
            began = time.time()
            podman("kube", "play", manifest)
            returned = time.time() - began
            return max(map(usage.first_instruction, names)) - began, returned

        def clear() -> None:
            podman("pod", "rm", "--all", "--force", "--time=0")

        for name in ("busybox", "pause"):
            podman("pull", "--tls-verify=false", f"{images.REGISTRY}/{name}:1")
        play("warm-up")
        times = []
        for index in range(settings.samples // 4 + 1):
            clear()
            times.append(play(f"serial-{index}"))
        clear()
        cpu = usage.cpu_ms()
        running, _ = play(*(f"burst-{index}" for index in range(10)))
        return {
            "play_to_first_instruction": percentiles([first for first, _ in times]),
            "play_returns": percentiles([returned for _, returned in times]),
            "all_running_s": round(running, 2),
            "node_cpu_s": round((usage.cpu_ms() - cpu) / 1000, 3),
            **usage.idle(settings.window / 8),
            **usage.memory(),
        }


def floor(settings: Settings) -> Doc:
    with sandbox("floor") as node:
        usage, bundle = Usage(node), node.dir / "bundle"
        shutil.rmtree(bundle, ignore_errors=True)
        with tarfile.open(fileobj=io.BytesIO(images.busybox_layer())) as layer:
            layer.extractall(bundle / "rootfs")
        run("crun", "spec", "--bundle", bundle)
        spec = json.loads((bundle / "config.json").read_text())
        spec["process"].update(terminal=False, args=["/bin/true"])
        spec["linux"]["cgroupsPath"] = "/pods/floor"
        write(bundle / "config.json", spec)
        figures, runs = {}, settings.samples * 2
        for runtime in ("crun", "runc"):
            loop = (
                f"for i in $(seq {runs}); do t=$EPOCHREALTIME; "
                f"{runtime} run --bundle {bundle} floor; echo $t $EPOCHREALTIME; done"
            )
            cpu = usage.cpu_ms()
            output = subprocess.check_output(node.inside("bash", "-ec", loop), text=True, preexec_fn=node.join)
            times = [float(end) - float(began) for began, end in map(str.split, output.splitlines())]
            figures[runtime] = percentiles(times) | {"cpu_ms_per_run": round((usage.cpu_ms() - cpu) / runs, 1)}
        return figures
