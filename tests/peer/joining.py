"""What the tests of a cluster node share: look-ups, kubeconfigs, and a relay that can go silent."""

import contextlib
import json
import socket
import threading
from pathlib import Path
from typing import Any

from support import PKI, Doc, Node, Peer, lab, pod_manifest, wait_for

API_SERVER = ("127.0.0.1", 6443)


def conditions(item: Doc) -> dict[str, str]:
    return {condition["type"]: condition["status"] for condition in item["status"].get("conditions", [])}


def items(peer: Peer, kind: str) -> list[Doc]:
    return list((peer.get(kind) or {}).get("items", []))


def ready(peer: Peer, name: str) -> Any:
    """The pod or node, such as `pod/web`, once it is Ready."""
    return wait_for(f"{name} to be Ready", lambda: (it := peer.get(name)) and conditions(it)["Ready"] == "True" and it)


def lease(peer: Peer) -> Any:
    return wait_for("the lease", lambda: peer.get("lease/coracle", "--namespace=kube-node-lease"))


def await_renewal(peer: Peer) -> None:
    before = lease(peer)["spec"]["renewTime"]
    wait_for("the lease to be renewed", lambda: lease(peer)["spec"]["renewTime"] != before)


def static_pod(peer: Peer, name: str, script: str = "exec sleep 1000") -> Doc:
    manifest = pod_manifest(name, script)
    manifest["metadata"]["namespace"] = peer.namespace
    return manifest


def write_manifest(node: Node, name: str, *objects: Doc) -> None:
    (node.manifests / f"{name}.yaml").write_text("\n---\n".join(map(json.dumps, objects)))


def running(node: Node) -> dict[str, str]:
    """The id of each running container, by its pod's name, as the node itself has it."""
    pods = json.loads(node.coracle("pods", "-o", "json").stdout)["items"]
    statuses = ((pod, status) for pod in pods for status in pod["status"].get("containerStatuses", []))
    return {pod["metadata"]["name"]: status["containerID"] for pod, status in statuses if "running" in status["state"]}


def kubeconfig(path: Path, user: Doc, cluster: Doc | None = None) -> Path:
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": str(PKI / "ca.crt"), **(cluster or {})}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": user}],
    }
    path.write_text(json.dumps(config))
    return path


def config_for(peer: Peer, cluster: Doc) -> str:
    """The flag that gives the node `coracle` its own credentials, and another way to the server."""
    lab("kubeconfig", "coracle")
    user = {"client-certificate": str(PKI / "node-coracle.crt"), "client-key": str(PKI / "node-coracle.key")}
    return f"--kubeconfig={kubeconfig(peer.tmp / 'config', user, cluster)}"


class Relay:
    """Passes connections on to the API server, directly or as an HTTP proxy, until the test's process ends."""

    def __init__(self, proxy: bool = False) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.proxy = proxy
        self.tunnels: list[str] = []
        self.cut = False
        self.carried_bytes = 0
        self.connections: list[socket.socket] = []
        self.dead: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def go_silent(self) -> None:
        """Like a router that has forgotten its connections: none of them ever carries a byte or a reset again."""
        self.cut = True
        self.dead.update(self.connections)

    def hang_up(self) -> None:
        """Like a load balancer whose idle time has run out for every connection."""
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def resume(self) -> None:
        """New connections work."""
        self.cut = False

    def _accept(self) -> None:
        while True:
            client, _ = self.listener.accept()
            self.connections.append(client)
            if self.cut:
                continue
            if self.proxy:
                self.tunnels.append(client.recv(4096).decode().split()[1])
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            server = socket.create_connection(API_SERVER)
            self.connections.append(server)
            for ends in ((client, server), (server, client)):
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while (chunk := source.recv(65536)) and source not in self.dead:
                self.carried_bytes += len(chunk)
                sink.sendall(chunk)
            if source not in self.dead:
                sink.shutdown(socket.SHUT_WR)
