"""Large images for timing pulls, made of this machine's own files so that they compress as real ones do."""

import gzip
import hashlib
import http.client
import json
import os
import subprocess
import sysconfig
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import images
from instance import TOOLS, write

Doc = dict[str, Any]
# Each layer's share of the download, and where its files come from: libraries, small texts, programs.
RECIPE = [
    (0.25, [f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"]),
    (0.10, ["/usr/include", "/usr/lib/python3.11", "/usr/lib/python3", "/usr/share"]),
    (0.25, ["/usr/bin"]),
    (0.40, [str(TOOLS / "bin")]),
]
ZSTD_WINDOW_LOG = 23  # 8 MiB, as BuildKit and podman use
# The large layer unpacks to this many times the download size of the other images.
LARGE_FACTOR = 5


def files_under(folders: list[str]) -> Iterator[Path]:
    for folder in folders:
        for parent, below, names in os.walk(folder):
            below.sort()
            yield from (Path(parent, name) for name in ["", *sorted(names)])


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def make_layer(stem: Path, folders: list[str], download_bytes: float) -> Doc:
    """Leaves `stem.gzip` and `stem.zstd`."""
    entries, packed = 0, stem.with_suffix(".gzip")
    with (
        packed.open("wb") as raw,
        gzip.GzipFile("", "wb", 6, raw, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as tar,
    ):
        for path in files_under(folders):
            # Programs shrink to about a third.
            if raw.tell() + path.lstat().st_size / 3 <= download_bytes:
                tar.add(path, f"data/{path.relative_to('/')}", recursive=False)
                entries += 1
            if raw.tell() > download_bytes * 0.995:
                break
    plain, size = hashlib.sha256(), 0
    zstd = ["zstd", "--quiet", "--force", f"--zstd=wlog={ZSTD_WINDOW_LOG}", "-o", str(stem.with_suffix(".zstd"))]
    with gzip.open(packed) as source, subprocess.Popen(zstd, stdin=subprocess.PIPE) as process:
        assert process.stdin
        while chunk := source.read(1 << 20):
            plain.update(chunk)
            size += process.stdin.write(chunk)
    if process.returncode:
        raise RuntimeError("zstd failed")
    return {"stem": stem.name, "diff_id": f"sha256:{plain.hexdigest()}", "entries": entries, "unpacked_bytes": size}


def make_large_layer(stem: Path, size: int) -> Doc:
    """One file, which repeats a piece of a program. The piece is compressed once, as a gzip member."""
    with (TOOLS / "bin/kubelet").open("rb") as program:
        piece = program.read(min(size, 50_000_000) // 512 * 512)
    header = tarfile.TarInfo("large")
    header.size = size // len(piece) * len(piece)
    plain = hashlib.sha256()
    with stem.with_suffix(".gzip").open("wb") as out:
        for part, times in ((header.tobuf(), 1), (piece, size // len(piece)), (bytes(1024), 1)):
            member = gzip.compress(part, 6, mtime=0)
            for _ in range(times):
                plain.update(part)
                out.write(member)
    return {"stem": stem.name, "diff_id": f"sha256:{plain.hexdigest()}", "entries": 1, "unpacked_bytes": header.size}


def build(megabytes: int) -> Path:
    """The folder that holds the layers. They are made once on a machine."""
    folder = TOOLS / f"heavy-images-{megabytes}"
    if not (folder / "layers.json").exists():
        folder.mkdir(exist_ok=True)
        size = megabytes * 10**6
        layers = [make_layer(folder / str(n), sources, share * size) for n, (share, sources) in enumerate(RECIPE)]
        large = make_large_layer(folder / "large", LARGE_FACTOR * size)
        write(folder / "layers.json", {"gzip": layers, "zstd": layers, "large": [large]})
    return folder


def push_file(repo: str, kind: str, path: Path) -> images.Descriptor:
    digest, size = file_digest(path), path.stat().st_size
    target = images.send("POST", f"/v2/{repo}/blobs/uploads/") + f"&digest={digest}"
    connection = http.client.HTTPConnection(images.REGISTRY, timeout=300, blocksize=1 << 20)
    with path.open("rb") as file:
        connection.request("PUT", target, file, {"Content-Length": str(size)})
    if (response := connection.getresponse()).status >= 300:
        raise RuntimeError(f"PUT {target}: {response.status} {response.read()!r}")
    return {"mediaType": kind, "digest": digest, "size": size}


def push(name: str, megabytes: int) -> Doc:
    """Pushes `heavy-NAME:1`, on top of the busybox image, and describes it. NAME is gzip, zstd or large."""
    folder, repo, base = build(megabytes), f"heavy-{name}", images.busybox_layer()
    layers = json.loads((folder / "layers.json").read_text())[name]
    compression = "zstd" if name == "zstd" else "gzip"
    paths = [folder / f"{layer['stem']}.{compression}" for layer in layers]
    rootfs = {"type": "layers", "diff_ids": [images.digest(base), *(layer["diff_id"] for layer in layers)]}
    config = {"architecture": images.ARCH, "os": "linux", "config": {"Env": [images.PATH]}, "rootfs": rootfs}
    images.push_manifest(
        repo,
        "1",
        f"{images.OCI}.manifest.v1+json",
        config=images.push_blob(repo, f"{images.OCI}.config.v1+json", json.dumps(config).encode()),
        layers=[
            images.push_blob(repo, f"{images.OCI}.layer.v1.tar+gzip", gzip.compress(base, 1, mtime=0)),
            *(push_file(repo, f"{images.OCI}.layer.v1.tar+{compression}", path) for path in paths),
        ],
    )
    return {
        "image": f"{images.REGISTRY}/{repo}:1",
        "layers": len(layers),
        "download_bytes": sum(path.stat().st_size for path in paths),
        "window_mib": 2**ZSTD_WINDOW_LOG / 2**20 if compression == "zstd" else 0,
        **{key: sum(layer[key] for layer in layers) for key in ("entries", "unpacked_bytes")},
    }
