"""A standalone node's tables and discovery, beside those of the real API server."""

import json
import re
from typing import Any

from direct import Client
from support import PKI, Doc, Peer, pod_manifest, wait_for
from test_own_api import admin_of

# The real server must keep the status that it is given.
IDLE = (
    "cronjob daemonset deployment endpointslice garbage-collector job node-lifecycle persistentvolume-binder "
    "pod-garbage-collector replicaset"
)
LAB_ENV = {"LAB_KCM_FLAGS": "--controllers=" + ",".join(f"-{name}-controller" for name in IDLE.split())}
TABLE = {"Accept": "application/json;as=Table;v=v1;g=meta.k8s.io"}
THEN = "2001-01-01T00:00:00Z"


def pods() -> list[Doc]:
    def state(name: str, kind: str, ready: bool = False, **fields: object) -> Doc:
        return {"name": name, "image": "x", "ready": ready, "started": kind == "running", "state": {kind: fields}}

    up, done = state("a", "running", True), state("b", "terminated", exitCode=0, reason="Completed")
    crashed = {"restartCount": 4, "lastState": {"terminated": {"exitCode": 1, "finishedAt": THEN}}}
    ready = [{"type": kind, "status": "True"} for kind in ("Initialized", "Ready", "a.example/gate")]
    statuses: list[Doc] = [
        {},
        {"phase": "Failed", "reason": "Evicted"},
        {"initContainerStatuses": [state("i", "running")], "nominatedNodeName": "there"},
        {"initContainerStatuses": [{**state("i", "waiting", reason="CrashLoopBackOff"), **crashed}]},
        {"initContainerStatuses": [state("i", "terminated", exitCode=0), state("side", "running", True)]},
        {"phase": "Running", "containerStatuses": [up, done], "podIP": "10.1.2.3"},
        {"phase": "Running", "containerStatuses": [up, done], "conditions": ready},
        {"phase": "Running", "containerStatuses": [{**up, **crashed}, state("b", "waiting", reason="ErrImagePull")]},
        {"phase": "Failed", "containerStatuses": [state("a", "terminated", exitCode=137, signal=9), done]},
        {"phase": "Failed", "containerStatuses": [{**done, "name": "a"}, state("b", "terminated", exitCode=2)]},
    ]
    spec = {
        "schedulerName": "nobody",
        "initContainers": [{"name": "i", "image": "x"}, {"name": "side", "image": "x", "restartPolicy": "Always"}],
        "containers": [{"name": "a", "image": "x"}, {"name": "b", "image": "y"}],
        "readinessGates": [{"conditionType": "a.example/gate"}, {"conditionType": "a.example/shut"}],
    }
    gated = {"spec": {**spec, "schedulingGates": [{"name": "a.example/wait"}]}}
    return [gated, *({"spec": spec, "status": status} for status in statuses)]


def samples() -> dict[str, list[Doc]]:
    def template(**more: object) -> Doc:
        spec = pod_manifest("", "", schedulerName="nobody", nodeSelector={"b": "2", "a": "1"}, **more)["spec"]
        return {"metadata": {"labels": {"app": "x", "tier": "y"}}, "spec": spec}

    expression = {"key": "tier", "operator": "In", "values": ["z", "y"]}
    workload = {"selector": {"matchLabels": {"app": "x"}, "matchExpressions": [expression]}, "template": template()}
    job = {"template": template(restartPolicy="Never")}
    cron = {"schedule": "@yearly", "jobTemplate": {"spec": job}}
    ports = [{"name": "a", "port": 80}, {"name": "b", "port": 53, "protocol": "UDP"}]
    balanced = {"loadBalancer": {"ingress": [{"ip": "192.0.2.9"}, {"hostname": "a.example"}]}}
    modes = {"accessModes": ["ReadWriteMany", "ReadWriteOnce"], "storageClassName": "slow"}
    volume = {**modes, "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/var/tmp/unused"}}
    claim = {**modes, "resources": {"requests": {"storage": "1Mi"}}}
    event = {"involvedObject": {"kind": "Pod", "namespace": "default", "name": "p", "fieldPath": "f"}, "reason": "R"}
    series = {"eventTime": "2001-01-01T00:00:00.000000Z", "reportingComponent": "c", "reportingInstance": "i"}
    endpoints = [{"addresses": [f"10.1.0.{host}"]} for host in range(1, 6)]
    roles = {"node-role.kubernetes.io/edge": "", "kubernetes.io/role": "agent"}
    return {
        "pods": pods(),
        "configmaps": [{"data": {"a": "b"}, "binaryData": {"c": "ZA=="}}],
        "secrets": [{"stringData": {"a": "b"}}],
        "serviceaccounts": [{"secrets": [{"name": "s"}]}],
        "nodes": [{"metadata": {"labels": roles}, "spec": {"unschedulable": True}}],
        "events": [
            {**event, "message": " m\n", "count": 3, "source": {"component": "c", "host": "h"}, "lastTimestamp": THEN},
            {**event, **series, "action": "A", "series": {"count": 5, "lastObservedTime": series["eventTime"]}},
        ],
        "services": [
            {"spec": {"ports": ports, "selector": {"b": "2", "a": "1"}, "externalIPs": ["192.0.2.1"]}},
            {"spec": {"clusterIP": "None"}},
            {"spec": {"type": "ExternalName", "externalName": "a.example"}},
            {"spec": {"type": "NodePort", "ports": ports}},
            {"spec": {"type": "LoadBalancer", "ports": ports, "loadBalancerClass": "a.example/b"}},
            {"spec": {"type": "LoadBalancer", "ports": ports, "loadBalancerClass": "a.example/b"}, "status": balanced},
        ],
        "persistentvolumes": [{"spec": volume}],
        "persistentvolumeclaims": [{"spec": claim}, {"spec": {**claim, "storageClassName": "other"}}],
        "endpointslices": [
            {"addressType": "IPv4", "endpoints": endpoints, "ports": [*ports, {"name": "c"}, {"name": "d"}]},
            {"addressType": "IPv4", "endpoints": []},
        ],
        "controllerrevisions": [{"revision": 7, "data": {}}],
        "daemonsets": [{"spec": workload}],
        "deployments": [{"spec": {**workload, "replicas": 2}}],
        "jobs": [
            {"spec": {**job, "parallelism": 2}},
            {"spec": {**job, "completions": 3, "suspend": True}},
            {"spec": {**job, "completions": 0}},
        ],
        "cronjobs": [{"spec": cron}, {"spec": {**cron, "suspend": True}, "status": {"lastScheduleTime": THEN}}],
    }


