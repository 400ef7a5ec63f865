"""Pods across two nodes of a real cluster: on the built-in bridge, and with Debian's CNI plugins and kube-proxy."""

import ipaddress
import json
import os
import stat
import urllib.request
from pathlib import Path

from support import BUSYBOX, HOME, NODE_IP, Doc, Node, Peer, lab, pod_manifest, run, wait_for

# Tells each client the pod's name, and whom it takes the client for.
SERVER = r"""mkdir -p /www/cgi-bin; cd /www/cgi-bin
printf '#!/bin/sh\necho; echo %s $REMOTE_ADDR\n' `hostname` > who; chmod +x who
exec httpd -f -p 0.0.0.0:80 -h /www"""


def server(name: str, node: str, **container: object) -> Doc:
    main = {"name": "main", "image": BUSYBOX, "command": ["sh", "-c", SERVER], **container}
    pod = pod_manifest(name, "", nodeName=node, containers=[main])
    pod["metadata"]["labels"] = {"app": name}
    return pod


def address(peer: Peer, name: str, subnet: str = "0.0.0.0/0") -> str:
    def running() -> str:
        status = peer.get(f"pod/{name}")["status"]
        assert status["containerStatuses"][0]["ready"]
        assert ipaddress.ip_address(status["podIP"]) in ipaddress.ip_network(subnet)
        return str(status["podIP"])

    return wait_for(f"pod {name} to run in {subnet}", lambda: peer.get(f"pod/{name}") and running())


def await_answer(peer: Peer, client: str, host: str, want: str) -> None:
    def answered() -> bool:
        said = peer.kubectl("exec", client, "--", "timeout", "5", "wget", "-qO-", f"http://{host}/cgi-bin/who").stdout
        assert said.split() == want.split(), said
        return True

    wait_for(f"{client} to reach {host}", answered)


def expose(peer: Peer, name: str) -> str:
    peer.kubectl("expose", "pod", name, "--port=80")
    return str(peer.get(f"service/{name}")["spec"]["clusterIP"])


def grant() -> None:
    """What the manual asks for."""
    for example in ("pod-routes", "service-proxy"):
        run("kubectl", "apply", "--filename", Path(__file__).parents[2] / "examples" / example)


def on(node: Node, *argv: object) -> str:
    return lab("node-exec", node.name, *argv).stdout


def subnet_of(peer: Peer, node: Node) -> str:
    return str(wait_for("a pod CIDR", lambda: peer.get(f"node/{node.name}")["spec"]["podCIDR"]))


def test_two_nodes_reach_each_others_pods_and_a_cluster_ip(peer: Peer) -> None:
    run("kubectl", "delete", "clusterrolebinding", "coracle-pod-routes", "--ignore-not-found")
    # A static pod starts while there is no server.
    lab("apiserver", "stop")
    one = peer.start_node("--service-proxy", "--pod-cidr=10.99.0.0/24", name="one", apart=True, wait=False)
    early = pod_manifest("early", "exec sleep 1000")
    early["metadata"]["namespace"] = peer.namespace
    (one.manifests / "early.json").write_text(json.dumps(early))
    wait_for("the fallback address", lambda: "10.99.0.2" in one.coracle("pods", "-o", "json").stdout)
    lab("apiserver", "start")
    wait_for("the Node", lambda: peer.get("node/one"))
    address(peer, "early-one", "10.99.0.0/24")

    def refusals() -> list[Doc]:
        events = json.loads(one.coracle("events", "-o", "json").stdout)["items"]
        return [event for event in events if event["reason"] == "NoPodRoutes"]

    assert "system:nodes list and watch nodes" in wait_for("the warning", refusals)[0]["message"]
    grant()
    two = peer.start_node("--service-proxy", name="two", apart=True)
    address(peer, "early-one", subnet_of(peer, one))
    for name, node in (("a", one), ("b", two)):
        peer.apply(server(name, node.name))
    a, b = address(peer, "a", subnet_of(peer, one)), address(peer, "b", subnet_of(peer, two))
    await_answer(peer, "a", b, f"b {a}")
    await_answer(peer, "b", a, f"a {b}")
    await_answer(peer, "a", expose(peer, "b"), f"b {a}")
    await_answer(peer, "b", expose(peer, "a"), f"a {b}")
    assert [event["count"] for event in refusals()] == [1]
    assert "10.99.0." not in on(one, "ip", "address")

    # A network manager drops the route, and then the other node leaves.
    route = subnet_of(peer, two)
    on(one, "ip", "route", "delete", route)
    await_answer(peer, "a", b, f"b {a}")
    two.stop()
    peer.kubectl("delete", "node", "two")
    wait_for("the route to go", lambda: route not in on(one, "ip", "route"))


