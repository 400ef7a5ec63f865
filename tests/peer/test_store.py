"""One sequence of requests to a standalone node and to the real API server, and kills in the middle of binds."""

import http.client
import json
import os
import random
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from direct import Client
from support import PKI, Doc, Node, Peer, lab, wait_for
from test_own_api import admin_of

LAB_ENV = {"LAB_KCM_FLAGS": "--controllers=serviceaccount-controller"}
CORE, APPS, BATCH = (f"/{root}/v1/namespaces/s" for root in ("api", "apis/apps", "apis/batch"))
PODS, MAPS, SERVICES = (f"{CORE}/{plural}" for plural in ("pods", "configmaps", "services"))
MEDIA = {
    "JSON": "application/json-patch+json",
    "MERGE": "application/merge-patch+json",
    "STRATEGIC": "application/strategic-merge-patch+json",
    "APPLY": "application/apply-patch+yaml",
}
# What each server makes up for itself, and what a controller may have written by the time of the answer.
MADE_UP = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<=access-)\w{5}|(?<=made-)\w{5}|\d{4}-\d\d-\d\dT[\d:]{8}Z"
UNCOMPARED = {
    "managedFields",
    "resourceVersion",
    "continue",
    "remainingItemCount",
    "token",
    "deployment.kubernetes.io/revision",
}

# The code of Kubernetes, and that of coracle. docs/store.md gives the reasons.
DELIBERATE = {
    "bind: host port taken": (201, 409),
    "create: host port taken": (201, 409),
    "bind: no target": (500, 422),
    "bind: target not a node": (500, 422),
    "create: with a version": (500, 400),
    "create: unknown priority class": (403, 201),
    "delete: malformed options": (500, 400),
    "patch: malformed directive": (500, 400),
    "patch: item without its key": (500, 400),
    "patch: server-side apply": (201, 415),
}


class Session:
    """One connection, and what came of each request on it."""

    def __init__(self, client: Client) -> None:
        self.connection, self.headers = client.connect(), client.headers()
        self.seen: list[tuple[str, int, Any]] = []

    def ask(self, verb: str, path: str, body: object = None) -> tuple[int, Any]:
        headers = {**self.headers, "Content-Type": MEDIA.get(verb, "application/json")}
        text = None if body is None else json.dumps(body)
        self.connection.request("PATCH" if verb in MEDIA else verb, path, text, headers)
        reply = self.connection.getresponse()
        return reply.status, json.load(reply)

    def __call__(self, verb: str, path: str, body: object = None, label: str = "") -> Any:
        code, answer = self.ask(verb, path, body)
        if code >= 400:
            causes = answer.get("details", {}).get("causes", [])
            gist = [answer.get("reason"), sorted({cause["field"] for cause in causes})]
        else:
            gist = json.loads(re.sub(MADE_UP, "*", json.dumps(answer)), object_hook=comparable)
        self.seen.append((label or f"{verb} {path} {json.dumps(body):.300}", code, gist))
        return answer

    def note(self, label: str, fact: object) -> None:
        self.seen.append((label, 0, fact))


def comparable(fields: Doc) -> Doc:
    if fields.get("kind") in ("Deployment", "ReplicaSet", "DaemonSet", "Job", "CronJob"):
        fields.pop("status", None)
    # A standalone node is its own load balancer, and reports that in its own time.
    fields.pop("loadBalancer", None)
    for item in fields.get("items") or []:
        item.pop("kind", None), item.pop("apiVersion", None)
    for name in ("clusterIP", "clusterIPs", "nodePort", "healthCheckNodePort"):
        if fields.get(name):
            fields[name] = "None" in str(fields[name]) or "allocated"
    return {name: value for name, value in fields.items() if name not in UNCOMPARED and value not in ({}, "", None)}


def named(name: str, **metadata: object) -> Doc:
    return {"metadata": {"name": name, **metadata}}


def pod(name: str, port: int = 0, **spec: object) -> Doc:
    container = {"name": "c", "image": "i:1", "ports": [{"containerPort": 80, "hostPort": port}]}
    return {**named(name), "spec": {"containers": [container], "schedulerName": "nobody", **spec}}


