"""A cluster whose API server checks the certificates of the nodes that it calls."""

import ssl

from direct import PORT
from joining import items
from support import DEADLINE, NODE_IP, PKI, Peer, wait_for

LAB_ENV = {"LAB_APISERVER_FLAGS": f"--kubelet-certificate-authority={PKI}/ca.crt"}
FLAG = "--rotate-server-certificates"


def approve_a_request(peer: Peer) -> None:
    name = wait_for("a request", lambda: [it["metadata"]["name"] for it in items(peer, "csr") if not it["status"]][0])
    peer.kubectl("certificate", "approve", name)


def served() -> str:
    return ssl.get_server_certificate((NODE_IP, PORT), timeout=DEADLINE)


def test_the_cluster_signs_the_serving_certificate(peer: Peer) -> None:
    node = peer.start_node(FLAG)
    peer.run_pod("web", "echo ahoy; exec sleep 1000")

    def logs_work() -> bool:
        return peer.kubectl("logs", "web").stdout == "ahoy\n"

    assert "a cluster owns the node" in node.coracle("kubeconfig", check=False).stderr
    assert "x509" in peer.kubectl("logs", "web", check=False).stderr
    approve_a_request(peer)
    wait_for("the log", logs_work)
    first = served()

    node.stop(keep_pods=True)
    node.start(FLAG)
    wait_for("the log after a restart", logs_work)
    assert served() == first and len(items(peer, "csr")) == 1

    node.stop(keep_pods=True)
    node.start(FLAG, "--node-ip=127.0.0.1")
    approve_a_request(peer)
    wait_for("a certificate for the new address", lambda: served() != first)
    wait_for("the log at the new address", logs_work)
