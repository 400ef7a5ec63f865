"""Images against the real registry, with and without a password and TLS, and archives that podman wrote."""

import base64
import contextlib
import http.server
import json
import os
import shutil
import socket
import socketserver
import ssl
import subprocess
import tempfile
import threading
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import images
from support import BUSYBOX, NODE_IP, Doc, Node, Peer, pod_manifest, run, wait_for

REGISTRY_ONLY = True

LAYERS = f"{images.REGISTRY}/layers:1"
LOGIN = {"auth": base64.b64encode(b"lab:open-sesame").decode()}
SHOW_DATA = "cd /data; echo * */*; cat kept replaced hardlink symlink; stat -c %u:%g:%a owned"
DATA = "hardlink kept opaque owned replaced symlink opaque/new\nlower\nupper\nupper\nlower\n1234:2345:640\n"


def output_of(node: Node, name: str, image: str, script: str | None, want: str) -> None:
    """Runs a static pod, with the image's own command if there is no script, until its log holds `want`."""
    container: Doc = {"name": "main", "image": image, "imagePullPolicy": "IfNotPresent"}
    container |= {"command": ["sh", "-c", script]} if script else {}
    manifest = pod_manifest(name, "", containers=[container], restartPolicy="Never")
    (node.manifests / f"{name}.json").write_text(json.dumps(manifest))
    wait_for(f"{want!r} from {image}", lambda: want in node.coracle("logs", f"{name}-{node.name}").stdout)


def podman(peer: Peer, *argv: object) -> str:
    storage = ["--root", peer.tmp / "podman", "--storage-driver=vfs", "--events-backend=none"]
    # podman wants a short path here, and keeps it in its database.
    volatile = Path(tempfile.gettempdir(), peer.namespace)
    try:
        return run("podman", *storage, "--runroot", volatile, "--tmpdir", volatile / "tmp", *argv).stdout.strip()
    finally:
        shutil.rmtree(volatile, ignore_errors=True)


def write(path: Path, value: object) -> Path:
    path.write_text(json.dumps(value))
    return path


@contextlib.contextmanager
def registry(peer: Peer, port: int, *, tls: bool, auth: Doc | None = None) -> Iterator[str]:
    """Another registry with the lab's images, at an address that is not loopback. TLS comes with a login."""
    address = f"{NODE_IP}:{port}"
    config: Doc = {"version": 0.1, "storage": {"filesystem": {"rootdirectory": str(peer.tmp.parent / "registry")}}}
    config["http"] = {"addr": address}
    if tls:
        certificate, key, passwords = (peer.tmp / name for name in ("registry.crt", "registry.key", "htpasswd"))
        request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
        run("openssl", *request, "-subj", "/CN=registry", "-addext", f"subjectAltName=IP:{NODE_IP}")
        passwords.write_text(images.HTPASSWD)
        config["http"]["tls"] = {"certificate": str(certificate), "key": str(key)}
        config["auth"] = auth or {"htpasswd": {"realm": "lab", "path": str(passwords)}}
    argv = ["docker-registry", "serve", str(write(peer.tmp / "registry.yaml", config))]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for("the registry", lambda: listens(port))
            yield address
        finally:
            server.kill()


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((NODE_IP, port)) == 0


def refusal(peer: Peer, *argv: object, env: dict[str, str] | None = None) -> str:
    done = peer.coracle("image", "pull", *argv, check=False, env=env)
    assert done.returncode == 1, done
    return done.stderr


def test_the_labs_images_run(peer: Peer) -> None:
    node = peer.start_node()
    output_of(node, "layers", LAYERS, SHOW_DATA, DATA)
    output_of(node, "multiarch", f"{images.REGISTRY}/multiarch:1", None, images.ARCH)
    config = "args=default args cwd=/home/app uid=1234 gid=2345 GREETING=hello"
    output_of(node, "config", f"{images.REGISTRY}/config:1", None, config)


