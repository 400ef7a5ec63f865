"""Builds the lab's test images from the local busybox and pushes them to its registry."""

import gzip
import hashlib
import http.client
import io
import json
import platform
import re
import subprocess
import tarfile
from pathlib import Path

REGISTRY = "127.0.0.1:5000"
PRIVATE_REGISTRY = "127.0.0.1:5001"  # the same images, behind a password
HTPASSWD = "lab:$2b$04$oOoo/wj92feHX/eMy1zjaOqyFvF651LPtBq8yRVvN5OsjLBFgjU9i\n"  # open-sesame
OCI = "application/vnd.oci.image"
ARCH = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm"}[platform.machine()]
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PASSWD = (
    b"root:x:0:0:root:/root:/bin/sh\napp:x:1234:2345:app:/home/app:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"
)
GROUP = b"root:x:0:\napp:x:2345:\nextra:x:3456:app\nnogroup:x:65534:\n"

Descriptor = dict[str, object]
Entry = tuple[tarfile.TarInfo, bytes]


def entry(name: str, data: bytes = b"", **attrs: object) -> Entry:
    """One tar member; a name that ends in "/" is a directory."""
    info = tarfile.TarInfo(name)
    info.size = len(data)
    if name.endswith("/"):
        info.type, info.mode = tarfile.DIRTYPE, 0o755
    for key, value in attrs.items():
        setattr(info, key, value)
    return info, data


def layer(*entries: Entry) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for info, data in entries:
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def send(method: str, url: str, body: bytes = b"", kind: str = "application/octet-stream") -> str:
    """Sends one request to the registry and returns its Location header."""
    connection = http.client.HTTPConnection(REGISTRY, timeout=60)
    connection.request(method, url, body, {"Content-Type": kind})
    response = connection.getresponse()
    if response.status >= 300:
        raise RuntimeError(f"{method} {url}: {response.status} {response.read()!r}")
    return response.getheader("Location", "")


def push_blob(repo: str, kind: str, data: bytes) -> Descriptor:
    send("PUT", send("POST", f"/v2/{repo}/blobs/uploads/") + f"&digest={digest(data)}", data)
    return {"mediaType": kind, "digest": digest(data), "size": len(data)}


def push_manifest(repo: str, tag: str, kind: str, **fields: object) -> Descriptor:
    data = json.dumps({"schemaVersion": 2, "mediaType": kind, **fields}).encode()
    send("PUT", f"/v2/{repo}/manifests/{tag}", data, kind)
    return {"mediaType": kind, "digest": digest(data), "size": len(data)}


def push(repo: str, layers: list[bytes], tag: str = "1", arch: str = ARCH, **config: object) -> Descriptor:
    target = {"architecture": arch, "os": "linux"}
    image = {
        **target,
        "config": {"Env": [PATH], **config},
        "rootfs": {"type": "layers", "diff_ids": [digest(data) for data in layers]},
    }
    blobs = [gzip.compress(data, 1, mtime=0) for data in layers]
    descriptor = push_manifest(
        repo,
        tag,
        f"{OCI}.manifest.v1+json",
        config=push_blob(repo, f"{OCI}.config.v1+json", json.dumps(image).encode()),
        layers=[push_blob(repo, f"{OCI}.layer.v1.tar+gzip", blob) for blob in blobs],
    )
    return {**descriptor, "platform": target}


def busybox_layer(program: Path = Path("/bin/busybox"), *more: Entry) -> bytes:
    applets = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    return layer(
        *(entry(name) for name in ("bin/", "etc/", "home/", "root/", "var/")),
        entry("tmp/", mode=0o1777),
        entry("home/app/", uid=1234, gid=2345),
        entry("etc/passwd", PASSWD),
        entry("etc/group", GROUP),
        entry("bin/busybox", program.read_bytes(), mode=0o755),
        *(entry(f"bin/{name}", type=tarfile.SYMTYPE, linkname="busybox") for name in applets if name != "busybox"),
        *more,
    )


def push_programs(repo: str, tag: str, *programs: str) -> None:
    """Pushes an image of busybox and these installed programs, with the libraries that they need."""
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    files = (entry(path[1:], Path(path).read_bytes(), mode=0o755) for path in sorted({*programs, *libraries}))
    push(repo, [busybox_layer(), layer(*files)], tag)


def push_all(pause: Path) -> None:
    push("pause", [layer(entry("pause", pause.read_bytes(), mode=0o755))], Entrypoint=["/pause"], User="65535:65535")
    push_busybox_family(busybox_layer(), ARCH)


def push_busybox_family(base: bytes, arch: str) -> None:
    push("busybox", [base], arch=arch, Cmd=["sh"])
    lower = layer(
        entry("data/"),
        entry("data/kept", b"lower\n"),
        entry("data/replaced", b"lower\n"),
        entry("data/deleted", b"lower\n"),
        entry("data/deleted-dir/"),
        entry("data/deleted-dir/file"),
        entry("data/opaque/"),
        entry("data/opaque/old", b"lower\n"),
    )
    upper = layer(
        entry("data/"),
        entry("data/.wh.deleted"),
        entry("data/.wh.deleted-dir"),
        entry("data/replaced", b"upper\n"),
        entry("data/opaque/"),
        entry("data/opaque/.wh..wh..opq"),
        entry("data/opaque/new", b"upper\n"),
        entry("data/owned", b"upper\n", uid=1234, gid=2345, mode=0o640),
        entry("data/hardlink", type=tarfile.LNKTYPE, linkname="data/replaced"),
        entry("data/symlink", type=tarfile.SYMTYPE, linkname="kept"),
    )
    push("layers", [base, lower, upper], arch=arch, Cmd=["sh"])
    script = (
        b"#!/bin/sh\ntrap 'echo got USR1; exit 0' USR1\n"
        b'echo "args=$* cwd=$(pwd) uid=$(id -u) gid=$(id -g) GREETING=$GREETING"\n'
        b"while :; do sleep 1 & wait $!; done\n"
    )
    push(
        "config",
        [base, layer(entry("entrypoint", script, mode=0o755))],
        arch=arch,
        Entrypoint=["/entrypoint"],
        Cmd=["default", "args"],
        WorkingDir="/home/app",
        User="app",
        Env=[PATH, "GREETING=hello"],
        StopSignal="SIGUSR1",
    )
    variants = [
        push("multiarch", [base, layer(entry("arch", f"{each}\n".encode()))], each, each, Cmd=["cat", "/arch"])
        for each in ("s390x", arch)
    ]
    push_manifest("multiarch", "1", f"{OCI}.index.v1+json", manifests=variants)
