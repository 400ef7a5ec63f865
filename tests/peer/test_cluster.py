"""coracle as an ordinary node: its Node object, pods placed by the real scheduler, their status, and mirrors."""

import ipaddress
import json
import os
import re
import time
from typing import Any

from joining import await_renewal, conditions, items, lease, ready, running, static_pod, write_manifest
from support import DEADLINE, NODE_IP, PKI, Peer, lab, pod_manifest, run, wait_for

POLITE = "trap 'exit 0' TERM; sleep 1000 & wait"


def patch_status(peer: Peer, name: str, status: object) -> None:
    peer.kubectl("patch", name, "--subresource=status", "--patch", json.dumps({"status": status}))


def test_the_node_describes_itself_and_then_keeps_quiet(peer: Peer) -> None:
    node = peer.start_node("--node-labels=site=dock", "--register-with-taints=wet=very:PreferNoSchedule")
    found = ready(peer, "node/coracle")
    assert {"site": "dock", "kubernetes.io/os": "linux"}.items() <= found["metadata"]["labels"].items()
    assert found["spec"]["taints"] == [{"key": "wet", "value": "very", "effect": "PreferNoSchedule"}]
    calm = {"Ready": "True", "MemoryPressure": "False", "DiskPressure": "False", "PIDPressure": "False"}
    assert conditions(found) == calm
    assert found["status"]["capacity"]["cpu"] == str(os.cpu_count())
    assert found["status"]["nodeInfo"]["kernelVersion"] == os.uname().release
    assert lease(peer)["metadata"]["ownerReferences"][0]["uid"] == found["metadata"]["uid"]

    pod = peer.run_pod("web", POLITE)
    subnet = ipaddress.ip_network(peer.get("node/coracle")["spec"]["podCIDR"])
    assert ipaddress.ip_address(pod["status"]["podIP"]) in subnet
    wait_for("the node's events", lambda: "NodeReady" in peer.kubectl("describe", "node/coracle").stdout)
    described = peer.kubectl("describe", "node/coracle").stdout
    for line in (rf"InternalIP: +{NODE_IP}", "HolderIdentity: +coracle", "Version: +coracle://", " web "):
        assert re.search(line, described), f"{line}\n{described}"

    def patches() -> list[str]:
        metrics = peer.kubectl("get", "--raw=/metrics").stdout
        return re.findall(
            r'^apiserver_request_total.*resource="(?:pods|nodes)".*"status",verb="PATCH".*', metrics, re.M
        )

    before, containers = patches(), running(node)
    node.stop(keep_pods=True)
    node.start()
    await_renewal(peer)
    after = patches()
    assert [line for line in after if '"pods"' in line] == [line for line in before if '"pods"' in line] != []
    await_renewal(peer)
    assert patches() == after
    assert running(node) == containers


def test_the_node_object_is_mended(peer: Peer) -> None:
    node = peer.start_node("--node-labels=site=dock")
    write_manifest(node, "static", static_pod(peer, "static"))
    ready(peer, "pod/static-coracle")
    containers, old_uid = running(node), peer.get("node/coracle")["metadata"]["uid"]

    peer.kubectl("delete", "node/coracle", "--wait=false")
    found = wait_for("a new Node", lambda: (it := ready(peer, "node/coracle"))["metadata"]["uid"] != old_uid and it)
    assert found["metadata"]["labels"]["site"] == "dock"

    def owned(item: Any) -> bool:
        return [owner["uid"] for owner in item["metadata"]["ownerReferences"]] == [found["metadata"]["uid"]]

    wait_for("a new lease and mirror", lambda: owned(lease(peer)) and owned(ready(peer, "pod/static-coracle")))
    assert running(node) == containers

    others = {"type": "example.com/Dry", "status": "True"}
    patch_status(peer, "node/coracle", {"conditions": [others, {"type": "Ready", "status": "Unknown"}]})
    assert conditions(ready(peer, "node/coracle"))[others["type"]] == "True"

    run("ip", "address", "replace", "10.200.0.77/24", "dev", "lab0")
    node.stop(keep_pods=True)
    node.start("--node-ip=10.200.0.77")
    addresses = [{"type": "InternalIP", "address": "10.200.0.77"}, {"type": "Hostname", "address": "coracle"}]
    wait_for("the new address alone", lambda: peer.get("node/coracle")["status"]["addresses"] == addresses)
    run("ip", "address", "delete", "10.200.0.77/24", "dev", "lab0")