def binding(name: str, node: str, **metadata: object) -> Doc:
    return {**named(name, **metadata), "target": {"name": node}}


def objects(do: Session) -> None:
    first = do("POST", MAPS, {**named("a", labels={"x": "1"}, uid="mine"), "data": {"k": "v"}})
    for body in (named("a"), named("Bad_Name"), {}, named("b", namespace="other"), {"kind": "Secret"}, [], {"data": 1}):
        do("POST", MAPS, body)
    do("POST", MAPS, named("b", resourceVersion="1"), "create: with a version")
    do("POST", "/api/v1/namespaces/absent/configmaps", named("a"))
    do("POST", MAPS, {"metadata": {"generateName": "made-"}})
    for query in ("dryRun=All", "fieldValidation=Strict", "fieldValidation=Ignore"):
        do("POST", f"{MAPS}?{query}", {**named("b", labels={"x": "2"}), "misspelt": 1})
        do("GET", f"{MAPS}/b")
    do.note("a no-op keeps the version", do("PUT", f"{MAPS}/a", first)["metadata"] == first["metadata"])
    for body in (
        {**first, "data": {"k": "w"}},
        first,
        named("a", uid="other"),
        named("b"),
        named("a", labels={"x": "1"}),
    ):
        do("PUT", f"{MAPS}/a", body)
    do("PUT", f"{MAPS}/absent", named("absent"))
    for metadata in (
        {"uid": "x"},
        {"name": "x"},
        {"resourceVersion": "1"},
        {"deletionTimestamp": "2020-01-01T00:00:00Z"},
    ):
        do("MERGE", f"{MAPS}/a", {"metadata": metadata})
    do("MERGE", f"{MAPS}/b", {"immutable": True, "metadata": {"creationTimestamp": None, "generation": 7}})
    do("MERGE", f"{MAPS}/b", {"data": {"k": "v"}})

    for query in ("x", "x%3D1", "x!%3D1,x", "x+in+(1,2)", "x+in", "x&fieldSelector=metadata.name%3D%3Db"):
        do("GET", f"{MAPS}?labelSelector={query}")
    for query in ("fieldSelector=data.k%3Dv", "fieldSelector=metadata.name", "continue=x"):
        do("GET", f"{MAPS}?{query}")
    page = do("GET", f"{MAPS}?labelSelector=x&limit=1")
    do("MERGE", f"{MAPS}/b", named("b", labels={"x": "3"}))
    do("GET", f"{MAPS}?labelSelector=x&limit=1&continue={page['metadata']['continue']}", label="the second page")

    do("DELETE", f"{MAPS}/a", {"gracePeriodSeconds": "x"}, "delete: malformed options")
    for how in (
        {"preconditions": {"uid": "x"}},
        {"preconditions": {"resourceVersion": "1"}},
        {"propagationPolicy": "Sideways"},
        {"propagationPolicy": "Orphan", "orphanDependents": True},
        {"dryRun": ["All"]},
        {"dryRun": ["All"], "propagationPolicy": "Foreground"},
        {"dryRun": ["All"], "orphanDependents": True},
        {"gracePeriodSeconds": 100},
        None,
    ):
        do("DELETE", f"{MAPS}/a", how)
    do("POST", MAPS, named("held", finalizers=["a.test/one", "a.test/two"]))
    do("DELETE", f"{MAPS}/held", {"orphanDependents": False})
    do("DELETE", f"{MAPS}/held")
    do("POST", MAPS, named("held"))
    for finalizers in (["a.test/new"], ["a.test/two"], [], []):
        do("MERGE", f"{MAPS}/held", named("held", finalizers=finalizers))
    do("DELETE", f"{MAPS}?labelSelector=x")
    do("GET", f"{MAPS}/b")

    do("POST", f"{CORE}/secrets", {**named("a"), "stringData": {"k": "v"}, "type": "a.test/kind"})
    do("MERGE", f"{CORE}/secrets/a", {"stringData": {"l": "w"}})
    do("MERGE", f"{CORE}/secrets/a", {"type": "Opaque"})
    do("GET", f"{CORE}/secrets?fieldSelector=type%3Da.test/kind")
    about = {
        "involvedObject": {"kind": "Pod", "namespace": "s", "name": "e"},
        "reason": "R",
        "reportingComponent": "me",
    }
    do("PUT", f"{CORE}/events/e", {**named("e"), **about})
    for query in ("involvedObject.name%3De,reason%3DR", "source%3Dme", "type%3Dx", "message%3Dx"):
        do("GET", f"{CORE}/events?fieldSelector={query}")
    do("POST", "/api/v1/namespaces", named("leaving", finalizers=["a.test/hold"]))
    do("MERGE", "/api/v1/namespaces/leaving", {"spec": {"finalizers": []}, "status": {"phase": "Terminating"}})
    for name in ("leaving", "default", "kube-system", "absent"):
        do("DELETE", f"/api/v1/namespaces/{name}")
    do("POST", "/api/v1/namespaces/leaving/configmaps", named("late"))


