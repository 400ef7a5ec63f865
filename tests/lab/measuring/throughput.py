"""Moving bulk: an image into the store, and a container's output into its log."""

import os
import re
import sys
import threading

from instance import wait_for

from . import heavy_images
from .subject import NAMESPACE, PATIENCE, Subject, mark, pod
from .usage import Doc, field, proc

UNITS = {"ms": 0.001, "s": 1, "m": 60}
LINE_BYTES = 100


def total(pids: list[int], file: str, key: str) -> int:
    return sum(field(proc(pid, file), key) for pid in pids)


def reported_seconds(subject: Subject, name: str, image: str) -> float | None:
    """The pull's length by the node's own event, which leaves the start of the pod out."""
    uid = subject.api.call("GET", f"{NAMESPACE}/pods/{name}")["metadata"]["uid"]
    for event in subject.api.call("GET", f"{NAMESPACE}/events?fieldSelector=involvedObject.uid%3D{uid}")["items"]:
        if found := re.match(rf'Successfully pulled image "{re.escape(image)}" in ([\d.ms]+)', event["message"]):
            return sum(float(number) * UNITS[unit] for number, unit in re.findall(r"([\d.]+)(ms|s|m)", found[1]))
    return None


def pull(kind: str, subject: Subject) -> Doc:
    """The node must not have the image yet."""
    usage, name, image = subject.usage, f"pull-{kind}", heavy_images.push(kind, subject.settings.megabytes)
    subject.warm_up()
    os.sync()
    pids, done = usage.node_side(), threading.Event()
    anonymous = [total(pids, "status", "RssAnon")]

    def sample() -> None:
        while not done.wait(0.02):
            anonymous.append(total(pids, "status", "RssAnon"))

    threading.Thread(target=sample, daemon=True).start()
    cpu = usage.cpu_ms()
    began, _ = subject.create(pod(name, {"image": image["image"]}))
    cpu = usage.cpu_ms() - cpu
    done.set()
    wait_for("the event of the pull", lambda: reported_seconds(subject, name, image["image"]), 60)
    return image | {
        "seconds": reported_seconds(subject, name, image["image"]),
        "create_to_first_instruction_s": round(usage.first_instruction(name) - began, 3),
        "node_cpu_s": round(cpu / 1000, 3),
        "added_anon_mib": round((max(anonymous) - anonymous[0]) / 1024, 1),
    }


def logs(subject: Subject) -> Doc:
    """One container writes short lines as fast as they are taken."""
    usage, megabytes = subject.usage, subject.settings.megabytes
    script = f"""yes {"x" * (LINE_BYTES - 1)} | head -n {10**6 // LINE_BYTES} >/dev/shm/lines
        sleep 999999 & sleep 3
        {mark("flood-began")}; sleep 999999 &
        cat $(yes /dev/shm/lines | head -n {megabytes})
        {mark("flood-ended")}; exec sleep 999999"""
    subject.warm_up()
    written = total(usage.node_side(), "io", "wchar")
    subject.create(pod("flood", script=script))
    cpu = usage.own_cpu_ms()
    wait_for("the flood to end", lambda: "flood-ended" in usage.workloads(), PATIENCE)
    cpu, marks = usage.own_cpu_ms() - cpu, usage.workloads()
    if total(usage.node_side(), "io", "wchar") - written < megabytes * 10**6:
        sys.exit("measure: the node wrote less than the container did, so it lost lines")
    return {
        "mb_per_s": round(megabytes / (marks["flood-ended"] - marks["flood-began"]), 1),
        "node_cpu_s": round(cpu / 1000, 3),
    }