def test_the_node_follows_its_address(peer: Peer) -> None:
    peer.start_node("--node-ip=")
    peer.run_pod("web", f"echo ahoy; {POLITE}")

    def is_at(ip: str) -> bool:
        addresses = [address["address"] for address in peer.get("node/coracle")["status"]["addresses"]]
        return addresses == [ip, "coracle"] and peer.get("pod/web")["status"]["hostIP"] == ip

    assert is_at(NODE_IP)
    run("ip", "address", "add", "10.201.0.1/24", "dev", "lab1")
    try:
        run("ip", "route", "add", "default", "dev", "lab1")
        wait_for("the new address", lambda: is_at("10.201.0.1"))
        assert peer.kubectl("logs", "web").stdout == "ahoy\n"
    finally:
        run("ip", "address", "del", "10.201.0.1/24", "dev", "lab1")
    wait_for("the old address", lambda: is_at(NODE_IP))


def test_labels_and_extended_resources_added_later_admit_pods(peer: Peer) -> None:
    peer.start_node()
    peer.kubectl("label", "node/coracle", "late=yes")
    patch_status(peer, "node/coracle", {"capacity": {"example.com/dongle": "2"}})
    manifest = pod_manifest("user", POLITE, nodeSelector={"late": "yes"})
    manifest["spec"]["containers"][0]["resources"] = {"limits": {"example.com/dongle": "1"}}
    peer.apply(manifest)
    ready(peer, "pod/user")
    patch_status(peer, "node/coracle", {"capacity": {"example.com/dongle": None}})
    wait_for("it to go", lambda: "example.com/dongle" not in peer.get("node/coracle")["status"]["allocatable"])


def test_a_deployment_runs_rolls_scales_and_drains(peer: Peer) -> None:
    node = peer.start_node()
    labels = {"app": "web"}
    template = {"metadata": {"labels": labels}, "spec": pod_manifest("", POLITE)["spec"]}
    spec = {"replicas": 3, "selector": {"matchLabels": labels}, "template": template}
    peer.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec})

    def settled(count: int) -> set[str]:
        peer.kubectl("rollout", "status", "deployment/web", f"--timeout={DEADLINE}s")
        wait_for(f"{count} pods", lambda: len(items(peer, "pods")) == count)
        names = {pod["metadata"]["name"] for pod in items(peer, "pods")}
        wait_for("the node to run just those", lambda: running(node).keys() == names)
        return names

    first = settled(3)
    peer.kubectl("set", "env", "deployment/web", "VERSION=2")
    second = settled(3)
    assert not first & second
    peer.kubectl("scale", "deployment/web", "--replicas=6")
    assert settled(6) > second
    peer.kubectl("scale", "deployment/web", "--replicas=2")
    settled(2)

    peer.kubectl("drain", "coracle", f"--timeout={DEADLINE}s")
    assert not running(node)
    assert peer.get("node/coracle")["spec"]["unschedulable"]
    peer.kubectl("uncordon", "coracle")
    settled(2)
    peer.kubectl("delete", "deployment/web")


