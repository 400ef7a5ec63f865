"""Pods outlast the API server, and the node catches up by itself."""

import json
import time

from joining import Relay, await_renewal, config_for, ready, running, static_pod, write_manifest
from support import Node, Peer, lab, pod_manifest, wait_for

SLEEP = "exec sleep 1000"


def assert_untouched(peer: Peer, node: Node, name: str, container: str) -> None:
    (status,) = ready(peer, f"pod/{name}")["status"]["containerStatuses"]
    assert (status["containerID"], status["restartCount"], running(node)[name]) == (container, 0, container)


def test_the_server_stops_and_returns(peer: Peer) -> None:
    node = peer.start_node()
    peer.run_pod("kept", SLEEP)
    peer.run_pod("ending", "until [ -e /tmp/end ]; do sleep 0.2; done", restartPolicy="Never")
    kept = running(node)["kept"]

    lab("apiserver", "stop")
    node.coracle("exec", "ending", "--namespace", peer.namespace, "--", "touch", "/tmp/end", check=False)
    wait_for("the pod to end", lambda: running(node).keys() == {"kept"})
    node.stop(keep_pods=True)
    node.start(wait=False)
    write_manifest(node, "static", static_pod(peer, "static"))
    static = wait_for("a static pod to start with no server", lambda: running(node)["static-coracle"])

    lab("apiserver", "start")
    wait_for("what happened meanwhile", lambda: peer.get("pod/ending")["status"]["phase"] == "Succeeded")
    peer.run_pod("later", SLEEP)
    assert_untouched(peer, node, "kept", kept)
    assert_untouched(peer, node, "static-coracle", static)

    lab("apiserver", "stop")
    lab("apiserver", "start")
    peer.kubectl("delete", "pod/later")
    await_renewal(peer)
    assert_untouched(peer, node, "kept", kept)
    pods = json.loads(node.coracle("pods", "-o", "json").stdout)["items"]
    assert sorted(pod["metadata"]["name"] for pod in pods) == ["ending", "kept", "static-coracle"]


def test_a_container_restarts_with_its_secret_and_no_server(peer: Peer) -> None:
    node = peer.start_node()
    peer.kubectl("create", "secret", "generic", "vault", "--from-literal=WORD=sesame")
    pod = pod_manifest("app", "echo $WORD; until [ -e /tmp/end ]; do sleep 0.2; done", nodeName=node.name)
    pod["spec"]["containers"][0]["envFrom"] = [{"secretRef": {"name": "vault"}}]
    pod["spec"]["restartPolicy"] = "Always"
    peer.apply(pod)
    ready(peer, "pod/app")
    first = running(node)["app"]

    lab("apiserver", "stop")
    try:
        node.coracle("exec", "app", "--namespace", peer.namespace, "--", "touch", "/tmp/end", check=False)
        wait_for("a restart", lambda: running(node)["app"] != first)
        wait_for("its log", lambda: node.coracle("logs", "app", "--namespace", peer.namespace).stdout == "sesame\n")
    finally:
        lab("apiserver", "start")


def test_a_container_restarts_with_its_files_while_the_server_is_down(peer: Peer) -> None:
    node = peer.start_node()
    peer.kubectl("create", "configmap", "words", "--from-literal=word=ahoy")
    script = "cat /words/word /var/run/secrets/*/*/token; echo; until [ -e /tmp/end ]; do sleep 0.2; done"
    manifest = pod_manifest("app", script, nodeName=node.name, volumes=[{"name": "w", "configMap": {"name": "words"}}])
    manifest["spec"]["containers"][0]["volumeMounts"] = [{"name": "w", "mountPath": "/words"}]
    manifest["spec"]["automountServiceAccountToken"] = True
    peer.apply(manifest)
    ready(peer, "pod/app")

    def in_pod(verb: str, *argv: str) -> str:
        return node.coracle(verb, "app", "--namespace", peer.namespace, *argv, check=False).stdout

    node.stop(keep_pods=True)
    node.start()
    first = wait_for("the new agent to adopt the pod", lambda: running(node)["app"])
    files = wait_for("its files", lambda: in_pod("logs"))
    assert files.startswith("ahoyey")

    lab("apiserver", "stop")
    try:
        in_pod("exec", "--", "touch", "/tmp/end")
        wait_for("a new container", lambda: running(node)["app"] != first)
        wait_for("the same files and token", lambda: in_pod("logs") == files)
    finally:
        lab("apiserver", "start")


def start_behind(peer: Peer, relay: Relay) -> Node:
    return peer.start_node(config_for(peer, {"server": f"https://{relay.address}"}))


def test_a_load_balancer_hangs_up_on_quiet_watches(peer: Peer) -> None:
    relay = Relay()
    node = start_behind(peer, relay)
    peer.run_pod("before", SLEEP)
    await_renewal(peer)
    time.sleep(2)  # a watch that ends within a second has failed
    relay.hang_up()
    peer.run_pod("after", SLEEP)
    assert "cannot follow" not in node.log()


def test_the_link_dies_without_a_reset(peer: Peer) -> None:
    relay = Relay()
    node = start_behind(peer, relay)
    for name in ("kept", "deleted"):
        peer.run_pod(name, SLEEP)
    containers = running(node)

    relay.go_silent()
    peer.kubectl("delete", "pod/deleted", "--force")
    peer.apply(pod_manifest("added", SLEEP, nodeName=node.name))
    wait_for("the node to notice", lambda: "cannot renew the lease" in node.log())
    assert running(node) == containers

    relay.resume()
    ready(peer, "pod/added")
    wait_for("the deleted pod to stop", lambda: running(node).keys() == {"kept", "added"})
    wait_for("the lease", lambda: "can renew the lease again" in node.log())
    assert_untouched(peer, node, "kept", containers["kept"])
