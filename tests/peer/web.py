"""Servers behind Services, and clients for them. The lab's own namespace is the LAN host of a node that is apart."""

import http.client
from pathlib import Path

from support import Doc, Node, Peer, pod_manifest, run

EXAMPLES = Path(__file__).parent.parent.parent / "examples"


def web_server(word: str) -> Doc:
    """A pod's spec. It serves `word` on the port `http`, and dies on SIGTERM with no thought for its clients."""
    script = f"trap exit TERM; echo -n {word} >/tmp/index.html; httpd -f -p 8080 -h /tmp & wait"
    spec: Doc = pod_manifest("", script, terminationGracePeriodSeconds=30)["spec"]
    spec["containers"][0]["ports"] = [{"name": "http", "containerPort": 8080}]
    probe = {"httpGet": {"port": "http"}, "periodSeconds": 1, "timeoutSeconds": 30, "failureThreshold": 1}
    spec["containers"][0]["readinessProbe"] = probe
    return spec


def web_pod(name: str, **spec: object) -> Doc:
    """Serves its own name, and has the label app=web."""
    metadata = {"name": name, "labels": {"app": "web"}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {**web_server(name), **spec}}


def service(name: str, node_port: int = 0, **spec: object) -> Doc:
    """Its port 80 leads to the pods with the label app=web."""
    port = {"name": "http", "port": 80, "targetPort": "http", "nodePort": node_port}
    spec = {"type": "NodePort" if node_port else "ClusterIP", "selector": {"app": "web"}, "ports": [port], **spec}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def fetch(host: str, port: int, seconds: float = 30) -> str:
    """The page as the LAN host gets it, or the name of the error."""
    connection = http.client.HTTPConnection(host, port, timeout=seconds)
    try:
        connection.request("GET", "/")
        return connection.getresponse().read().decode()
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__
    finally:
        connection.close()


def in_pod(peer: Peer, pod: str, script: str) -> str:
    return peer.kubectl("exec", pod, "--", "sh", "-c", script).stdout


def on_node(node: Node, *argv: object, stdin: str = "") -> str:
    return run(*node.sandbox.inside(*argv), stdin=stdin).stdout


def warnings(peer: Peer, reason: str) -> str:
    events = peer.get("events", "--all-namespaces")["items"]
    return "\n".join(event["message"] for event in events if event["reason"] == reason)