def test_status_leaves_others_conditions_and_is_final_before_the_pod_goes(peer: Peer) -> None:
    peer.start_node()
    gate = "example.com/gate"
    manifest = pod_manifest("web", "trap 'exit 7' TERM; echo up; sleep 1000 & wait", terminationGracePeriodSeconds=600)
    manifest["spec"]["readinessGates"] = [{"conditionType": gate}]
    manifest["metadata"]["finalizers"] = ["example.com/hold"]
    peer.apply(manifest)
    wait_for("its container", lambda: conditions(peer.get("pod/web"))["ContainersReady"] == "True")
    wait_for("its trap", lambda: peer.kubectl("logs", "web").stdout == "up\n")
    assert conditions(peer.get("pod/web"))["Ready"] == "False"
    patch_status(peer, "pod/web", {"conditions": [{"type": gate, "status": "True", "reason": "Open"}]})
    by_type = {condition["type"]: condition for condition in ready(peer, "pod/web")["status"]["conditions"]}
    assert by_type[gate]["reason"] == "Open" and "reason" not in by_type["Ready"]

    patch_status(peer, "pod/web", {"conditions": [{"type": "Ready", "status": "False"}]})
    ready(peer, "pod/web")

    peer.kubectl("delete", "pod/web", "--wait=false")
    pod = wait_for(
        "its deletion", lambda: (it := peer.get("pod/web"))["metadata"]["deletionGracePeriodSeconds"] == 0 and it
    )
    assert pod["status"]["phase"] == "Failed" and conditions(pod)[gate] == "True"
    assert pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 7
    peer.kubectl("patch", "pod/web", "--type=merge", '--patch={"metadata":{"finalizers":null}}')
    assert peer.get("pod/web") is None


def test_a_pod_gets_its_token_and_its_events_are_merged(peer: Peer) -> None:
    peer.start_node()
    manifest = pod_manifest("web", POLITE, nodeName="coracle")
    manifest["spec"]["containers"][0]["readinessProbe"] = {"exec": {"command": ["false"]}, "periodSeconds": 1}
    peer.apply(manifest)

    def counts(reason: str) -> list[int]:
        return [event["count"] for event in items(peer, "events") if event["reason"] == reason]

    wait_for("a repeated event", lambda: counts("Unhealthy")[0] >= 3)
    assert len(counts("Unhealthy")) == 1 and counts("Started") == [1]
    assert "Readiness probe failed" in peer.kubectl("describe", "pod/web").stdout

    def read(name: str) -> str:
        return peer.kubectl("exec", "web", "--", "cat", f"/var/run/secrets/kubernetes.io/serviceaccount/{name}").stdout

    assert (read("namespace"), read("ca.crt")) == (peer.namespace, (PKI / "ca.crt").read_text())
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": read("token")}}
    user = json.loads(peer.kubectl("create", "-f-", "-ojson", stdin=json.dumps(review)).stdout)["status"]["user"]
    assert user["username"] == f"system:serviceaccount:{peer.namespace}:default"
    assert user["extra"]["authentication.kubernetes.io/pod-name"] == ["web"]


def test_a_token_is_replaced_when_it_is_due(peer: Peer) -> None:
    node = peer.start_node()
    peer.run_pod("web", POLITE)

    def token() -> str:
        return peer.kubectl("exec", "web", "--", "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token").stdout

    # The server grants no less than ten minutes, so bring forward the time that the node has noted.
    first = token()
    node.stop(keep_pods=True)
    soon = int((time.clock_gettime(time.CLOCK_BOOTTIME) + 10) * 1e6)
    lab("node-exec", node.name, "sh", "-c", f"sed -i 's/^[0-9]*/{soon}/' {node.state}/run/pods/*/tokens/*")
    node.start()
    wait_for("a new token", lambda: token() != first)


