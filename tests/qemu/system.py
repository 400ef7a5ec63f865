"""Builds a guest's system from Debian's kernel and busybox for a target, and caches it."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
TARGETS = HERE.parent.parent / "targets"
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("CORACLE_CACHE") or USER_CACHE / "coracle").resolve()
# ext4 asks for its checksum by another name, and fails with "No such file or directory" without it.
ROOT_MODULES = ["crc32c_generic", "ext4"]
# The kernel loads these from the disk on demand, as it does on a board.
MODULE_FOLDERS = ["fs/overlayfs", "net/bridge", "net/netfilter", "net/ipv4/netfilter", "net/ipv6/netfilter"]
MODULES = ["veth"]


def run(*argv: object, cwd: Path | None = None, stdin: bytes = b"") -> bytes:
    try:
        done = subprocess.run([str(word) for word in argv], cwd=cwd, input=stdin, capture_output=True)
    except FileNotFoundError:
        sys.exit(f"qemu: {argv[0]} is not installed; tests/qemu/README.md lists the packages")
    if done.returncode:
        sys.exit(f"qemu: {' '.join(done.args)} failed:\n{done.stderr.decode(errors='replace')}")
    return done.stdout


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    debian_architecture: str
    debian_kernel: str
    qemu: str
    console: str
    boot_modules: str

    @staticmethod
    def named(name: str) -> "Target":
        try:
            text = (TARGETS / name / "target.conf").read_text()
            return Target(name, **dict(re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE)))
        except (OSError, TypeError) as error:
            sys.exit(f"qemu: targets/{name}/target.conf describes no guest: {error}")


def download(target: Target, work: Path) -> Path:
    """Unpacks the target's kernel and busybox, from this machine's Debian sources but with an apt state apart."""
    for folder in ("lists/partial", "cache", "sources", "debs"):
        (work / folder).mkdir(parents=True)
    (work / "status").touch()
    for source in Path("/etc/apt/sources.list.d").glob("debian*"):
        shutil.copy(source, work / "sources")
    settings = {
        "Dir::State::Lists": work / "lists",
        "Dir::State::status": work / "status",
        "Dir::Cache": work / "cache",
        "Dir::Etc::SourceParts": work / "sources",
        "APT::Architecture": target.debian_architecture,
        "APT::Architectures": target.debian_architecture,
    }
    options = [f"-o{key}={value}" for key, value in settings.items()]
    run("apt-get", *options, "update")
    kernel = re.findall(
        r"Depends: (linux-image-\S+)", run("apt-cache", *options, "depends", target.debian_kernel).decode()
    )
    run("apt-get", *options, "download", *kernel, "busybox-static", cwd=work / "debs")
    for package in (work / "debs").iterdir():
        run("dpkg-deb", "--extract", package, work / "packages")
    return work / "packages"


def make_root(root: Path, packages: Path, version: str, modules: list[str]) -> None:
    """A tree with busybox, and with `modules` and those that they need."""
    for folder in ("bin", "sbin", "dev", "proc", "sys", "run", "tmp", "mnt", "etc", "usr/bin", "usr/sbin", "var/lib"):
        (root / folder).mkdir(parents=True)
    shutil.copy(packages / "bin/busybox", root / "bin")
    listing = run("modprobe", "-d", packages, "-S", version, "-C", "/dev/null", "--show-depends", "--all", *modules)
    files = {Path(path) for path in re.findall(r"^insmod (\S+)", listing.decode(), re.MULTILINE)}
    for file in files | {
        *packages.glob(f"lib/modules/{version}/modules.builtin*"),
        *packages.glob("lib/modules/*/modules.order"),
    }:
        (root / file.relative_to(packages)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file.relative_to(packages))
    run("depmod", "-b", root, version)


def build(target: Target, work: Path, system: Path) -> None:
    packages = download(target, work)
    (modules,) = (packages / "lib/modules").iterdir()
    run("depmod", "-b", packages, modules.name)
    on_demand = [
        file.name.split(".")[0] for folder in MODULE_FOLDERS for file in modules.glob(f"kernel/{folder}/*.ko*")
    ]
    make_root(system / "root", packages, modules.name, MODULES + on_demand)
    shutil.copy(packages / f"boot/vmlinuz-{modules.name}", system / "kernel")

    early, boot_modules = work / "initramfs", target.boot_modules.split() + ROOT_MODULES
    make_root(early, packages, modules.name, boot_modules)
    (early / "etc/modules").write_text("\n".join(boot_modules))
    shutil.copy(HERE / "guest/early-init", early / "init")
    names = "\n".join(str(path.relative_to(early)) for path in sorted(early.rglob("*")))
    (system / "initramfs").write_bytes(run("cpio", "--create", "--format=newc", cwd=early, stdin=names.encode()))


def system_for(target: Target) -> Path:
    """A folder with `kernel`, `initramfs` and the tree `root`. A change to the recipe makes a new one."""
    recipe = repr(target).encode() + Path(__file__).read_bytes() + (HERE / "guest/early-init").read_bytes()
    system = CACHE / f"guest-{target.name}-{hashlib.sha256(recipe).hexdigest()[:8]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "guest.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not system.exists():
            print(f"qemu: building {system}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=CACHE) as work:
                build(target, Path(work), Path(work, "system"))
                Path(work, "system").rename(system)
    return system
