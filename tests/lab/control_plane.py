"""etcd, the Kubernetes control plane and its certificates."""

import base64
import json
import os
import sys
from pathlib import Path

from instance import (
    HOME,
    LAB,
    NODE_IP,
    PKI,
    extra,
    flags,
    kill_all,
    listening,
    members,
    run,
    spawn,
    succeeds,
    wait_for,
    write,
)


def certificate(name: str, subject: str, *extensions: str) -> tuple[Path, Path]:
    crt, key = PKI / f"{name}.crt", PKI / f"{name}.key"
    if not crt.exists():
        signer = [] if name == "ca" else ["-CA", PKI / "ca.crt", "-CAkey", PKI / "ca.key"]
        run(
            "openssl",
            "req",
            "-x509",
            "-config",
            "/dev/null",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-days",
            365,
            "-subj",
            subject,
            "-out",
            crt,
            "-keyout",
            key,
            *signer,
            *(arg for ext in extensions or ["extendedKeyUsage=clientAuth"] for arg in ("-addext", ext)),
        )
    return crt, key


def kubeconfig(name: str, subject: str) -> Path:
    ca, crt, key = (
        base64.b64encode(path.read_bytes()).decode() for path in (PKI / "ca.crt", *certificate(name, subject))
    )
    return write(
        HOME / f"{name}.kubeconfig",
        f"""apiVersion: v1
kind: Config
current-context: lab
clusters:
- name: lab
  cluster:
    server: https://127.0.0.1:6443
    certificate-authority-data: {ca}
users:
- name: lab
  user:
    client-certificate-data: {crt}
    client-key-data: {key}
contexts:
- name: lab
  context:
    cluster: lab
    user: lab
""",
    )


def node_kubeconfig(name: str) -> Path:
    if not PKI.exists():
        sys.exit(f"lab: instance {LAB!r} has no control plane")
    return kubeconfig(f"node-{name}", f"/O=system:nodes/CN=system:node:{name}")


def apiserver_pids() -> set[int]:
    recorded = HOME / "kube-apiserver.pid"
    return {int(recorded.read_text())} & members() if recorded.exists() else set()


def start_apiserver() -> None:
    if not apiserver_pids():
        arguments = json.loads((HOME / "kube-apiserver.json").read_text())
        write(HOME / "kube-apiserver.pid", spawn(HOME / "kube-apiserver.log", "kube-apiserver", *arguments))
    wait_for("kube-apiserver", lambda: listening(6443) and succeeds("kubectl", "get", "--raw", "/readyz"))


def stop_apiserver() -> None:
    kill_all(apiserver_pids)
    wait_for("port 6443 to close", lambda: not listening(6443))


def start_control_plane() -> None:
    PKI.mkdir(mode=0o700)
    ca, ca_key = certificate(
        "ca", "/CN=lab-ca", "basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign,digitalSignature"
    )
    crt, key = certificate(
        "apiserver",
        "/CN=kube-apiserver",
        "extendedKeyUsage=serverAuth",
        f"subjectAltName=IP:127.0.0.1,IP:{NODE_IP},IP:10.96.0.1,DNS:localhost,"
        "DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc",
    )
    client_crt, client_key = certificate("kubelet-client", "/O=system:masters/CN=kube-apiserver-kubelet-client")
    sa_key = PKI / "service-account.key"
    run("openssl", "genrsa", "-out", sa_key, 2048)
    kubeconfig("admin", "/O=system:masters/CN=admin")
    etcd = "http://127.0.0.1:2379"
    spawn(
        HOME / "etcd.log",
        "etcd",
        *flags(
            data_dir=HOME / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls="http://127.0.0.1:2380",
        ),
    )
    wait_for("etcd", lambda: listening(2379))
    write(
        HOME / "kube-apiserver.json",
        flags(
            etcd_servers=etcd,
            advertise_address=NODE_IP,
            service_cluster_ip_range="10.96.0.0/16",
            tls_cert_file=crt,
            tls_private_key_file=key,
            client_ca_file=ca,
            allow_privileged="true",
            authorization_mode="Node,RBAC",
            enable_admission_plugins="NodeRestriction",
            enable_bootstrap_token_auth="true",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=sa_key,
            service_account_signing_key_file=sa_key,
            kubelet_client_certificate=client_crt,
            kubelet_client_key=client_key,
            kubelet_preferred_address_types="InternalIP",
        )
        + extra("LAB_APISERVER_FLAGS"),
    )
    start_apiserver()
    spawn(
        HOME / "kube-controller-manager.log",
        "kube-controller-manager",
        *flags(
            kubeconfig=HOME / "admin.kubeconfig",
            leader_elect="false",
            secure_port=0,
            root_ca_file=ca,
            service_account_private_key_file=sa_key,
            cluster_signing_cert_file=ca,
            cluster_signing_key_file=ca_key,
            allocate_node_cidrs="true",
            cluster_cidr="10.244.0.0/16",
            flex_volume_plugin_dir=HOME / "flexvolume",
            controllers="*,bootstrapsigner,tokencleaner",
        ),
        *extra("LAB_KCM_FLAGS"),
    )
    if os.environ.get("LAB_SCHEDULER") != "off":
        spawn(
            HOME / "kube-scheduler.log",
            "kube-scheduler",
            *flags(kubeconfig=HOME / "admin.kubeconfig", leader_elect="false", secure_port=0),
        )
    csr = "system:certificates.k8s.io:certificatesigningrequests"
    for role, group in (
        ("system:node-bootstrapper", "system:bootstrappers"),
        (f"{csr}:nodeclient", "system:bootstrappers"),
        (f"{csr}:selfnodeclient", "system:nodes"),
    ):
        run("kubectl", "create", "clusterrolebinding", f"lab:{role}", *flags(clusterrole=role, group=group))
    wait_for("controllers", lambda: succeeds("kubectl", "get", "sa/default", "cm/kube-root-ca.crt"))