def pods(do: Session) -> None:
    account = {**named("quiet"), "automountServiceAccountToken": False, "imagePullSecrets": [{"name": "pull"}]}
    do("POST", f"{CORE}/serviceaccounts", account)
    for name, spec in (("quiet", {"audiences": ["x"]}), ("quiet", {"expirationSeconds": 5}), ("absent", {})):
        do("POST", f"{CORE}/serviceaccounts/{name}/token?dryRun=All", {"spec": spec})
        do.seen[-1] = (*do.seen[-1][:2], None)
    variants: list[Doc] = [
        {"serviceAccountName": "quiet"},
        {"serviceAccountName": "quiet", "automountServiceAccountToken": True},
        {"serviceAccountName": "absent"},
        {"priorityClassName": "system-node-critical"},
        {"priority": 5},
        {"tolerations": [{"operator": "Exists"}]},
        {"containers": [{"name": "c", "image": "i", "resources": {"limits": {"cpu": "0.5", "memory": "1Mi"}}}]},
        {"containers": []},
    ]
    for spec in variants:
        do("POST", f"{PODS}?dryRun=All", {**pod("p", **spec), "status": {"phase": "Running"}})
    do("POST", f"{PODS}?dryRun=All", pod("p", priorityClassName="high"), "create: unknown priority class")

    for body in (pod("a", 80), pod("b", 80), pod("c"), pod("gated", schedulingGates=[{"name": "g"}])):
        do("POST", PODS, body)
    for name, body in (
        ("absent", binding("absent", "n")),
        ("a", binding("b", "n")),
        ("a", binding("a", "n", uid="other")),
        ("a", binding("a", "n", resourceVersion="1")),
        ("gated", binding("gated", "n")),
        ("a", binding("a", "n", annotations={"by": "test"})),
        ("a", binding("a", "n")),
    ):
        do("POST", f"{PODS}/{name}/binding", body)
    do("POST", f"{PODS}/b/binding?dryRun=All", binding("b", "n"), "bind: host port taken")
    do("POST", f"{PODS}?dryRun=All", pod("d", 80, nodeName="n"), "create: host port taken")
    do("POST", f"{PODS}/b/binding", binding("b", ""), "bind: no target")
    do("POST", f"{PODS}/b/binding", {**named("b"), "target": {"kind": "Pod", "name": "n"}}, "bind: target not a node")
    do("POST", f"{CORE}/bindings", binding("c", "n2"))
    for query in ("spec.nodeName%3D", "spec.nodeName%3Dn", "spec.hostNetwork%3Dfalse,spec.nodeName!%3D", "spec.x%3Dy"):
        do("GET", f"{PODS}?fieldSelector={query}")

    debugger = {"name": "debug", "image": "i:1"}
    changes: list[tuple[str, Doc]] = [
        ("", {"spec": {"nodeName": "other"}}),
        ("", {"spec": {"containers": [{"name": "c", "image": "i:2"}]}, "status": {"phase": "Failed"}}),
        ("", {"spec": {"restartPolicy": "Never"}}),
        ("", {"spec": {"ephemeralContainers": [debugger]}}),
        ("/ephemeralcontainers", {"spec": {"ephemeralContainers": [debugger], "restartPolicy": "Never"}}),
        ("/ephemeralcontainers", {"spec": {"ephemeralContainers": [{**debugger, "image": "other"}]}}),
        ("/status", {"spec": {"nodeName": "other"}, "status": {"phase": "Running", "podIP": "10.0.0.5"}}),
        ("/status", {"status": {"conditions": [{"type": "a.test/gate", "status": "True"}]}}),
        ("", named("a", labels={"x": "y"})),
    ]
    for part, patch in changes:
        do("STRATEGIC", f"{PODS}/a{part}", patch)
    do("MERGE", f"{PODS}/gated", {"spec": {"schedulingGates": None}})
    for how in (None, None, {"gracePeriodSeconds": 100}, {"gracePeriodSeconds": 20}, {"gracePeriodSeconds": 0}, None):
        do("DELETE", f"{PODS}/a", how)
    do("MERGE", f"{PODS}/b", named("b", finalizers=["a.test/hold"]))
    do("DELETE", f"{PODS}/b")
    do("POST", f"{PODS}/b/binding", binding("b", "n"))
    for name in ("c", "gated", "absent"):
        do("POST", f"{PODS}/{name}/eviction", {"apiVersion": "policy/v1", "kind": "Eviction", **named(name)})
        do("GET", f"{PODS}/{name}")