def test_a_service_with_deep_managed_fields_holds_up_no_pod(peer: Peer) -> None:
    fields: dict[str, Any] = {}
    for _ in range(200):
        fields = {"f:deep": fields}
    entry = {"manager": "m", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": fields}
    peer.kubectl("create", "service", "clusterip", "deep", "--tcp=80")
    peer.kubectl("patch", "service/deep", "--type=merge", "-p", json.dumps({"metadata": {"managedFields": [entry]}}))
    assert json.dumps(peer.get("service/deep", "--show-managed-fields")).count("f:deep") == 200
    peer.start_node()
    peer.run_pod("web", POLITE)
    assert "DEEP_SERVICE_PORT=80" in peer.kubectl("exec", "web", "--", "env").stdout


def test_a_static_pod_has_a_mirror(peer: Peer) -> None:
    node = peer.start_node()
    metadata = {"name": "local", "namespace": peer.namespace}
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a": "1"}}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"b": "2"}}
    manifest = static_pod(peer, "web", "echo $(cat /c/a /p/b) $a $B $PLAIN; exec sleep 1000")
    manifest["spec"]["volumes"] = [
        {"name": "c", "configMap": {"name": "local"}},
        {"name": "p", "projected": {"sources": [{"secret": {"name": "local"}}]}},
    ]
    manifest["spec"]["containers"][0].update(
        volumeMounts=[{"name": name, "mountPath": f"/{name}"} for name in "cp"],
        envFrom=[{"configMapRef": {"name": "local"}}],
        env=[
            {"name": "B", "valueFrom": {"secretKeyRef": {"name": "local", "key": "b"}}},
            {"name": "PLAIN", "value": "3"},
        ],
    )
    write_manifest(node, "web", config_map, secret, manifest)

    def mirror_after(old: Any) -> Any:
        uid = old["metadata"]["uid"]
        return wait_for("a new mirror", lambda: (it := ready(peer, "pod/web-coracle"))["metadata"]["uid"] != uid and it)

    first, containers = ready(peer, "pod/web-coracle"), running(node)
    assert '"local"' not in json.dumps(first["spec"])
    assert first["spec"]["containers"][0]["env"] == [{"name": "PLAIN", "value": "3"}]
    wait_for("its log", lambda: peer.kubectl("logs", "web-coracle").stdout == "12 1 2 3\n")
    wait_for("its events", lambda: "Started" in peer.kubectl("describe", "pod/web-coracle").stdout.split("Events:")[1])

    peer.kubectl("delete", "pod/web-coracle", "--wait=false")
    second = mirror_after(first)
    assert running(node) == containers

    write_manifest(node, "web", static_pod(peer, "web"))
    assert "volumes" not in mirror_after(second)["spec"]

    node.stop(keep_pods=True)
    (node.manifests / "web.yaml").unlink()
    node.start()
    wait_for("the mirror to go", lambda: peer.get("pod/web-coracle") is None)


def test_a_full_disk_is_reported(peer: Peer) -> None:
    disk = peer.tmp / "disk"
    run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=20m", "tmpfs", disk)
    try:
        (disk / "ballast").write_bytes(bytes(19 << 20))
        node = peer.start_node(f"--state-dir={disk}/state", wait=False)
        found = ready(peer, "node/coracle")
        assert conditions(found)["DiskPressure"] == "True"
        assert found["status"]["capacity"]["ephemeral-storage"] == "20Mi"
        node.stop()
    finally:
        run("umount", "--lazy", disk)


def test_the_mirror_shows_a_rollback(peer: Peer) -> None:
    node = peer.start_node()
    good = static_pod(peer, "web", "echo good; exec sleep 1000")
    write_manifest(node, "web", good)
    ready(peer, "pod/web-coracle")
    bad = static_pod(peer, "web", "")
    bad["metadata"]["annotations"] = {"coracle/rollback-after": "1s"}
    bad["spec"]["containers"][0]["command"] = ["/no-such-program"]
    write_manifest(node, "web", bad)

    def is_marked() -> bool:
        return "coracle/rolled-back" in ready(peer, "pod/web-coracle")["metadata"]["annotations"]

    wait_for("the mark", is_marked)
    wait_for("the old version", lambda: peer.kubectl("logs", "web-coracle").stdout == "good\n")
    containers = running(node)
    write_manifest(node, "web", good)
    wait_for("the mark to go", lambda: not is_marked())
    assert running(node) == containers


def test_a_pod_from_the_cluster_cannot_pass_for_a_static_one(peer: Peer) -> None:
    peer.start_node()
    manifest = pod_manifest("web", POLITE, nodeName="coracle")
    manifest["metadata"]["annotations"] = {"kubernetes.io/config.source": "file"}
    manifest["spec"]["containers"][0]["image"] = "host"
    peer.apply(manifest)
    status = wait_for("a refusal", lambda: (it := peer.get("pod/web")["status"])["phase"] == "Failed" and it)
    assert "host" in status["message"]
    peer.kubectl("delete", "pod/web")
