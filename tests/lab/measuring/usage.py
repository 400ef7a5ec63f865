"""What a node's processes use, read from /proc and its cgroup."""

import contextlib
import math
import os
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

from cgroups import hierarchies
from instance import wait_for
from nodes import Node

Doc = dict[str, Any]
MARK = re.compile(rb"LAB_MARK=([\w-]+):([\d.]+)")


def proc(pid: int, file: str) -> bytes:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{file}").read_bytes()
    return b""


def field(text: bytes, key: str) -> int:
    found = re.search(rb"^%b:\s*(\d+)" % key.encode(), text, re.MULTILINE)
    return int(found[1]) if found else 0


def percentiles(seconds: list[float]) -> Doc:
    ranked = sorted(seconds)
    return {
        "n": len(ranked),
        **{f"p{p}_ms": round(ranked[math.ceil(len(ranked) * p / 100) - 1] * 1000, 1) for p in (50, 95)},
    }


def cpu_cgroup(pid: int) -> str:
    """The cgroup that counts the process's CPU time, or nothing if the process has gone."""
    text = proc(pid, "cgroup").decode()
    found = re.search(r"cpuacct[^:]*:/(.*)", text) or re.search(r"^0::/(.*)", text, re.MULTILINE)
    return found[1] if found else ""


def cgroup_cpu_ms(cgroup: str) -> float:
    for root, _, options in hierarchies():
        if "cpuacct" in options:
            return int((root / cgroup / "cpuacct.usage").read_text()) / 1e6
    return int(Path("/sys/fs/cgroup", cgroup, "cpu.stat").read_text().split()[1]) / 1e3


class Usage:
    """Resource use of everything in a node's cgroup."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.holder = node.pid("holder")

    def pids(self) -> set[int]:
        root = next(root for root, kind, options in hierarchies() if kind == "cgroup2" or "pids" in options)
        pids: set[int] = set()
        for path, _, _ in os.walk(root / self.node.cgroup):
            with contextlib.suppress(OSError):
                pids.update(map(int, Path(path, "cgroup.procs").read_text().split()))
        return pids - {self.holder}

    def workloads(self) -> dict[str, float]:
        """Time of the first instruction of each running workload."""
        marks = (MARK.search(proc(pid, "environ")) for pid in self.pids())
        return {mark[1].decode(): float(mark[2]) for mark in marks if mark}

    def node_side(self) -> list[int]:
        return [pid for pid in self.pids() if not MARK.search(proc(pid, "environ"))]

    def first_instruction(self, name: str) -> float:
        wait_for(f"pod {name} to run", lambda: name in self.workloads())
        return self.workloads()[name]

    def memory(self) -> Doc:
        count, pss, total = Counter[str](), Counter[str](), Counter[str]()
        for pid in self.node_side():
            name, rollup = proc(pid, "comm").decode().strip(), proc(pid, "smaps_rollup")
            count[name] += 1
            pss[name] += field(rollup, "Pss")
            total.update({key: field(rollup, key) for key in ("Pss", "Pss_Anon", "Rss")})
        return {
            **{f"{key.lower()}_mib": round(kib / 1024, 2) for key, kib in total.items()},
            "by_program": {name: {"n": count[name], "pss_mib": round(kib / 1024, 1)} for name, kib in pss.items()},
        }

    def cpu_ms(self) -> float:
        return cgroup_cpu_ms(self.node.cgroup)

    def own_cpu_ms(self) -> float:
        """Without that of the running workloads."""
        cgroups = {cpu_cgroup(pid) for pid in self.pids() if MARK.search(proc(pid, "environ"))} - {""}
        return self.cpu_ms() - sum(map(cgroup_cpu_ms, cgroups))

    def counters(self) -> tuple[Counter[str], Counter[int]]:
        """Context switches by thread and bytes written to disk by process."""
        switches, written = Counter[str](), Counter[int]()
        for pid in self.node_side():
            written[pid] = field(proc(pid, "io"), "write_bytes")
            with contextlib.suppress(OSError):
                for tid in os.listdir(f"/proc/{pid}/task"):
                    status = proc(pid, f"task/{tid}/status")
                    switches[tid] = sum(field(status, f"{kind}voluntary_ctxt_switches") for kind in ("", "non"))
        return switches, written

    def idle(self, seconds: float) -> Doc:
        (switches, written), cpu = self.counters(), self.own_cpu_ms()
        time.sleep(seconds)
        (switches_after, written_after), cpu_after = self.counters(), self.own_cpu_ms()
        deltas = {
            "cpu_ms": cpu_after - cpu,
            "context_switches": (switches_after - switches).total(),
            "disk_write_bytes": (written_after - written).total(),
        }
        return {f"{key}_per_min": round(value * 60 / seconds, 1) for key, value in deltas.items()}