def services(do: Session) -> None:
    def service(name: str, node_port: int = 0, **spec: object) -> Doc:
        return {**named(name), "spec": {"ports": [{"name": "p", "port": 80, "nodePort": node_port}], **spec}}

    def held(answer: Doc) -> object:
        spec = answer["spec"]
        return spec["clusterIP"], spec["ports"][0]["nodePort"], spec.get("healthCheckNodePort")

    do.note(
        "what was asked for", held(do("POST", SERVICES, service("dns", 30053, type="NodePort", clusterIP="10.96.0.10")))
    )
    for query in ("?dryRun=All", ""):
        for address in ("10.96.0.10", "10.96.0.0", "10.96.255.255", "10.97.0.1", "fd00::1", "x"):
            do("POST", SERVICES + query, service("b", clusterIP=address))
        for number in (30053, 80):
            do("POST", SERVICES + query, service("b", number, type="NodePort"))
        do("POST", SERVICES + query, service("b", ipFamilies=["IPv6"]))
        do("POST", SERVICES + query, service("b", ipFamilyPolicy="RequireDualStack"))
        do("POST", SERVICES + query, service("dns"))
    do("POST", SERVICES, service("headless", clusterIP="None"))
    do("PUT", f"{SERVICES}/put", service("put", ipFamilyPolicy="PreferDualStack"))
    both = [{"name": protocol.lower(), "port": 53, "protocol": protocol} for protocol in ("TCP", "UDP")]
    ports = do("POST", SERVICES, service("both", type="NodePort", ports=both))["spec"]["ports"]
    do.note("one node port for both protocols", ports[0]["nodePort"] == ports[1]["nodePort"])
    balancer = service("lb", type="LoadBalancer", externalTrafficPolicy="Local")
    before = held(do("POST", SERVICES, balancer))
    do.note("an update keeps them", held(do("PUT", f"{SERVICES}/lb", balancer)) == before)
    for name, spec in (
        ("lb", {"clusterIP": "10.96.0.20"}),
        ("lb", {"type": "NodePort"}),
        ("lb", {"ports": [{"name": "p", "port": 80, "nodePort": 30053}]}),
        ("dns", {"type": "ExternalName", "externalName": "a.test"}),
        ("lb", {"ports": [{"name": "p", "port": 80, "nodePort": 30053}]}),
        ("dns", {"type": "ClusterIP", "externalName": None, "clusterIP": "10.96.0.10"}),
    ):
        do("MERGE", f"{SERVICES}/{name}", {"spec": spec})
    do("GET", f"{SERVICES}?fieldSelector=spec.type%3DNodePort")
    do("DELETE", f"{SERVICES}/dns")


def template(**spec: object) -> Doc:
    return {"metadata": {"labels": {"a": "b"}}, "spec": pod("", nodeSelector={"no": "node"}, **spec)["spec"]}


