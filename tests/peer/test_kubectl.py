"""The real kubectl, with no extra flags, against a standalone node's own API."""

import json
import random
import re
import urllib.request

from interactive import TRANSPORTS, background
from support import BUSYBOX, DEADLINE, Peer, pod_manifest, run, wait_for

# What holds through a cluster's API server holds through this one.
from test_streams import test_attach, test_exec_with_and_without_a_terminal

__all__ = ["test_attach", "test_exec_with_and_without_a_terminal"]

REGISTRY_ONLY = True
TIMEOUT = f"--timeout={DEADLINE}s"
SERVE = "echo $WORD > /index.html; echo serving $WORD; trap exit TERM; httpd -p 8080 -h /; sleep 1000 & wait"

WEB = f"""
apiVersion: v1
kind: ConfigMap
metadata: {{name: words}}
data: {{spare: unused}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{name: web}}
spec:
  selector: {{matchLabels: {{app: web}}}}
  template:
    metadata: {{labels: {{app: web}}}}
    spec:
      containers:
      - name: main
        image: {BUSYBOX}
        command: [sh, -c, "{SERVE}"]
        ports: [{{containerPort: 8080}}]
        env:
        - {{name: WORD, value: first}}
        - {{name: DOOMED, value: x}}
"""


def out(peer: Peer, command: str, *more: object, stdin: str = "") -> str:
    """kubectl's output. It must have nothing to complain of."""
    done = peer.kubectl(*command.split(), *more, stdin=stdin)
    assert not re.search(r"(?im)^(warning|error|[EW]\d{4} )", done.stderr), f"{command}: {done.stderr}"
    return done.stdout


def refused(peer: Peer, command: str, stdin: str = "") -> str:
    done = peer.kubectl(*command.split(), stdin=stdin, check=False)
    assert done.returncode, f"{command}: {done.stdout}"
    return done.stderr


def words(peer: Peer) -> list[str]:
    """What the pods of `web` say once it has rolled out."""
    out(peer, "rollout status deployment/web", TIMEOUT)
    pods = peer.get("pods", "--selector=app=web")["items"]
    live = [pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    return [out(peer, f"exec {name} -- sh -c", "echo $WORD").strip() for name in live]


def test_a_deployment_from_apply_to_delete(peer: Peer) -> None:
    peer.start_node()
    assert "+  name: web" in peer.kubectl("diff", "-f", "-", stdin=WEB, check=False).stdout
    assert "server dry run" in out(peer, "apply --dry-run=server -f -", stdin=WEB) and not peer.get("deploy/web")
    assert out(peer, "apply -f -", stdin=WEB) == "configmap/words created\ndeployment.apps/web created\n"
    assert words(peer) == ["first"]
    assert out(peer, "apply -f -", stdin=WEB).count("unchanged") == 2 and out(peer, "diff -f -", stdin=WEB) == ""

    changed = WEB.replace("first", "second").replace("        - {name: DOOMED, value: x}\n", "")
    difference = peer.kubectl("diff", "-f", "-", stdin=changed, check=False)
    assert difference.returncode == 1 and re.search(r"(?m)^\+ +value: second", difference.stdout), difference
    assert "web configured" in out(peer, "apply -f -", stdin=changed) and words(peer) == ["second"]
    [container] = peer.get("deploy/web")["spec"]["template"]["spec"]["containers"]
    assert container["env"] == [{"name": "WORD", "value": "second"}]

    out(peer, "rollout undo deployment/web")
    out(peer, "scale deployment/web --replicas=2")
    assert words(peer) == ["first", "first"]
    out(peer, "scale deployment/web --current-replicas=2 --replicas=1")
    out(peer, "rollout restart deployment/web")
    assert words(peer) == ["first"]
    assert re.findall(r"(?m)^\d+", out(peer, "rollout history deployment/web")) == ["2", "3", "4"]
    out(peer, "wait deployment/web --for=condition=Available", TIMEOUT)
    wait_for("the log", lambda: out(peer, "logs deployment/web") == "serving first\n")

    out(peer, "expose deployment/web --port=80 --target-port=8080")
    wait_for("the Service", lambda: proxied(peer, "services/web:80") == "first\n")
    for env in TRANSPORTS:
        with background(peer, "port-forward", "service/web", ":80", "-v=6", env=env) as forwarder:
            port = forwarder.expect(r"127.0.0.1:(\d+) -> 8080\n")[1]
            for _ in range(3):
                with urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=DEADLINE) as response:
                    assert response.read() == b"first\n"
        assert "fallback" not in forwarder.output.read_text().lower()
    kinds = {line.split("/")[0] for line in out(peer, "get all -o name").split()}
    assert kinds == {"pod", "service", "deployment.apps", "replicaset.apps"}

    assert "server dry run" in out(peer, "delete --dry-run=server -f -", stdin=WEB) and peer.get("deploy/web")
    assert out(peer, "delete -f -", stdin=WEB).count("deleted") == 2
    wait_for("the dependents to go", lambda: out(peer, "get replicasets,pods -o name") == "")


