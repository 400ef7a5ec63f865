"""What is measured, and in which order."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Doc = dict[str, Any]
TRAFFIC = ("traffic", "traffic-probes")


@dataclass(frozen=True)
class Step:
    """The subject is `kubelet`, coracle as `cluster` or `standalone`, or `reference`."""

    subject: str
    section: str

    @property
    def name(self) -> str:
        return f"{self.subject}/{self.section}"

    @property
    def needs_cluster(self) -> bool:
        return self.subject in ("kubelet", "cluster")

    @property
    def counts_traffic(self) -> bool:
        """Such a step takes long, and does not need the machine to itself."""
        return self.section in TRAFFIC

    @property
    def needs_own_disk(self) -> bool:
        """Its bursts follow deletions. An ext4 with no journal, as some VMs have, then searches long for each inode."""
        return self.section == "growth"

    def matches(self, word: str) -> bool:
        return word in (self.subject, self.section, self.name)


BOTH_MODES = ("idle", "starts", "burst-50", "probes", "burst-110")
# Each pair runs back to back, so that both meet the same machine.
STEPS = [
    *(Step("reference", section) for section in ("floor", "podman")),
    *(Step("standalone", section) for section in (*BOTH_MODES, "growth")),
    *(
        Step(subject, section)
        for section in (*BOTH_MODES, "pull-gzip", "pull-zstd", "logs")
        for subject in ("cluster", "kubelet")
    ),
    Step("cluster", "pull-large"),
    Step("cluster", "growth"),
    *(Step(subject, section) for section in TRAFFIC for subject in ("cluster", "kubelet")),
]


def chosen(only: list[str], quick: bool) -> list[Step]:
    if only:
        return [step for step in STEPS if any(map(step.matches, only))]
    return [step for step in STEPS if not (quick and step.section in ("burst-110", "growth"))]


def circumstances(binary: Path) -> Doc:
    """The machine, and the sizes of the binary and of those for other targets beside it."""
    cpu = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", cpu, re.MULTILINE)
    others = (binary.with_name(f"coracle-{target}") for target in ("aarch64", "armv7", "armv6"))
    return {
        "machine": {
            "cpu": model[1] if model else os.uname().machine,
            "cores": os.cpu_count(),
            "is_virtual": " hypervisor" in cpu,
            "has_sha": bool(re.search(r" (sha_ni|sha2)\b", cpu)),
            "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
            "kernel": os.uname().release.partition("-")[0],
            "cgroups": "v2" if Path("/sys/fs/cgroup/cgroup.controllers").exists() else "v1",
        },
        "binary_bytes": binary.stat().st_size,
        "other_binaries": {path.name.removeprefix("coracle-"): path.stat().st_size for path in others if path.exists()},
    }
