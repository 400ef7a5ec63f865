"""The budgets, and how a run's figures stand against them. No I/O."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .plan import Doc

MODES = ("cluster", "standalone")
AIM, MUST, MISSED, SHORT, UNJUDGED = "aim met", "met", "MISSED", "short of aim", "not judged"
MIB = 2**20
# A slope is a quotient of differences, which magnifies their noise.
SLOPE_TOLERANCE = 1.25

# A subject's figure, or nothing if it was not measured.
Figure = Callable[[str], float | None]


@dataclass(frozen=True)
class Bound:
    """At most `amount` in the row's unit, or the peer's figure divided by `divisor`."""

    label: str
    amount: float | None = None
    divisor: float | None = None

    def limit(self, peer: float | None) -> float | None:
        return peer / self.divisor if self.divisor and peer is not None else self.amount


@dataclass(frozen=True)
class Cell:
    value: float | None
    verdict: str


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    peer: float | None
    cells: list[Cell]
    must: Bound | None
    aim: Bound | None
    # Whether a ratio to the peer means something.
    compares: bool


def share(divisor: int) -> Bound:
    return Bound(f"1/{divisor}" if divisor > 1 else "the peer's", divisor=divisor)


def verdict(value: float | None, peer: float | None, must: Bound | None, aim: Bound | None) -> str:
    if value is None or not (must or aim):
        return ""
    must_limit, aim_limit = must.limit(peer) if must else math.inf, aim.limit(peer) if aim else None
    if must_limit is None:
        return UNJUDGED
    if value > must_limit:
        return MISSED
    if aim_limit is not None and value <= aim_limit:
        return AIM
    return MUST if must else SHORT


def row(
    title: str, unit: str, figure: Figure, must: Bound | None = None, aim: Bound | None = None, compares: bool = True
) -> Row:
    peer = figure("kubelet")
    cells = [Cell(value, verdict(value, peer, must, aim)) for value in map(figure, MODES)]
    return Row(title, unit, peer, cells, must, aim, compares)


def lookup(results: Doc, section: str, *keys: str, scale: float = 1) -> Figure:
    def figure(subject: str) -> float | None:
        found: Any = results["steps"].get(f"{subject}/{section}")
        for key in keys:
            found = found.get(key) if found else None
        return None if found is None else float(found * scale)

    return figure


def growth(title: str, *figures: Figure) -> list[Row]:
    """From the figures for 10, 50 and 110 pods."""

    def derived(formula: Callable[[float, float, float], float | None], subject: str) -> float | None:
        values = [value for figure in figures if (value := figure(subject))]
        return formula(*values) if len(values) == 3 else None

    whole = partial(derived, lambda few, _, full: full / few)
    slope = partial(derived, lambda few, half, full: (full - half) / 60 / ((half - few) / 40) if half > few else None)
    steady = Bound(f"{SLOPE_TOLERANCE}", SLOPE_TOLERANCE)
    return [
        row(f"{title}, 110 pods over 10", "times", whole, Bound("11", 11), compares=False),
        row(f"{title}, each pod past 50 over each before", "times", slope, steady, compares=False),
    ]


def sizes(results: Doc) -> list[Row]:
    peer = lookup(results, "idle", "executables", "total_bytes", scale=1 / MIB)("kubelet")

    def size(title: str, count: int, peer: float | None) -> Row:
        return row(title, "MiB", lambda who: count / MIB if who in MODES else peer, Bound("6", 6), Bound("4", 4))

    others = (size(f"Executable, {name}", count, None) for name, count in results["other_binaries"].items())
    return [size("Executables", results["binary_bytes"], peer), *others]


def pulls(results: Doc) -> list[Row]:
    rows, at = [], partial(lookup, results)
    for kind, title in (("gzip", "gzip image"), ("zstd", "zstd image"), ("large", "one large layer")):
        room = 16 + (at(f"pull-{kind}", "window_mib")("cluster") or 0)
        memory = at(f"pull-{kind}", "added_anon_mib")
        if kind != "large":
            rows.append(row(f"Pull and unpack, {title}", "s", at(f"pull-{kind}", "seconds"), share(1)))
        rows.append(row(f"Anonymous memory added, {title}", "MiB", memory, Bound(f"{room:g}", room), compares=False))
    return rows


def judge(results: Doc) -> list[Row]:
    at = partial(lookup, results)
    podman, crun = at("podman", "pss_mib")("reference"), at("floor", "crun", "p50_ms")("reference")
    memory = [at(section, "pss_mib") for section in ("idle", "burst-50", "burst-110")]
    ready = [at("growth", count, "all_ready_s") for count in ("10", "50", "110")]
    static, serial = (at("starts", key, "p50_ms") for key in ("write_to_first_instruction", "create_to_ready"))
    log_rate, nothing = at("logs", "mb_per_s"), Bound("0", 0)

    def log_seconds(subject: str) -> float | None:
        rate = log_rate(subject)
        return 1000 / rate if rate else None

    return [
        *sizes(results),
        row("PSS, no pod", "MiB", at("idle", "empty", "pss_mib")),
        row("PSS, 10 pods", "MiB", memory[0], share(20), share(35)),
        row("PSS, 10 pods, beside podman", "MiB", lambda who: memory[0](who) if who in MODES else podman, share(1)),
        row("PSS, 50 pods", "MiB", memory[1], share(30), share(50)),
        row("PSS, 110 pods", "MiB", memory[2]),
        row("Idle CPU, 10 pods", "ms/min", at("idle", "cpu_ms_per_min"), share(100), share(300)),
        row("Idle disk writes", "kB/min", at("idle", "disk_write_bytes_per_min", scale=1e-3), nothing, nothing, False),
        row("Idle control-plane traffic", "MB/day", at("traffic", "control_mb_per_day"), share(1)),
        row("Manifest written to first instruction", "ms", static, share(4), Bound(f"`crun run`, {crun}", crun)),
        row("Pod created to Ready", "ms", serial, share(10), share(25)),
        row("50 pods at once, all Ready", "s", at("burst-50", "all_ready_s"), share(3), share(5)),
        row("Node CPU for those 50", "s", at("burst-50", "node_cpu_s"), share(6), share(15)),
        row("110 pods at once, all Ready", "s", at("burst-110", "all_ready_s")),
        *growth("PSS", *memory),
        *growth("Start time", *ready),
        row("With probes and ConfigMaps: PSS", "MiB", at("probes", "pss_mib")),
        row("With probes and ConfigMaps: CPU", "ms/min", at("probes", "cpu_ms_per_min")),
        row("With probes and ConfigMaps: traffic", "MB/day", at("traffic-probes", "control_mb_per_day")),
        *pulls(results),
        row("Logging 1 GB of 100-byte lines", "s", log_seconds, aim=share(1)),
        row("Heap allocations, an idle minute", "", at("idle", "allocations_per_min")),
        row("Heap allocations, a pod's start", "", at("starts", "allocations_per_pod")),
    ]