def workloads(do: Session) -> None:
    owner, job = (
        {"selector": {"matchLabels": {"a": "b"}}, "template": template()},
        {"template": template(restartPolicy="Never")},
    )
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    for path, spec in (
        (f"{APPS}/deployments", {**owner, "replicas": 0, "paused": True}),
        (f"{APPS}/replicasets", {**owner, "replicas": 0}),
        (f"{APPS}/daemonsets", owner),
        (f"{BATCH}/jobs", {**job, "suspend": True}),
        (f"{BATCH}/cronjobs", {"schedule": "0 0 1 1 *", "suspend": True, "jobTemplate": {"spec": job}}),
    ):
        do("POST", path, {**named("w", labels={"not": "adopted"}), "spec": spec})
        do("MERGE", f"{path}/w", named("w", annotations={"a": "b"}))
        do("MERGE", f"{path}/w", {"spec": {"selector": {"matchLabels": {"c": "d"}}}})
        do("MERGE", f"{path}/w", {"spec": {"template": {"spec": {"hostname": "h"}}}})
        for replicas in (3, -1):
            do("MERGE", f"{path}/w/scale?dryRun=All", {"spec": {"replicas": replicas}})
        do("PUT", f"{path}/w/scale", named("w", resourceVersion="1"))
        do("DELETE", f"{path}/w")
    do("POST", f"{CORE}/persistentvolumeclaims?dryRun=All", {**named("c"), "spec": claim})
    volume = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/v"}}
    do("POST", "/api/v1/persistentvolumes?dryRun=All", {**named("v"), "spec": volume})
    do("POST", f"{APPS}/controllerrevisions", {**named("r"), "revision": 1, "data": {"a": [1]}})
    do("MERGE", f"{APPS}/controllerrevisions/r", {"data": {"a": [2]}})
    slices = "/apis/discovery.k8s.io/v1/namespaces/s/endpointslices"
    do("POST", slices, {**named("e"), "addressType": "IPv4", "endpoints": [{"addresses": ["10.0.0.1"]}]})
    do("MERGE", f"{slices}/e", named("e", labels={"a": "b"}))


