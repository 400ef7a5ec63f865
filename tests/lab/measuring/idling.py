"""A node whose ten pods do nothing."""

import json
import sys
import time
from collections.abc import Callable

from instance import NODE_IP, run

from .subject import NAMESPACE, Subject, pod
from .usage import Doc

# A standalone node's idle timers all divide this. In a cluster, mounted ConfigMaps are also checked once a minute.
TICK_SECONDS = 20
COUNTERS = f"""table ip measure
delete table ip measure
table ip measure {{
    chain count {{
        type filter hook input priority 0
        ip daddr {NODE_IP} tcp dport 6443 counter
        ip saddr {NODE_IP} tcp sport 6443 counter
    }}
}}
"""


def control_bytes() -> int:
    """IP bytes in both directions. Only a node is given the API server at this address."""
    rules = [
        item["rule"] for item in json.loads(run("nft", "-j", "list table ip measure"))["nftables"] if "rule" in item
    ]
    return sum(rule["expr"][-1]["counter"]["bytes"] for rule in rules)


def watch(subject: Subject, settle: float, seconds: float) -> Doc:
    time.sleep(settle)
    return subject.usage.idle(seconds) | subject.usage.memory()


def sleeping_pods(subject: Subject) -> list[Doc]:
    subject.warm_up()
    return [pod(f"idle-{index}") for index in range(10)]


def probed_pods(subject: Subject) -> list[Doc]:
    """Each serves a ConfigMap of its own, and has two probes with the default period of 10 s."""
    container = {
        "readinessProbe": {"httpGet": {"port": 80, "path": "/mood"}},
        "livenessProbe": {"tcpSocket": {"port": 80}},
        "volumeMounts": [{"name": "settings", "mountPath": "/settings"}],
    }
    pods = []
    for name in (f"probed-{index}" for index in range(10)):
        metadata = {"name": name, "labels": {"lab": "measure"}}
        settings = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"mood": "idle"}}
        subject.api.call("POST", f"{NAMESPACE}/configmaps", settings)
        volume = {"name": "settings", "configMap": {"name": name}}
        pods.append(pod(name, container, "exec httpd -f -h /settings", volumes=[volume]))
    return pods


def idle(subject: Subject) -> Doc:
    settings = subject.settings
    began, done = subject.create(*sleeping_pods(subject))
    figures = {"all_ready_s": round(done - began, 3)} | watch(subject, settings.settle, settings.window)
    # Afterwards, because answering costs the agent CPU time and memory.
    if (before := subject.allocations()) is not None:
        time.sleep(seconds := min(settings.window, 60 if subject.in_cluster else TICK_SECONDS))
        figures["allocations_per_min"] = subject.allocations_since(before, seconds / 60)
    return figures


def probes(subject: Subject) -> Doc:
    subject.create(*probed_pods(subject))
    # Only coracle in a cluster polls ConfigMaps. It does so once a minute, which the default window then spans.
    window = subject.settings.window / (1 if subject.in_cluster and subject.info["binary"] else 3)
    return watch(subject, subject.settings.settle / 2, window)


def traffic(pods: Callable[[Subject], list[Doc]], subject: Subject) -> Doc:
    subject.create(*pods(subject))
    run("nft", "-f", "-", stdin=COUNTERS)
    time.sleep(subject.settings.settle)
    before, began = control_bytes(), time.monotonic()
    time.sleep(subject.settings.traffic_window)
    if not (sent := control_bytes() - before):
        sys.exit(f"measure: traffic is counted only for a node that reaches the API server at {NODE_IP}")
    return {"control_mb_per_day": round(sent * 86400 / (time.monotonic() - began) / 1e6, 2)}
