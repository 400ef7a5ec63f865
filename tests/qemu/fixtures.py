"""Images for a guest's processor, made from Debian's programs and pushed to the lab's registry."""

import functools
import tempfile
from pathlib import Path

import images
import lan
from debian import Packages
from system import programs

# Every variant of 32-bit ARM gets the same programs.
ARCHITECTURES = {"arm64": "arm64", "arm": "armhf", "amd64": "amd64"}


def program_layer(packages: Packages, *paths: str) -> list[images.Entry]:
    """Those programs with their libraries."""
    with tempfile.TemporaryDirectory() as folder:
        packages.add_programs(Path(folder), paths)
        found = {str(path.relative_to(folder)): path for path in sorted(Path(folder).rglob("*"))}
        return [
            images.entry(f"{name}/") if path.is_dir() else images.entry(name, path.read_bytes(), mode=0o755)
            for name, path in found.items()
        ]


@functools.cache
def base_layer(platform: str) -> bytes:
    """A static busybox, and `keyctl` with the C library."""
    packages = programs(ARCHITECTURES[platform.split("/")[0]])
    return images.busybox_layer(packages.tree / "bin/busybox", *program_layer(packages, "bin/keyctl"))


def push(name: str, platforms: list[str], *files: images.Entry) -> str:
    """Pushes an index with an image for each platform, in which /platform names it. Returns its reference."""
    manifests = []
    for platform in platforms:
        architecture, _, variant = platform.partition("/")
        layers = [base_layer(platform)] if architecture.startswith("arm") else []
        layers.append(images.layer(images.entry("platform", f"{platform}\n".encode()), *files))
        described = {"os": "linux", "architecture": architecture, **({"variant": variant} if variant else {})}
        manifests.append({**images.push(name, layers, platform.replace("/", "-"), architecture), "platform": described})
    images.push_manifest(name, "1", f"{images.OCI}.index.v1+json", manifests=manifests)
    return f"{lan.REGISTRY}/{name}:1"
