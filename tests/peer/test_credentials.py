"""Logging in: kubeconfigs in their many forms, bootstrap tokens, rotation and expiry."""

import json
import re
import secrets
import stat
from pathlib import Path

from joining import Relay, await_renewal, items, kubeconfig, ready, running, static_pod, write_manifest
from support import NODE_IP, PKI, Doc, Node, Peer, lab, run, wait_for

# With no allocation, these nodes also show that the configured subnet is used.
LAB_ENV = {"LAB_KCM_FLAGS": "--cluster-signing-duration=30s --allocate-node-cidrs=false"}
SLEEP = "exec sleep 1000"


class BootstrapToken:
    def __init__(self, peer: Peer) -> None:
        self.peer, self.id, self.secret = peer, secrets.token_hex(3), secrets.token_hex(8)
        self.config = kubeconfig(peer.tmp / "bootstrap", {"token": f"{self.id}.{self.secret}"})
        self.flags = (f"--bootstrap-kubeconfig={self.config}", f"--kubeconfig={peer.tmp}/written/kubeconfig")

    def grant(self) -> None:
        fields = {"token-id": self.id, "token-secret": self.secret, "usage-bootstrap-authentication": "true"}
        literals = (f"--from-literal={key}={value}" for key, value in fields.items())
        kind = ("--namespace=kube-system", "--type=bootstrap.kubernetes.io/token")
        self.peer.kubectl("create", "secret", "generic", f"bootstrap-token-{self.id}", *kind, *literals)

    def requests(self) -> int:
        return requesters(self.peer).count(f"system:bootstrap:{self.id}")


def requesters(peer: Peer) -> list[str]:
    return [request["spec"]["username"] for request in items(peer, "csr")]


def has_expired(pem: Path) -> bool:
    return run("openssl", "x509", "-in", pem, "-noout", "-checkend", 0, check=False).returncode == 1


def issue(peer: Peer, name: str, *key_command: str, node: str = "coracle") -> Doc:
    """A kubeconfig user, with paths relative to the scratch folder."""
    key, certificate = peer.tmp / f"{name}.key", peer.tmp / f"{name}.crt"
    key.write_text(run("openssl", *key_command).stdout)
    signer = ("-CA", PKI / "ca.crt", "-CAkey", PKI / "ca.key", "-addext", "extendedKeyUsage=clientAuth")
    subject = f"/O=system:nodes/CN=system:node:{node}"
    run("openssl", "req", "-x509", "-config", "/dev/null", "-key", key, "-subj", subject, "-out", certificate, *signer)
    return {"client-certificate": certificate.name, "client-key": key.name}


def test_a_token_is_enough_to_join_and_the_certificate_rotates(peer: Peer) -> None:
    token = BootstrapToken(peer)
    node = peer.start_node(*token.flags, "--pod-cidr=10.99.0.0/24", wait=False)
    write_manifest(node, "static", static_pod(peer, "static"))
    wait_for("a static pod to run before the join", lambda: running(node)["static-coracle"])
    assert peer.get("node/coracle") is None

    token.grant()
    ready(peer, "node/coracle")
    assert peer.run_pod("web", SLEEP)["status"]["podIP"].startswith("10.99.0.")
    pem, written, containers = node.state / "pki/client.pem", peer.tmp / "written/kubeconfig", running(node)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (pem, written)] == [0o600, 0o600]
    assert token.secret not in written.read_text() + node.log()
    assert "system:node:coracle" in peer.kubectl(f"--kubeconfig={written}", "auth", "whoami").stdout

    token.config.unlink()  # as kubeadm does
    first = peer.tmp / "first.pem"
    first.write_text(pem.read_text())
    wait_for("the first certificate to expire", lambda: has_expired(first))
    peer.run_pod("rotated", SLEEP)
    assert "cannot renew the lease" not in node.log()
    node.stop(keep_pods=True)
    node.start(*token.flags, "--pod-cidr=10.99.0.0/24")
    peer.run_pod("restarted", SLEEP)
    assert token.requests() == 1 and "system:node:coracle" in requesters(peer)
    assert containers.items() <= running(node).items()


def test_a_certificate_that_expired_while_the_node_was_off_is_replaced(peer: Peer) -> None:
    token = BootstrapToken(peer)
    token.grant()
    node = peer.start_node(*token.flags)
    peer.run_pod("kept", SLEEP)
    node.stop()
    wait_for("the certificate to expire", lambda: has_expired(node.state / "pki/client.pem"))

    node.start(token.flags[1], wait=False)
    wait_for("advice", lambda: "give --bootstrap-kubeconfig" in node.log())
    wait_for("the pod to run while the server turns the node away", lambda: running(node)["kept"])
    node.stop()
    lab("apiserver", "stop")
    node.start(*token.flags, wait=False)
    kept = wait_for("the pod to run with no server", lambda: running(node)["kept"])
    lab("apiserver", "start")
    wait_for("its status", lambda: peer.get("pod/kept")["status"]["containerStatuses"][0]["containerID"] == kept)
    peer.run_pod("web", SLEEP)
    await_renewal(peer)
    assert token.requests() == 2


def test_a_certificate_from_an_earlier_cluster_is_replaced(peer: Peer) -> None:
    token = BootstrapToken(peer)
    token.grant()
    own = ("-newkey", "rsa:2048", "-nodes", "-keyout", peer.tmp / "old.key", "-out", peer.tmp / "old.crt")
    subject = ("-subj", "/O=system:nodes/CN=system:node:coracle", "-addext", "extendedKeyUsage=clientAuth")
    run("openssl", "req", "-x509", "-config", "/dev/null", *own, *subject)
    config = kubeconfig(peer.tmp / "old", {"client-certificate": "old.crt", "client-key": "old.key"})
    before = config.read_text()
    peer.start_node(token.flags[0], f"--kubeconfig={config}")
    assert token.requests() == 1 and config.read_text() == before