def test_podmans_archives(peer: Peer) -> None:
    node = peer.start_node()
    podman(peer, "pull", "--quiet", "--tls-verify=false", LAYERS)
    for kind, compressor in (("docker-archive", None), ("oci-archive", None), ("docker-archive", "zstd")):
        name, archive = f"{kind}-{compressor}".lower(), peer.tmp / f"{kind}-{compressor}.tar"
        podman(peer, "save", "--format", kind, "--output", archive, LAYERS)
        if compressor:
            run(compressor, "-19", archive, "-o", archive := archive.with_suffix(".zst"))
        assert node.coracle("image", "import", archive).stdout.startswith(f"Imported {LAYERS} ")
        node.coracle("image", "rm", LAYERS)
        node.coracle("image", "import", "--name", f"{name}:1", archive)
        output_of(node, name, f"{name}:1", SHOW_DATA, DATA)
        # The next archive must not find its layers in the store.
        (node.manifests / f"{name}.json").unlink()
        wait_for("the pod to go", lambda: not json.loads(node.coracle("pods", "-o", "json").stdout)["items"])
        node.coracle("image", "rm", f"{name}:1")
        assert not list((node.state / "images/layers").iterdir())


def test_an_archive_of_several_images(peer: Peer) -> None:
    podman(peer, "pull", "--quiet", "--tls-verify=false", LAYERS, BUSYBOX)
    podman(peer, "save", "--multi-image-archive", "--output", peer.tmp / "both.tar", LAYERS, BUSYBOX)
    assert len(peer.coracle("image", "import", peer.tmp / "both.tar").stdout.splitlines()) == 2
    assert "holds 2 images" in peer.coracle("image", "import", "--name=x", peer.tmp / "both.tar", check=False).stderr


def test_docker_manifests_and_zstd_layers(peer: Peer) -> None:
    podman(peer, "pull", "--quiet", "--tls-verify=false", LAYERS)
    podman(peer, "push", "--tls-verify=false", "--format=v2s2", LAYERS, f"{images.REGISTRY}/docker-format:1")
    peer.coracle("image", "pull", f"{images.REGISTRY}/docker-format:1")
    assert len(list((peer.tmp / "state/images/layers").iterdir())) == 3

    # To a folder, because a push to the registry would reuse its gzip layers.
    layout = peer.tmp / "layout"
    podman(peer, "push", "--compression-format=zstd", LAYERS, f"oci:{layout}")
    magics = [blob.read_bytes()[:4] for blob in (layout / "blobs/sha256").iterdir()]
    assert magics.count(b"\x28\xb5\x2f\xfd") == 3, magics
    run("tar", "-C", layout, "-czf", peer.tmp / "layout.tgz", ".")
    node = peer.start_node()
    node.coracle("image", "import", "--name", "zstd:1", peer.tmp / "layout.tgz")
    output_of(node, "zstd", "zstd:1", SHOW_DATA, DATA)


