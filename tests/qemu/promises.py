"""What a node has acknowledged, and the checks of its disk after a power cut."""

import gzip
import random
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import images
import lan
from host import run

Files = dict[str, bytes]


class BrokenError(Exception):
    """The node broke a promise. Any other error is the test's own."""


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise BrokenError(complaint)


class Promises:
    """The values that each thing may have. A write allows the old and the new until it is acknowledged."""

    def __init__(self) -> None:
        self.allowed: dict[str, set[str | None]] = defaultdict(lambda: {None})
        self.acknowledged = 0

    def begin(self, thing: str, value: str | None) -> None:
        self.allowed[thing].add(value)

    def acknowledge(self, thing: str, value: str | None) -> None:
        self.allowed[thing] = {value}
        self.acknowledged += 1

    def check(self, kind: str, found: dict[str, str]) -> None:
        """`found` has every thing whose name begins with `kind`. What is seen must stay so from now on."""
        for thing in sorted({*found, *self.named(kind)}):
            value, allowed = found.get(thing), self.allowed[thing]
            require(
                value in allowed, f"{thing} is {value!s:.20}, and must be one of {[f'{it!s:.20}' for it in allowed]}"
            )
            self.allowed[thing] = {value}

    def named(self, kind: str) -> list[str]:
        """Those that may exist."""
        return [thing for thing, allowed in self.allowed.items() if thing.startswith(kind) and allowed != {None}]


class Library:
    """Pushes images of busybox and random files to the lab's registry, and knows what each layer must hold."""

    def __init__(self, busybox: Path) -> None:
        self.base = {"bin/busybox": busybox.read_bytes()}
        self.layers: dict[str, Files] = {}
        self.count = 0
        #: The newest image's top layer, as the registry sends it.
        self.top_blob = b""

    def push(self, chance: random.Random, large_bytes: int = 0) -> str:
        layers = [self.base]
        if large_bytes:
            layers.append({"large": chance.randbytes(large_bytes)})
        for level in range(0 if large_bytes else 2):
            names = [f"data/{level}/{index % 3}/{index}" for index in range(chance.randint(1, 12))]
            layers.append({name: chance.randbytes(chance.randint(1, 20_000)) for name in names})
        archives = [images.layer(*(images.entry(*file, mode=0o755) for file in files.items())) for files in layers]
        chain = ""
        for files, archive in zip(layers, archives, strict=True):
            chain = images.digest(f"{chain} {images.digest(archive)}".encode() if chain else archive)
            self.layers[chain.removeprefix("sha256:")] = files
        self.count, self.top_blob = self.count + 1, gzip.compress(archives[-1], 1, mtime=0)
        images.push("cut", archives, str(self.count), "amd64")
        return f"{lan.REGISTRY}/cut:{self.count}"


def examine(image: Path, library: Library) -> Path:
    """Checks a copy of the disk, with the host's tools, and returns a folder that holds its files."""
    copy, tree = image.with_suffix(".copy"), image.with_suffix(".tree")
    run("cp", "--sparse=auto", image, copy)
    # The journal is replayed first, as a mount would. After that there must be nothing to mend.
    for flags in (["-p", "-E", "journal_only"], ["-fn"]):
        checked = subprocess.run(["e2fsck", *flags, copy], capture_output=True, text=True)
        require(checked.returncode == 0, f"e2fsck ends with {checked.returncode}:\n{checked.stdout}{checked.stderr}")
    shutil.rmtree(tree, ignore_errors=True)
    tree.mkdir()
    run("debugfs", "-R", f"rdump /state /runs {tree}", copy)
    assert (tree / "state").is_dir(), "debugfs has copied nothing"

    aside = [path.name for folder in ("damaged", "store/damaged") for path in tree.glob(f"state/{folder}/*")]
    require(not aside, f"files were set aside: {aside}")
    for layer in tree.glob("state/images/layers/*"):
        root = layer / "root"
        found = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        wanted = library.layers[layer.name]
        wrong = sorted(name for name in {*found, *wanted} if found.get(name) != wanted.get(name))
        require(not wrong, f"layer {layer.name:.12} is not whole: {wrong}")
    for record in tree.glob("runs/*"):
        require(record.read_text().count("ran") <= 1, f"pod {record.name} has run twice")
    return tree
