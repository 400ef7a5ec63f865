"""Cgroups by name, in every hierarchy at once."""

import contextlib
import os
from pathlib import Path

from instance import kill_all, wait_for


def hierarchies() -> list[tuple[Path, str, str]]:
    """Mount point, file system type and options of each cgroup hierarchy."""
    rows = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    return [
        (Path(row[1]), row[2], row[3])
        for row in rows
        if row[2] in ("cgroup", "cgroup2") and row[1].startswith("/sys/fs/cgroup")
    ]


def make_cgroup(name: str) -> None:
    for root, kind, options in hierarchies():
        path = root / name
        path.mkdir(exist_ok=True)
        if kind == "cgroup" and "cpuset" in options:
            for file in ("cpuset.cpus", "cpuset.mems"):
                (path / file).write_text((path.parent / file).read_text())
        if kind == "cgroup2" and path.parent != root:
            available = (path.parent / "cgroup.controllers").read_text().split()
            (path.parent / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in available))


def join_cgroup(name: str, pid: int = 0) -> None:
    for root, _, _ in hierarchies():
        (root / name / "cgroup.procs").write_text(str(pid))


def cgroup_tree(name: str) -> list[Path]:
    """The cgroup and its descendants in every hierarchy, children first."""
    return [Path(path) for root, _, _ in hierarchies() for path, _, _ in os.walk(root / name, topdown=False)]


def cgroup_pids(name: str) -> set[int]:
    pids: set[int] = set()
    for path in cgroup_tree(name):
        with contextlib.suppress(OSError):
            pids.update(map(int, (path / "cgroup.procs").read_text().split()))
    return pids - {0}


def remove_cgroup(name: str) -> None:
    def removed() -> bool:
        for path in cgroup_tree(name):
            with contextlib.suppress(OSError):
                path.rmdir()
        return not cgroup_tree(name)

    for path in cgroup_tree(name):
        with contextlib.suppress(OSError):
            if (path / "freezer.state").exists():
                (path / "freezer.state").write_text("THAWED")
    kill_all(lambda: cgroup_pids(name))
    wait_for(f"cgroup {name} to go", removed, 30)