def test_dockers_config_and_credential_helpers(peer: Peer) -> None:
    name, config = f"{images.PRIVATE_REGISTRY}/busybox:1", peer.tmp / "config.json"
    env = {"DOCKER_CONFIG": str(peer.tmp), "PATH": f"{peer.tmp}:{os.environ['PATH']}"}
    assert "401 Unauthorized" in refusal(peer, name, env=env)
    login = ["--username=lab", "--password=open-sesame", images.PRIVATE_REGISTRY]
    podman(peer, "login", "--tls-verify=false", "--authfile", config, *login)
    peer.coracle("image", "pull", name, env=env)

    helper = peer.tmp / "docker-credential-lab"
    answer = json.dumps({"Username": "lab", "Secret": "open-sesame"})
    helper.write_text(f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {images.PRIVATE_REGISTRY}' ] && echo '{answer}'\n")
    helper.chmod(0o755)
    for settings in ({"credsStore": "lab"}, {"credsStore": "absent", "credHelpers": {images.PRIVATE_REGISTRY: "lab"}}):
        write(config, settings)
        assert peer.coracle("image", "pull", name, env=env).stderr == ""
    write(config, {"credsStore": "absent", "auths": {images.PRIVATE_REGISTRY: LOGIN}})
    assert "warning" in peer.coracle("image", "pull", name, env=env).stderr


def test_tls_with_a_self_signed_certificate(peer: Peer) -> None:
    with registry(peer, 5443, tls=True) as address:
        name, file = f"{address}/layers:1", peer.tmp / "registries.yaml"
        assert "not from a trusted authority" in refusal(peer, name)
        assert "401" in refusal(peer, name, env={"SSL_CERT_FILE": str(peer.tmp / "registry.crt")})
        for tls in ({"insecure_skip_verify": True}, {"ca_file": "registry.crt"}):
            write(file, {"configs": {address: {"auth": LOGIN, "tls": tls}}})
            peer.coracle("image", "pull", "--registries", file, name)
        output_of(peer.start_node("--registries", file), "tls", name, SHOW_DATA, DATA)


def test_tokens(peer: Peer) -> None:
    """The registry checks each token's signature, audience and scope."""
    certificate, key = peer.tmp / "registry.crt", peer.tmp / "registry.key"

    def encode(data: bytes) -> bytes:
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    class Issuer(http.server.BaseHTTPRequestHandler):
        def log_request(self, *_: object, **__: object) -> None:
            """Keeps the runner's output clean."""

        def do_GET(self) -> None:
            query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query))
            kind, name, actions = query["scope"].split(":")
            allowed = name == "busybox" or self.headers["Authorization"] == f"Basic {LOGIN['auth']}"
            access = [{"type": kind, "name": name, "actions": actions.split(",")}] if allowed else []
            header = {"alg": "RS256", "x5c": ["".join(certificate.read_text().splitlines()[1:-1])]}
            claims = {"iss": "lab", "aud": query["service"], "exp": int(time.time()) + 600, "access": access}
            signed = b".".join(encode(json.dumps(part).encode()) for part in (header, claims))
            signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", key], input=signed)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"token": "%s.%s"}' % (signed, encode(signature)))

    with http.server.HTTPServer((NODE_IP, 5444), Issuer) as issuer:
        token = {"realm": f"https://{NODE_IP}:5444/token", "service": "the lab", "issuer": "lab"}
        with registry(peer, 5443, tls=True, auth={"token": {**token, "rootcertbundle": str(certificate)}}) as address:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate, key)
            issuer.socket = tls.wrap_socket(issuer.socket, server_side=True)
            threading.Thread(target=issuer.serve_forever, daemon=True).start()
            config: Doc = {"tls": {"ca_file": str(certificate)}}
            file = write(peer.tmp / "registries.yaml", {"configs": {address: config}})
            peer.coracle("image", "pull", "--registries", file, f"{address}/busybox:1")
            assert "401" in refusal(peer, "--registries", file, f"{address}/layers:1")
            write(file, {"configs": {address: {**config, "auth": LOGIN}}})
            peer.coracle("image", "pull", "--registries", file, f"{address}/layers:1")
            issuer.shutdown()


def test_plain_http_and_mirrors(peer: Peer) -> None:
    with registry(peer, 5080, tls=False) as address:
        assert "does not speak TLS" in refusal(peer, f"{address}/busybox:1")
        mirror = {"endpoint": [f"http://{address}"]}
        file = write(peer.tmp / "registries.yaml", {"mirrors": {address: mirror, images.PRIVATE_REGISTRY: mirror}})
        peer.coracle("image", "pull", "--registries", file, f"{address}/busybox:1")
        # The registry itself would want a password.
        peer.coracle("image", "pull", "--registries", file, f"{images.PRIVATE_REGISTRY}/layers:1")


def test_a_proxy_from_the_environment(peer: Peer) -> None:
    asked: list[bytes] = []

    def relay(source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            asked.append(self.request.recv(4096).splitlines()[0])
            with socket.create_connection((NODE_IP, 5443)) as far:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=relay, args=(far, self.request), daemon=True).start()
                relay(self.request, far)

    with registry(peer, 5443, tls=True) as address, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        settings = {"configs": {address: {"auth": LOGIN, "tls": {"ca_file": "registry.crt"}}}}
        pull = ["image", "pull", "--registries", write(peer.tmp / "registries.yaml", settings), f"{address}/busybox:1"]
        env = {"HTTPS_PROXY": f"http://127.0.0.1:{proxy.server_address[1]}", "NO_PROXY": "", "no_proxy": ""}
        peer.coracle(*pull, env=env)
        peer.coracle(*pull, env={**env, "NO_PROXY": f"{NODE_IP}/24"})
        proxy.shutdown()
    assert asked == [f"CONNECT {address} HTTP/1.1".encode()]
