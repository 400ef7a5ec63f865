"""How soon pods, and the node itself, start."""

import json
import time
from functools import partial
from statistics import median

from instance import wait_for, write
from nodes import start_node

from .subject import OBEDIENT, Subject, pod
from .usage import Doc, percentiles

GROWTH_ROUNDS = 9
GROWTH_PAUSE = 2  # for the kernel to free the namespaces, and the node to send its events


def fall_out_of_step(index: int) -> None:
    """With any periodic loop in the agent."""
    time.sleep(index * 0.618 % 1)


def starts(subject: Subject) -> Doc:
    """One pod at a time: through the API, and then through the manifest folder."""
    node, usage, samples = subject.node, subject.usage, subject.settings.samples
    subject.warm_up()
    to_run, to_ready, static, before = [], [], [], subject.allocations()
    for index in range(samples):
        began, done = subject.create(pod(f"serial-{index}"))
        to_run.append(usage.first_instruction(f"serial-{index}") - began)
        to_ready.append(done - began)
        fall_out_of_step(index)
    allocations = subject.allocations_since(before, samples)
    subject.clear()
    for index in range(samples // 2):
        draft = write(node.dir / "draft.json", pod(f"static-{index}"))
        began = time.time()
        draft.rename(node.manifests / f"static-{index}.json")
        static.append(usage.first_instruction(f"static-{index}") - began)
        fall_out_of_step(index)
    return {
        "create_to_first_instruction": percentiles(to_run),
        "create_to_ready": percentiles(to_ready),
        "write_to_first_instruction": percentiles(static),
        "allocations_per_pod": allocations,
    }


def burst(count: int, subject: Subject) -> Doc:
    usage = subject.usage
    subject.warm_up()
    cpu = usage.cpu_ms()
    began, done = subject.create(*(pod(f"burst-{index}") for index in range(count)))
    figures = {"all_ready_s": round(done - began, 3), "node_cpu_s": round((usage.cpu_ms() - cpu) / 1000, 3)}
    time.sleep(subject.settings.settle)
    return figures | {"all_running_s": round(max(usage.workloads().values()) - began, 3)} | usage.memory()


def growth(subject: Subject) -> Doc:
    """Bursts of each size in turn on one node, since a single one varies by a third."""
    subject.warm_up()
    times: dict[int, list[float]] = {10: [], 50: [], 110: []}
    for _ in range(GROWTH_ROUNDS):
        for count, samples in times.items():
            began, done = subject.create(*(pod(f"burst-{index}", script=OBEDIENT) for index in range(count)))
            samples.append(round(done - began, 3))
            subject.clear()
            time.sleep(GROWTH_PAUSE)
    return {str(count): {"all_ready_s": median(samples), "samples": samples} for count, samples in times.items()}


def restart(subject: Subject) -> Doc:
    """From the launch of the first node process to Ready, with the Node object deleted."""
    node, times = subject.node, []
    if not subject.in_cluster:
        return {}
    for _ in range(3):
        node.stop()
        subject.api.call("DELETE", f"/api/v1/nodes/{node.name}")
        time.sleep(1)
        with subject.api.watch_ready("/api/v1/nodes") as ready:
            start_node(node.name, subject.info["binary"])
            wait_for("the node to be Ready", partial(ready.__contains__, node.name))
        times.append(ready[node.name] - json.loads((node.dir / "node.json").read_text())["started"])
    subject.usage.holder = node.pid("holder")
    return percentiles(times)