def proxied(peer: Peer, target: str) -> str:
    return out(peer, f"get --raw /api/v1/namespaces/{peer.namespace}/{target}/proxy/index.html")


def test_create_and_change_objects(peer: Peer) -> None:
    peer.start_node()
    out(peer, "create configmap c --from-literal=a=1")
    assert "already exists" in refused(peer, "create configmap c")
    out(peer, "create secret generic s --from-literal=password=sesame")
    assert out(peer, "get secret s -o jsonpath={.data.password}") == "c2VzYW1l"
    out(peer, "create serviceaccount robot")
    assert out(peer, "create token robot").strip()

    with background(peer, "get", "configmaps", "--selector=tier=x", "-w", "--output-watch-events") as watcher:
        out(peer, "label configmap c tier=x")
        watcher.expect(r"EVENT +NAME +DATA +AGE\nADDED +c +1 ")
        out(peer, "patch configmap c --type=json -p", '[{"op": "add", "path": "/data/b", "value": "2"}]')
        out(peer, "patch configmap c --type=merge -p", '{"data": {"c": "3"}}')
        out(peer, "patch configmap c -p", '{"data": {"a": null, "d": "4"}}')
        watcher.expect(r"MODIFIED +c +3 ")
        out(peer, "label configmap c tier-")
        watcher.expect(r"DELETED +c ")
    out(peer, "annotate configmap c note=old")
    run("kubectl", "-n", peer.namespace, "edit", "configmap/c", env={"KUBE_EDITOR": "sed -i s/note:.old/note:\\ new/"})
    stale = peer.get("configmap/c")
    assert (stale["metadata"]["annotations"], stale["data"]) == ({"note": "new"}, {"b": "2", "c": "3", "d": "4"})
    out(peer, "replace -f -", stdin=json.dumps({**stale, "data": {"only": "this"}}))
    assert peer.get("configmap/c")["data"] == {"only": "this"}
    assert "Conflict" in refused(peer, "replace -f -", json.dumps(stale))

    (peer.tmp / "web.yaml").write_text(WEB.replace("spec:\n  selector", "spec:\n  replicas: 0\n  selector"))
    generator = "configMapGenerator: [{name: made, literals: [a=b]}]"
    (peer.tmp / "kustomization.yaml").write_text(f"resources: [web.yaml]\nnamePrefix: k-\n{generator}\n")
    assert out(peer, "apply -k", peer.tmp).count("created") == 3
    assert out(peer, "apply -k", peer.tmp).count("unchanged") == 3
    item = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "listed"}}
    out(peer, "apply -f -", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": [item]}))
    assert out(peer, "get configmaps --chunk-size=2 -o name") == out(peer, "get configmaps -o name")
    assert re.search(rf"(?m)^{peer.namespace} +listed +0 ", out(peer, "get configmaps -A"))
    assert out(peer, "get configmaps --no-headers --sort-by=.data.only").splitlines()[-1].startswith("c ")

    misspelt = WEB.replace("ports:", "prots:")
    assert 'unknown field "spec.template.spec.containers[0].prots"' in refused(peer, "apply -f -", misspelt)
    assert "Warning: unknown field" in peer.kubectl("apply", "--validate=warn", "-f", "-", stdin=misspelt).stderr
    assert "spec.replicas: Invalid value: -1" in refused(peer, 'patch deploy web -p {"spec":{"replicas":-1}}')
    assert "server-side" in refused(peer, "apply --server-side -f -", WEB).lower()
    assert "doesn't have a resource type" in refused(peer, "get ingresses")

    assert out(peer, "auth can-i delete nodes -A") == "yes\n" and "system:masters" in out(peer, "auth whoami")
    assert "*.*" in out(peer, "auth can-i --list") and "--as" in refused(peer, "auth can-i get pods --as=someone")
    assert "Server Version: v1.34" in out(peer, "version")
    out(peer, "delete configmap,secret,deployment --all")
    run("kubectl", "delete", "namespace", peer.namespace, TIMEOUT)


def test_pods_and_their_node(peer: Peer) -> None:
    node = peer.start_node()
    out(peer, f"run web --image={BUSYBOX} --env=WORD=ahoy --port=8080 --labels=app=web -- sh -c", SERVE)
    out(peer, "wait pod/web --for=condition=Ready", TIMEOUT)
    address = peer.get("pod/web")["status"]["podIP"]
    assert re.search(rf"web +1/1 +Running +0 +\w+ +{address} +{node.name} ", out(peer, "get pods -o wide -l app=web"))
    with background(peer, "logs", "web", "--follow", "--timestamps") as follower:
        follower.expect(r"Z serving ahoy\n")
        peer.kubectl("exec", "web", "--", "sh", "-c", "echo later > /proc/1/fd/1")
        follower.expect(r"Z later\n")
    assert out(peer, "logs web --tail=1") == "later\n" and "not valid for pod" in refused(peer, "logs web -c other")
    wait_for("the pod's server", lambda: proxied(peer, "pods/web") == proxied(peer, "pods/http:web:8080") == "ahoy\n")
    assert "connection refused" in refused(peer, f"get --raw /api/v1/namespaces/{peer.namespace}/pods/web:9/proxy/")

    original, copy = peer.tmp / "original", peer.tmp / "copy"
    original.write_bytes(random.Random(1).randbytes(4 << 20))
    out(peer, "cp", original, "web:/large")
    out(peer, "cp web:large", copy)
    assert copy.read_bytes() == original.read_bytes()
    out(peer, f"debug web --profile=general --image={BUSYBOX} --container=probe --target=web -- cat /proc/1/comm")
    wait_for("the debugger's output", lambda: out(peer, "logs web -c probe") == "sh\n")
    once = f"run once --image={BUSYBOX} --restart=Never --rm -i --quiet --pod-running-timeout={DEADLINE}s -- sh -c"
    done = peer.kubectl(*once.split(), "read word; echo got $word; exit 3", stdin="it\n", check=False)
    assert (done.returncode, done.stdout) == (3, "got it\n") and not peer.get("pod/once"), done

    static = pod_manifest("static", "echo from a file; exec sleep 1000")
    static["metadata"]["namespace"] = peer.namespace
    (node.manifests / "static.json").write_text(json.dumps(static))
    mirror = f"static-{node.name}"
    wait_for("the static pod's log", lambda: out(peer, f"logs {mirror}") == "from a file\n")
    wait_for("a command in it", lambda: out(peer, f"exec {mirror} -- hostname") == f"{mirror}\n")

    out(peer, f"cordon {node.name}")
    assert "Ready,SchedulingDisabled" in out(peer, "get nodes")
    out(peer, f"run waiting --image={BUSYBOX} -- sh -c", SERVE)
    wait_for("the reason", lambda: "unschedulable" in out(peer, "events --for=pod/waiting"))
    assert out(peer, "logs waiting") == "" and "does not have a host" in refused(peer, "exec waiting -- true")
    assert "pod/web evicted" in peer.kubectl("drain", node.name, "--force", TIMEOUT).stdout
    out(peer, f"uncordon {node.name}")
    out(peer, "wait pod/waiting --for=condition=Ready", TIMEOUT)
    out(peer, "delete pod waiting", TIMEOUT)
    assert out(peer, "get pods -o name") == f"pod/{mirror}\n"


def test_describe_every_kind(peer: Peer) -> None:
    peer.start_node()
    out(peer, f"create deployment web --image={BUSYBOX} -- sh -c", SERVE)
    out(peer, "create service nodeport web --tcp=80:8080")
    out(peer, "create secret generic s --from-literal=a=b")
    out(peer, f"create cronjob yearly --image={BUSYBOX} --schedule=@yearly -- echo done")
    out(peer, f"create job once --image={BUSYBOX} -- echo done")
    out(peer, "create job now --from=cronjob/yearly")
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}
    peer.apply({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim})
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    template = {"metadata": {"labels": {"app": "d"}}, "spec": pod_manifest("d", SERVE, volumes=volumes)["spec"]}
    spec = {"selector": {"matchLabels": {"app": "d"}}, "template": template}
    peer.apply({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "d"}, "spec": spec})
    out(peer, "wait job/once job/now --for=condition=Complete", TIMEOUT)
    assert out(peer, "logs job/once") == "done\n"
    out(peer, "rollout status daemonset/d", TIMEOUT)
    out(peer, "rollout status deployment/web", TIMEOUT)

    kinds = out(peer, "api-resources --verbs=list -o name").split()
    assert len(kinds) == 17
    for kind in kinds:
        names = wait_for(f"some {kind}", lambda: out(peer, f"get {kind} -o name").split())  # noqa: B023
        assert re.match(rf"Name: +{re.escape(names[0].split('/')[1])}\n", out(peer, f"describe {names[0]}")), kind
    assert re.search(r"Normal +Started .* Started container", out(peer, "describe pods -l app=web"))
    assert re.search(r"NewReplicaSet: +web-\w+ \(1/1 ", out(peer, "describe deployment web"))
    assert re.search(r"Non-terminated Pods: +\(2 in total\)", out(peer, "describe nodes"))
    wait_for("an endpoint", lambda: re.search(r"Endpoints: +[\d.]+:8080", out(peer, "describe service web")))
