"""Debian's packages for any architecture, unpacked in the cache, and small systems picked from them.

Nothing is installed and nothing foreign is run, so this needs neither root nor an emulator.
"""

import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from host import cached, run
from targets import Target

SUITE = "bookworm"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def sources(suite: str) -> str:
    """The mirrors that this machine uses, whichever release of Debian it has, unless the user names others."""
    if mirror := os.environ.get("CORACLE_DEBIAN_MIRROR"):
        found = {"": mirror, "-security": os.environ.get("CORACLE_DEBIAN_SECURITY_MIRROR", "")}
    else:
        system = platform.freedesktop_os_release()
        if system["ID"] != "debian":
            sys.exit("this machine has no Debian mirror; set CORACLE_DEBIAN_MIRROR to the URL of one")
        listing = run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)").decode()
        pairs = re.findall(rf"^{system.get('VERSION_CODENAME')}(-security)? (\S+)$", listing, re.MULTILINE)
        found = dict(reversed(pairs))
    return "".join(
        f"deb [signed-by={KEYRING}] {url} {suite}{pocket} main non-free-firmware\n"
        for pocket, url in found.items()
        if url
    )


def download(suite: str, architecture: str, whole: list[str], bare: list[str], tree: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        debs = work / "cache/archives"
        for empty in (work / "lists/partial", debs / "partial", work / "none"):
            empty.mkdir(parents=True)
        (work / "status").touch()
        (work / "sources.list").write_text(sources(suite))
        settings = {
            "Dir::State": work,
            "Dir::State::Lists": work / "lists",
            "Dir::State::status": work / "status",
            "Dir::Cache": work / "cache",
            "Dir::Cache::pkgcache": "pkgcache.bin",
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": work / "none",
            "Dir::Etc::PreferencesParts": work / "none",
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
        }
        options = [f"-o{key}={value}" for key, value in settings.items()]
        run("apt-get", *options, "update", "--error-on=any")
        # A kernel's name, such as linux-image-arm64, stands for the package of its current version.
        kernels = re.findall(r"Depends: (linux-image-\S+)", run("apt-cache", *options, "depends", *bare).decode())
        if whole:
            run("apt-get", *options, "install", "--yes", "--download-only", "--no-install-recommends", *whole)
        run("apt-get", *options, "download", *bare, *kernels, cwd=debs)
        for package in sorted(debs.glob("*.deb")):
            run("dpkg-deb", "--extract", package, tree)
        (tree / "packages.txt").write_text("".join(f"{package.stem}\n" for package in sorted(debs.glob("*.deb"))))
    for modules in tree.glob("lib/modules/*"):
        run("depmod", "-b", tree, modules.name)


class Packages:
    """Those in `whole` come with all that they depend on, and those in `bare` alone."""

    def __init__(self, architecture: str, whole: list[str], bare: list[str], suite: str = SUITE) -> None:
        recipe = (suite, sorted(whole), sorted(bare))
        self.tree = cached(
            f"debian-{architecture}", recipe, lambda tree: download(suite, architecture, whole, bare, tree)
        )

    def copy(self, file: Path, root: Path) -> None:
        """Copies a file to the same place under `root`, or the file that it leads to if it is a link."""
        copy = root / file.relative_to(self.tree)
        while file.is_symlink():
            link = file.readlink()
            file = self.tree / link.relative_to("/") if link.is_absolute() else file.parent / link
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        shutil.copy(file, copy)

    def add_busybox(self, root: Path) -> None:
        self.copy(self.tree / "bin/busybox", root)
        for name in applets((root / "bin/busybox").read_bytes()):
            (root / "bin" / name).symlink_to("busybox")

    def add_programs(self, root: Path, paths: Iterable[str]) -> None:
        """Adds programs with their loader and shared libraries."""
        folders = [*self.tree.glob("lib/*-linux-*/"), *self.tree.glob("usr/lib/*-linux-*/")]
        pending, seen = [self.tree / path for path in paths], set()
        while pending:
            file = pending.pop()
            if file in seen:
                continue
            seen.add(file)
            self.copy(file, root)
            headers = run("env", "LC_ALL=C", "readelf", "-ldW", root / file.relative_to(self.tree)).decode()
            pending += [self.tree / path for path in re.findall(r"interpreter: /(\S+)\]", headers)]
            for name in re.findall(r"Shared library: \[(\S+)\]", headers):
                found = [
                    folder / name for folder in folders if (folder / name).is_symlink() or (folder / name).exists()
                ]
                pending.append(found[0] if found else sys.exit(f"{file.name} needs {name}, which no package has"))


class Kernel(Packages):
    def __init__(self, target: Target) -> None:
        super().__init__(target.debian_architecture, [], [target.debian_kernel])
        (self.modules,) = self.tree.glob("lib/modules/*")
        self.image = self.tree / f"boot/vmlinuz-{self.modules.name}"

    def add_modules(self, root: Path, wanted: Iterable[str]) -> None:
        """Adds modules and those that they need. Each is a name, or a folder such as `net/bridge/`."""
        names = []
        for item in wanted:
            if item.endswith("/"):
                found = [file.stem for file in self.modules.glob(f"kernel/{item}**/*.ko")]
                names += found or sys.exit(f"the kernel has no modules under {item}")
            else:
                names.append(item)
        version = self.modules.name
        listing = run("modprobe", "-d", self.tree, "-S", version, "-C", "/dev/null", "--show-depends", "--all", *names)
        files = {Path(path) for path in re.findall(r"^insmod (\S+)", listing.decode(), re.MULTILINE)}
        for file in files | {*self.modules.glob("modules.builtin*"), self.modules / "modules.order"}:
            self.copy(file, root)
        run("depmod", "-b", root, version)


def applets(busybox: bytes) -> list[str]:
    """What `busybox --list` would print, read from the table of names in a binary that cannot run here."""
    table = re.search(rb"\[\0\[\[\0(?:[\w.-]+\0)+?zcat\0", busybox) or sys.exit("busybox has no table of applets")
    return [name for name in table[0].decode().split("\0") if name not in ("", "busybox")]


def initramfs(root: Path) -> bytes:
    names = "\0".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    return run("cpio", "--create", "--null", "--format=newc", "--owner=0:0", cwd=root, stdin=names.encode())