def patches(do: Session) -> None:
    def env(names: str) -> list[Doc]:
        return [{"name": name, "value": "old"} for name in names]

    def of_pod(spec: Doc) -> Doc:
        return {"spec": {"template": {"spec": spec}}}

    def of_container(fields: Doc) -> Doc:
        return of_pod({"containers": [{"name": "c", **fields}]})

    containers = [{"name": "c", "image": "i:1", "env": env("ABCDE"), "args": ["x", "y"]}, {"name": "d", "image": "i:1"}]
    whole = template(containers=containers, volumes=[{"name": "v", "emptyDir": {}}])
    spec = {"selector": {"matchLabels": {"a": "b"}}, "template": whole, "replicas": 0, "paused": True}
    do("POST", f"{APPS}/deployments", {**named("p", finalizers=["a.test/a", "a.test/b"]), "spec": spec})
    path, args = f"{APPS}/deployments/p?dryRun=All", "/spec/template/spec/containers/0/args"
    both = [{"containerPort": 53, "protocol": protocol} for protocol in ("TCP", "UDP")]
    for patch in (
        of_container({"args": ["z"], "env": None, "ports": both}),
        of_container({"env": [{"$patch": "replace"}, *env("Z")]}),
        of_container({"$patch": "delete"}),
        of_pod({"containers": [{"name": "e", "image": "i:1", "args": None, "ports": both}]}),
        of_pod({"$setElementOrder/containers": [{"name": "d"}, {"name": "c"}]}),
        of_pod({"nodeSelector": {"$patch": "replace", "a": "b"}}),
        of_pod({"nodeSelector": {"$patch": "delete"}}),
        of_pod({"nodeSelector": {"no": None, "a": "b"}}),
        of_pod({"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}),
        of_pod({"volumes": [{"name": "v", "$retainKeys": ["name", "hostPath"], "hostPath": {"path": "/"}}]}),
        {"spec": {"strategy": {"$retainKeys": ["type"], "type": "Recreate"}}},
        {"spec": {"strategy": {"$retainKeys": ["rollingUpdate"], "type": "Recreate"}}},
        {"metadata": {"finalizers": ["a.test/c", "a.test/b"]}},
        {"metadata": {"$deleteFromPrimitiveList/finalizers": ["a.test/a"]}},
        {"metadata": {"$setElementOrder/finalizers": ["a.test/b", "a.test/c"], "finalizers": ["a.test/c"]}},
        {"spec": {"replicas": "two"}},
        [],
    ):
        do("STRATEGIC", path, patch)
    do("STRATEGIC", path, {"$patch": "x"}, "patch: malformed directive")
    do("STRATEGIC", path, of_container({"env": [{"value": "x"}]}), "patch: item without its key")
    dice = random.Random(1)
    for _ in range(150):
        order = dice.sample("ABCDEXYZ", dice.randint(1, 6))
        changes: list[Doc] = [{"name": name, "value": "new"} for name in order if name in "XYZ" or dice.random() < 0.4]
        changes += [{"name": name, "$patch": "delete"} for name in "ABCDE" if name not in order and dice.random() < 0.3]
        ordered = {"$setElementOrder/env": [{"name": name} for name in order]} if dice.random() < 0.6 else {}
        do("STRATEGIC", path, of_container({"env": changes, **ordered}))
    for merge in (of_container({"image": "i:2"}), {"spec": {"paused": None, "misspelt": 1}}, {"spec": 1}, []):
        do("MERGE", path + "&fieldValidation=Strict", merge)
    operations: list[Doc] = [
        {"op": "add", "path": f"{args}/-", "value": "z"},
        {"op": "add", "path": f"{args}/0", "value": "z"},
        {"op": "add", "path": f"{args}/3", "value": "z"},
        {"op": "add", "path": "/spec/template/metadata/labels/a.test~1c", "value": "d"},
        {"op": "add", "path": "/spec/absent/deeper", "value": 1},
        {"op": "replace", "path": f"{args}/1", "value": "z"},
        {"op": "replace", "path": "/spec/minReadySeconds", "value": 1},
        {"op": "remove", "path": f"{args}/0"},
        {"op": "remove", "path": "/spec/absent"},
        {"op": "move", "from": f"{args}/0", "path": f"{args}/1"},
        {"op": "copy", "from": args, "path": "/spec/template/spec/containers/1/command"},
        {"op": "test", "path": args, "value": ["x", "y"]},
        {"op": "test", "path": args, "value": ["x"]},
        {"op": "shuffle", "path": args},
    ]
    for operation in operations:
        do("JSON", path, [operation])
    do("JSON", path, {})
    do(
        "APPLY",
        f"{MAPS}/x?fieldManager=m",
        {"apiVersion": "v1", "kind": "ConfigMap", **named("x")},
        "patch: server-side apply",
    )


def differences(ours: Any, theirs: Any, path: str = "") -> list[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return [
            line for key in {**ours, **theirs} for line in differences(ours.get(key), theirs.get(key), f"{path}.{key}")
        ]
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return [line for at, item in enumerate(ours) for line in differences(item, theirs[at], f"{path}[{at}]")]
    return [] if ours == theirs else [f"  {path}: coracle {ours}, Kubernetes {theirs}"]


def start_standalone(peer: Peer) -> Node:
    """The later, empty flag overrides the lab's."""
    return peer.start_node("--kubeconfig=", wait=False)


def run_sequence(client: Client) -> Session:
    client.send("POST", "/api/v1/namespaces", named("s"))
    wait_for("its account", lambda: client.get(f"{CORE}/serviceaccounts/default"))
    do = Session(client)
    for part in (objects, pods, services, workloads, patches):
        part(do)
    return do


def test_one_sequence_gets_the_same_answers(peer: Peer) -> None:
    own = run_sequence(admin_of(peer, start_standalone(peer)))
    real = run_sequence(Client((PKI / "admin.crt", PKI / "admin.key"), address=("127.0.0.1", 6443)))
    report, deliberate = list[str](), {}
    for (label, code, ours), (_, real_code, theirs) in zip(own.seen, real.seen, strict=True):
        if label in DELIBERATE:
            deliberate[label] = (real_code, code)
        elif found := differences(code, real_code) + differences(ours, theirs):
            report += [label, *found]
    assert not report, "\n".join(report)
    assert deliberate == DELIBERATE and len(own.seen) > 400, (deliberate, len(own.seen))


def test_kills_during_binds_leave_each_pod_bound_or_unbound(peer: Peer) -> None:
    node, dice, newest = start_standalone(peer), random.Random(1), 0
    client, names = admin_of(peer, node), [f"p{number}" for number in range(72)]
    path, acknowledged = "/api/v1/namespaces/default/pods", set[str]()
    setup = Session(client)
    for number, name in enumerate(names):
        assert setup.ask("POST", path, pod(name, 1000 + number // 2))[0] == 201

    def bind_until_killed(share: list[str], victim: int, fatal: int, lock: threading.Lock) -> None:
        try:
            do = Session(client)
            for name in share:
                code, _ = do.ask("POST", f"{path}/{name}/binding", binding(name, "n", annotations={"by": "test"}))
                assert code in (201, 409), code
                with lock:
                    acknowledged.update([name] if code == 201 else [])
                    if code == 201 and len(acknowledged) == fatal:
                        os.kill(victim, signal.SIGKILL)
        except (OSError, http.client.HTTPException):
            pass

    # Two pods want each port, and two clients bind each pod. The last round is left to finish.
    for is_last in [False] * 4 + [True]:
        victim, lock = node.sandbox.pid("agent"), threading.Lock()
        assert victim
        fatal = -1 if is_last else len(acknowledged) + dice.randint(1, 5)
        with ThreadPoolExecutor(4) as pool:
            for work in [pool.submit(bind_until_killed, names[n % 2 :: 2], victim, fatal, lock) for n in range(4)]:
                work.result()
        if not is_last:
            wait_for("the agent's end", lambda: not node.sandbox.pid("agent"))
            node.start("--kubeconfig=", wait=False)
            client = admin_of(peer, node)
            assert not newest or '"code":410' in client.request(f"{path}?watch=1&resourceVersion={newest}")[1]
        listing, bound = json.loads(client.get(path)), {}
        for item in listing["items"]:
            marks = ["nodeName" in item["spec"], "annotations" in item["metadata"], "conditions" in item["status"]]
            assert all(marks) or not any(marks), item
            if all(marks):
                bound[item["metadata"]["name"]] = item["spec"]["containers"][0]["ports"][0]["hostPort"]
        view = json.loads(client.get(f"{path}?fieldSelector=spec.nodeName%3Dn"))["items"]
        assert len(listing["items"]) == len(names) and [item["metadata"]["name"] for item in view] == list(bound)
        assert acknowledged <= set(bound) and len(set(bound.values())) == len(bound)
        assert int(listing["metadata"]["resourceVersion"]) > newest
        newest = int(listing["metadata"]["resourceVersion"])
    assert len(bound) == len(names) // 2


def test_a_full_disk_fails_the_write_and_loses_nothing(peer: Peer) -> None:
    node, path = start_standalone(peer), "/api/v1/namespaces/default/configmaps"
    admin_of(peer, node)
    node.stop(keep_pods=True)
    lab("node-exec", node.name, "mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", node.state / "store")
    node.start("--kubeconfig=", wait=False)
    client = admin_of(peer, node)
    kept = client.send("POST", path, {**named("kept"), "data": {"k": "old"}})
    assert lab("node-exec", node.name, "dd", "if=/dev/zero", f"of={node.state}/store/filler", check=False).returncode
    code, status = Session(client).ask("MERGE", f"{path}/kept", {"data": {"k": "new"}})
    assert code == 500 and "No space left" in status["message"], status
    assert json.loads(client.get(f"{path}/kept")) == kept

    node.stop(keep_pods=True)
    node.start("--kubeconfig=", wait=False)
    client = admin_of(peer, node)
    assert json.loads(client.get(f"{path}/kept")) == kept
    lab("node-exec", node.name, "rm", node.state / "store/filler")
    assert client.send("PATCH", f"{path}/kept", {"data": {"k": "new"}})["data"] == {"k": "new"}