def place(root: str, resource: Doc) -> str:
    return f"{root}{'/namespaces/default' if resource['namespaced'] else ''}/{resource['name']}"


def put(client: Client, path: str, document: Doc) -> None:
    made = client.send("POST", path, document)
    if document.get("status"):
        client.send("PATCH", f"{path}/{made['metadata']['name']}/status", {"status": document["status"]})


def table(client: Client, path: str) -> Any:
    status, text = client.request(f"{path}?includeObject=Object", headers=TABLE)
    assert status == 200, text
    return json.loads(text)


def shown(found: Doc, row: Doc) -> list[tuple[Any, ...]]:
    """Recent ages move between two requests, and a copy is younger than its original."""
    cells = [re.sub(r"^(\d+[ms])+$", "recent", cell) if isinstance(cell, str) else cell for cell in row["cells"]]
    return [
        (column["name"], column["priority"], cell)
        for column, cell in zip(found["columnDefinitions"], cells, strict=True)
    ]


def test_every_kind_has_the_real_servers_columns_and_cells(peer: Peer) -> None:
    real = Client((PKI / "admin.crt", PKI / "admin.key"), address=("127.0.0.1", 6443))
    # The later, empty flag makes the lab's node a standalone one. The real server has the default port.
    own = admin_of(peer, peer.start_node("--kubeconfig=", wait=False))
    resources = []
    for root in (root for root in json.loads(own.get("/"))["paths"] if root.endswith("/v1")):
        known = {resource["name"]: resource for resource in json.loads(real.get(root))["resources"]}
        for resource in json.loads(own.get(root))["resources"]:
            want = {name: value for name, value in known[resource["name"]].items() if name != "storageVersionHash"}
            assert {name: value for name, value in resource.items() if value != []} == want
            resources += [(root, resource)] if "list" in resource["verbs"] else []

    for root, resource in resources:
        for number, sample in enumerate(samples().get(resource["name"], [])):
            metadata = {"name": f"sample-{number}", **sample.get("metadata", {})}
            put(own, place(root, resource), {**sample, "metadata": metadata})
    owner = "daemonset.apps/sample-0"
    wait_for("the controllers", lambda: owner in str(table(own, "/apis/apps/v1/controllerrevisions")))
    wait_for("a ReplicaSet", lambda: table(own, "/apis/apps/v1/replicasets")["rows"])

    differences = []
    # Each row carries the object that it was made from, whatever the controllers have done since.
    for root, resource in resources:
        path = place(root, resource)
        ours = table(own, path)
        assert ours["rows"], path
        for row in ours["rows"]:
            copy = row["object"]
            name = copy["metadata"]["name"]
            del copy["metadata"]["resourceVersion"]
            if copy["kind"] == "Job":
                copy["spec"]["manualSelector"] = True
            if real.request(f"{path}/{name}")[0] == 404:
                put(real, path, copy)
            elif copy["kind"] != "Namespace":
                continue
            theirs = table(real, f"{path}/{name}")
            pairs = zip(shown(ours, row), shown(theirs, theirs["rows"][0]), strict=True)
            differences += [(path, name, pair) for pair in pairs if pair[0] != pair[1]]
    # On purpose, as in `coracle pods`: a first container that completed does not hide a later one that failed.
    failure = (("Status", 0, "ExitCode:2"), ("Status", 0, "Completed"))
    assert differences == [("/api/v1/namespaces/default/pods", "sample-10", failure)], differences
