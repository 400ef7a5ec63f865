"""Reads the descriptions under targets/. Its README gives their keys."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from host import ROOT

TARGETS = ROOT / "targets"


def read(path: Path) -> dict[str, str]:
    """Lines of `key=value`. A key that is repeated adds words to its value."""
    values: dict[str, str] = {}
    for key, value in re.findall(r"^(\w+)=(.*)$", path.read_text(), re.MULTILINE):
        values[key] = f"{values.get(key, '')} {value}".strip()
    return values


def pod_modules() -> list[str]:
    """The kernel modules that coracle and its pods may load."""
    return read(TARGETS / "modules.conf")["pods"].split()


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    platform: str
    debian_architecture: str
    debian_kernel: str
    qemu_user: str
    qemu_system: str
    console: str
    guest_memory_mib: str

    @staticmethod
    def named(name: str) -> "Target":
        known = {path.parent.name: path for path in sorted(TARGETS.glob("*/target.conf"))}
        if name not in known:
            sys.exit(f"no target is called {name!r}. Choose from: {' '.join(known)}")
        return Target(name, **read(known[name]))

    @property
    def binary(self) -> Path:
        return ROOT / f"dist/coracle-{self.name}"


@dataclass(frozen=True)
class Board:
    name: str
    folder: Path
    target: Target
    loader: str
    packages: str
    kernel_arguments: str
    boot_modules: str
    modules: str
    firmware: str

    @staticmethod
    def names() -> dict[str, Path]:
        return {path.parent.name: path.parent for path in sorted(TARGETS.glob("*/*/board.conf"))}

    @staticmethod
    def named(name: str) -> "Board":
        """By its own name, or by that of its target."""
        for folder in Board.names().values():
            if name in (folder.name, folder.parent.name):
                return Board(folder.name, folder, Target.named(folder.parent.name), **read(folder / "board.conf"))
        sys.exit(f"no board is called {name!r}. Choose from: {' '.join(Board.names())}")
