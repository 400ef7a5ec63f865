"""Builds a guest's system from Debian's kernel and busybox for a target, and caches it."""

import shutil
from pathlib import Path

import debian
from host import cached
from targets import Target, pod_modules

HERE = Path(__file__).resolve().parent
# ext4 asks for its checksum by another name, and fails with "No such file or directory" without it.
BOOT_MODULES = ["virtio_pci", "virtio_blk", "virtio_console", "virtio_net", "crc32c_generic", "ext4"]
FOLDERS = ["sbin", "dev", "proc", "sys", "run", "tmp", "mnt", "etc", "usr/bin", "usr/sbin", "var/lib", "var/tmp"]


def programs(architecture: str) -> debian.Packages:
    return debian.Packages(architecture, ["keyutils"], ["busybox-static"])


def make_root(root: Path, target: Target, modules: list[str]) -> None:
    for folder in FOLDERS:
        (root / folder).mkdir(parents=True)
    programs(target.debian_architecture).add_busybox(root)
    (root / "sbin/modprobe").symlink_to("../bin/busybox")
    debian.Kernel(target).add_modules(root, BOOT_MODULES + modules)
    (root / "etc/modules").write_text("\n".join(BOOT_MODULES))


def build(target: Target, system: Path) -> None:
    shutil.copy(debian.Kernel(target).image, system / "kernel")
    # The kernel loads the pods' modules on demand, as it does on a board.
    make_root(system / "root", target, [*pod_modules(), "loop", "xhci-pci", "ftdi_sio"])
    make_root(system / "early", target, [])
    shutil.copy(HERE / "guest/early-init", system / "early/init")
    (system / "initramfs").write_bytes(debian.initramfs(system / "early"))
    shutil.rmtree(system / "early")


def system_for(target: Target) -> Path:
    """A folder with `kernel`, `initramfs` and the tree `root`. A change to the recipe makes a new one."""
    sources = [Path(path).read_bytes() for path in (__file__, debian.__file__, HERE / "guest/early-init")]
    recipe = (target.debian_kernel, pod_modules(), sources)
    return cached(f"guest-{target.debian_architecture}", recipe, lambda system: build(target, system))