def test_kubeconfig_forms(peer: Peer) -> None:
    account = f"--serviceaccount={peer.namespace}:default"
    peer.kubectl("create", "clusterrolebinding", peer.namespace, "--clusterrole=system:node", account)
    token = peer.kubectl("create", "token", "default").stdout.strip()
    (peer.tmp / "token").write_text(f"{token}\n")
    rsa = issue(peer, "rsa", "genrsa", "-traditional", "2048")
    ec = issue(peer, "ec", "ecparam", "-name", "prime256v1", "-genkey")
    (peer.tmp / "both.pem").write_text((peer.tmp / "ec.crt").read_text() + (peer.tmp / "ec.key").read_text())
    (peer.tmp / "plugin").write_text('#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" > "$1"; printf %s "$ANSWER"\n')
    (peer.tmp / "plugin").chmod(0o755)

    def plugin(**status: str) -> Doc:
        version = "client.authentication.k8s.io/v1"
        answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
        run_as = {"command": "./plugin", "args": [f"{peer.tmp}/told"], "env": [{"name": "ANSWER", "value": answer}]}
        return {"exec": {"apiVersion": version, "interactiveMode": "Never", "provideClusterInfo": True, **run_as}}

    both, proxy = (peer.tmp / "both.pem").read_text(), Relay(proxy=True)
    forms: dict[str, tuple[Doc, Doc]] = {
        "rsa": (rsa, {}),
        "ec": (ec, {"server": "https://localhost:6443/"}),
        "one-file": ({"client-certificate": "both.pem", "client-key": "both.pem"}, {}),
        "token": ({"token": token}, {"certificate-authority": "", "insecure-skip-tls-verify": True}),
        "token-file": ({"tokenFile": "token"}, {}),
        "exec-token": (plugin(token=token), {}),
        "exec-certificate": (plugin(clientCertificateData=both, clientKeyData=both), {}),
        "server-name": (ec, {"server": "https://127.0.0.2:6443", "tls-server-name": "kubernetes.default"}),
        "proxy": (ec, {"server": f"https://{NODE_IP}:6443", "proxy-url": f"http://{proxy.address}"}),
    }
    node = Node(peer.binary, "coracle")
    peer.nodes.append(node)
    for name, (user, cluster) in forms.items():
        node.start(f"--kubeconfig={kubeconfig(peer.tmp / f'{name}.json', user, cluster)}", wait=False)
        wait_for(f"a node with the {name} form", lambda: peer.get("node/coracle"))
        node.stop(keep_pods=True)
        peer.kubectl("delete", "node/coracle")
    assert set(proxy.tunnels) == {f"{NODE_IP}:6443"}
    assert json.loads((peer.tmp / "told").read_text())["spec"]["cluster"]["server"] == "https://127.0.0.1:6443"

    node.start(f"--kubeconfig={kubeconfig(peer.tmp / 'wrong', ec, {'server': 'https://127.0.0.2:6443'})}", wait=False)
    wait_for("the server's name to be checked", lambda: "not valid for name" in node.log())
    assert peer.get("node/coracle") is None


def test_an_unusable_kubeconfig_stops_the_start(peer: Peer) -> None:
    other = issue(peer, "other", "genrsa", "2048", node="other")
    for config, want in (
        (peer.tmp / "absent", "does not exist"),
        (kubeconfig(peer.tmp / "lost", {"client-certificate": "c", "client-key": "k"}), "c does not exist"),
        (kubeconfig(peer.tmp / "other", other), "Give --node-name other"),
    ):
        done = peer.coracle(
            "run", "--node-name=coracle", f"--kubeconfig={config}", f"--manifests={peer.tmp}/m", check=False
        )
        assert done.returncode == 1 and str(config) in done.stderr and want in done.stderr, done.stderr


def test_a_request_waits_for_an_administrators_verdict(peer: Peer) -> None:
    account = f"--serviceaccount={peer.namespace}:default"
    peer.kubectl("create", "clusterrolebinding", peer.namespace, "--clusterrole=system:node-bootstrapper", account)
    config = kubeconfig(peer.tmp / "asker", {"token": peer.kubectl("create", "token", "default").stdout.strip()})
    flags = (f"--bootstrap-kubeconfig={config}", f"--kubeconfig={peer.tmp}/written")
    node = peer.start_node(*flags, wait=False)

    def request(number: int) -> str:
        return wait_for("a request", lambda: re.findall(r"CertificateSigningRequest (\S+)", node.log())[number])

    peer.kubectl("certificate", "deny", request(0))
    wait_for("the denial to be reported", lambda: 'was marked "Denied"' in node.log())
    assert not (peer.tmp / "written").exists()
    node.stop()
    node.start(*flags, wait=False)
    peer.kubectl("certificate", "approve", request(1))
    ready(peer, "node/coracle")


def test_a_serving_certificate_from_the_cluster_rotates(peer: Peer) -> None:
    node = peer.start_node("--rotate-server-certificates")

    def approve_until_signed_twice() -> bool:
        for request in items(peer, "csr"):
            if request["spec"]["signerName"] == "kubernetes.io/kubelet-serving" and not request["status"]:
                peer.kubectl("certificate", "approve", request["metadata"]["name"])
        return node.log().count("a new serving certificate") >= 2

    wait_for("a renewal", approve_until_signed_twice)