def test_a_node_moves_to_real_cni_plugins_beside_the_real_kube_proxy(peer: Peer) -> None:
    grant()
    conf, leases = peer.tmp / "cni/net.d", peer.tmp / "leases"
    flags = (f"--cni-conf-dir={conf}",)
    plain = peer.start_node("--service-proxy", name="plain", apart=True)
    node = peer.start_node(*flags, name="cni", apart=True)
    subnet = subnet_of(peer, node)
    peer.apply(server("a", "plain"))
    peer.apply(server("b", "cni", ports=[{"containerPort": 80, "hostPort": 8080}]))
    a = address(peer, "a")
    address(peer, "b", subnet)

    ipam = {"type": "host-local", "dataDir": str(leases), "ranges": [[{"subnet": subnet}], [{"subnet": "fd00:6::/64"}]]}
    plugins = [
        {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True, "hairpinMode": True, "ipam": ipam},
        {"type": "portmap", "capabilities": {"portMappings": True}},
    ]
    conf.mkdir(parents=True)
    (conf / "10-lab.conflist").write_text(json.dumps({"cniVersion": "1.0.0", "name": "lab", "plugins": plugins}))

    def addresses() -> list[str]:
        """Once they are the plugin's."""
        status = peer.get("pod/b")["status"]
        assert status["containerStatuses"][0]["ready"] and len(status["podIPs"]) == 2
        return [entry["ip"] for entry in status["podIPs"]]

    def leased() -> list[str]:
        return sorted(path.name for path in (leases / "lab").iterdir() if not path.name.startswith("l"))

    b, b6 = wait_for("the pod to move to CNI", addresses)
    assert leased() == [b, b6]
    assert "coracle" not in on(node, "ip", "link")

    # The bridge plugin leaves routes between nodes to the administrator.
    on(node, "ip", "route", "add", subnet_of(peer, plain), "via", plain.sandbox.ip)
    # Those conntrack settings belong to the whole machine.
    untouched = [f"--conntrack-{it}=0" for it in ("max-per-core", "tcp-timeout-established", "tcp-timeout-close-wait")]
    proxy = (f"--kubeconfig={HOME}/admin.kubeconfig", "--hostname-override=cni", "--cluster-cidr=10.244.0.0/16")
    node.sandbox.start("kube-proxy", "kube-proxy", *proxy, "--oom-score-adj=0", *untouched)
    await_answer(peer, "a", b, f"b {a}")
    await_answer(peer, "b", a, f"a {b}")
    await_answer(peer, "a", expose(peer, "b"), f"b {a}")
    await_answer(peer, "b", expose(peer, "a"), f"a {b}")
    with urllib.request.urlopen(f"http://{node.sandbox.ip}:8080/cgi-bin/who", timeout=60) as answer:
        assert answer.read().decode().split() == ["b", NODE_IP]

    # A new agent runs no plugin for a pod that is attached. After a power cut the old addresses are given back.
    node.stop(keep_pods=True)
    node.start(*flags)
    await_answer(peer, "b", a, f"a {b}")
    assert leased() == [b, b6]
    node.stop()
    node.start(*flags)
    assert wait_for("new addresses", lambda: addresses() != [b, b6] and addresses()) == leased()

    # The configuration that made the pod undoes it, and the node waits for the network's return until then.
    (conf / "10-lab.conflist").unlink()
    peer.kubectl("wait", "node/cni", "--for=condition=Ready=false", "--timeout=180s")
    peer.kubectl("delete", "pod", "b")
    assert leased() == []
    assert "8080" not in on(node, "iptables-save")
    assert list((node.state / "cni").iterdir()) == []
    peer.kubectl("wait", "node/cni", "--for=condition=Ready", "--timeout=180s")


def test_the_scheduler_places_a_pod_once_its_device_is_plugged_in(peer: Peer) -> None:
    radio = peer.tmp / "radio0"
    peer.start_node(f"--device=radio={radio}", "--pod-routes=false")
    for name, placed in (("free", {}), ("bound", {"nodeName": "coracle"})):
        pod = pod_manifest(name, "exec sleep 1000", **placed)
        pod["spec"]["containers"][0]["resources"] = {"limits": {"coracle/radio": "1"}}
        peer.apply(pod)
    wait_for("the reason", lambda: "nothing matches" in json.dumps(peer.get("pod/bound")["status"]))
    wait_for("the scheduler's", lambda: "Insufficient coracle/radio" in json.dumps(peer.get("pod/free")["status"]))
    peer.kubectl("delete", "pod", "bound")
    os.mknod(radio, stat.S_IFCHR | 0o600, os.makedev(1, 5))
    address(peer, "free")
    assert peer.kubectl("exec", "free", "--", "head", "-c3", "/dev/radio0").stdout == "\0\0\0"
    assert peer.get("node/coracle")["status"]["allocatable"]["coracle/radio"] == "1"
