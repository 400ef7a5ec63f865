"""A standalone node's manifest folder, placement and claims, as the real kubectl sees them."""

import json
import shutil

from support import BUSYBOX, Peer, pod_manifest, wait_for

REGISTRY_ONLY = True
MOUNTS_DATA = {
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    "containers": [
        {
            "name": "main",
            "image": BUSYBOX,
            "command": ["sh", "-c", "echo $WORD >> /data/words; exec sleep 1000"],
            "envFrom": [{"configMapRef": {"name": "words"}}],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        }
    ],
    "terminationGracePeriodSeconds": 0,
}


def thing(kind, name, api="v1", **fields):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **fields}


def claim(name="data", **spec):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, **spec}
    return thing("PersistentVolumeClaim", name, spec=spec)


def words(word):
    return thing("ConfigMap", "words", data={"WORD": word})


def deployment(app="web", **pod):
    pod = pod or pod_manifest("", "exec sleep 1000")["spec"]
    template = {"metadata": {"labels": {"app": app}}, "spec": pod}
    return thing("Deployment", "web", "apps/v1", spec={"selector": {"matchLabels": {"app": app}}, "template": template})


def write(peer, file, *objects):
    for one in objects:
        one["metadata"]["namespace"] = peer.namespace
    (peer.tmp / "draft").write_text("\n---\n".join(map(json.dumps, objects)))
    (peer.tmp / "draft").rename(peer.nodes[0].manifests / file)


def events(peer, reason):
    found = peer.get("events", "--all-namespaces", f"--field-selector=reason={reason}") or {"items": []}
    return [event["message"] for event in found["items"]]


def pods(peer):
    return {pod["metadata"]["name"]: pod for pod in (peer.get("pods") or {"items": []})["items"]}


def test_objects_come_and_go_with_their_file_and_data_stays(peer: Peer) -> None:
    node = peer.start_node()
    peer.namespace = "undeclared"
    data, role = node.state / "claims/undeclared/data/words", thing("Role", "r", "rbac.authorization.k8s.io/v1")
    write(peer, "app.yaml", deployment(**MOUNTS_DATA), words("one"), claim(), role)
    wait_for("the first word", lambda: data.exists() and data.read_text() == "one\n")
    assert len(wait_for("a warning", lambda: events(peer, "UnsupportedKind"))) == 1

    (node.manifests / "app.yaml").unlink()
    wait_for("everything to go", lambda: not peer.get("deployments,replicasets,pods,pvc,pv"))
    assert data.read_text() == "one\n"

    write(peer, "other.yaml", thing("Pod", "static", spec=MOUNTS_DATA), words("two"), claim())
    wait_for("a static pod to find the data", lambda: data.read_text() == "one\ntwo\n")
    peer.kubectl("delete", "pvc/data", "--wait=false")
    write(peer, "other.yaml", thing("Pod", "static", spec=MOUNTS_DATA), words("three"), claim())
    wait_for("the edit", lambda: peer.get("configmap/words")["data"]["WORD"] == "three")
    assert data.exists()
    (node.manifests / "other.yaml").unlink()
    wait_for("the data to be erased", lambda: not data.parent.exists())


def test_kubectl_edits_last_until_the_manifest_changes(peer: Peer) -> None:
    node = peer.start_node()
    job = thing("Job", "once", "batch/v1", spec={"ttlSecondsAfterFinished": 0})
    job["spec"]["template"] = {"spec": pod_manifest("", "true", restartPolicy="Never")["spec"]}
    write(peer, "app.yaml", deployment(), words("one"), job)
    wait_for("the Job", lambda: (peer.get("job/once") or {})["status"]["completionTime"])
    done = peer.get("job/once")
    peer.kubectl("scale", "deployment/web", "--replicas=2")
    peer.kubectl("patch", "configmap/words", "--patch", '{"data": {"WORD": "by hand"}}')
    peer.kubectl("rollout", "status", "deployment/web")
    before = pods(peer)

    node.stop()
    (node.manifests / "app.yaml").write_text("broken: [")
    node.start()
    peer.kubectl("wait", "pods", "--selector=app=web", "--for=condition=Ready", "--timeout=180s")
    assert pods(peer).keys() == before.keys()
    # The counts of live pods are not stored.
    for field in ("startTime", "completionTime", "succeeded", "conditions"):
        assert peer.get("job/once")["status"][field] == done["status"][field], field
    assert peer.get("configmap/words")["data"]["WORD"] == "by hand"
    peer.kubectl("delete", "configmap/words", "--wait=false")
    wait_for("it to return", lambda: (peer.get("configmap/words") or {})["data"]["WORD"] == "one")

    edited = deployment()
    edited["spec"]["minReadySeconds"] = 1
    job["metadata"]["labels"] = {"release": "two"}
    write(peer, "app.yaml", edited, job)
    wait_for("the edit", lambda: peer.get("deployment/web")["spec"]["minReadySeconds"])
    wait_for("the Job's label", lambda: (peer.get("job/once") or {})["metadata"]["labels"]["release"])
    assert peer.get("job/once")["metadata"]["uid"] == done["metadata"]["uid"]
    assert peer.get("deployment/web")["spec"]["replicas"] == 2
    write(peer, "app.yaml", deployment(app="renamed"))
    wait_for("a new selector", lambda: [pod["metadata"]["labels"]["app"] for pod in pods(peer).values()] == ["renamed"])


def test_retain_outlasts_its_claim_and_a_saved_claim_finds_its_data(peer: Peer) -> None:
    node = peer.start_node()

    def bind(one):
        peer.apply(one)
        peer.kubectl("wait", "pvc/data", "--for=jsonpath={.status.phase}=Bound", "--timeout=180s")
        return peer.get("pvc/data")["spec"]["volumeName"]

    volume, data = bind(claim(volumeAttributesClassName="fast")), node.state / "claims" / peer.namespace / "data/file"
    assert "volumeAttributesClassName" in wait_for("a warning", lambda: events(peer, "UnsupportedField"))[0]
    data.touch()
    peer.kubectl("patch", "pv", volume, "--patch", '{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}')
    peer.kubectl("delete", "pvc/data")
    assert bind(claim()) == volume
    peer.kubectl("delete", "pvc/data")
    peer.kubectl("delete", "pv", volume)
    peer.apply(claim(storageClassName=""))
    peer.kubectl("delete", "pvc/data")
    assert bind(claim(volumeName=volume)) == volume
    assert data.exists()
    peer.kubectl("delete", "pvc/data")
    assert not list(data.parent.parent.iterdir())


def test_a_refused_object_blocks_nothing_and_is_tried_again(peer: Peer) -> None:
    peer.start_node()
    spec = {"type": "NodePort", "ports": [{"port": 80, "nodePort": 30080}]}
    peer.apply(thing("Service", "first", spec=spec))
    write(peer, "app.yaml", thing("Service", "second", spec=spec), deployment())
    assert "30080" in wait_for("a warning", lambda: events(peer, "FailedApply"))[0]
    wait_for("the Deployment", lambda: peer.get("deployment/web"))
    peer.kubectl("delete", "service/first")
    wait_for("the Service", lambda: peer.get("service/second"))


def test_a_pod_that_does_not_fit_says_why_and_starts_when_it_does(peer: Peer) -> None:
    node = peer.start_node("--node-labels=old=flag")
    peer.apply(pod_manifest("picky", "exec sleep 1000", nodeSelector={"disk": "ssd"}))
    peer.apply(pod_manifest("foreign", "exec sleep 1000", schedulerName="other"))
    why = "0/1 nodes are available: 1 node(s) didn't match Pod's node affinity/selector."
    assert wait_for("an event", lambda: events(peer, "FailedScheduling")) == [why]
    assert peer.get("pod/picky")["status"]["conditions"][0]["reason"] == "Unschedulable"
    peer.kubectl("label", "node", node.name, "disk=ssd")
    peer.kubectl("wait", "pod/picky", "--for=condition=Ready", "--timeout=180s")
    assert "nodeName" not in peer.get("pod/foreign")["spec"]

    node.stop(keep_pods=True)
    node.start("--node-labels=new=flag")
    wait_for("the new label", lambda: peer.get("node", node.name)["metadata"]["labels"]["new"])
    assert {"disk", "old"} & peer.get("node", node.name)["metadata"]["labels"].keys() == {"disk"}


def test_a_mounted_config_map_follows_kubectl(peer: Peer) -> None:
    peer.start_node()
    peer.apply(words("one"))
    main = {"name": "main", "image": "host", "command": ["sleep", "1000"]}
    main["volumeMounts"] = [{"name": "words", "mountPath": "/words"}]
    peer.run_pod("app", "", containers=[main], volumes=[{"name": "words", "configMap": {"name": "words"}}])
    peer.apply(words("two"))
    wait_for("the new word", lambda: peer.kubectl("exec", "app", "--", "cat", "/words/WORD").stdout == "two")
    account = "/var/run/secrets/kubernetes.io/serviceaccount"
    assert peer.kubectl("exec", "app", "--", "ls", account).stdout.split() == ["ca.crt", "namespace", "token"]


def test_data_outlasts_its_namespace_a_new_name_and_a_move(peer: Peer) -> None:
    node = peer.start_node()
    for one in (words("one"), claim(), deployment(**MOUNTS_DATA)):
        peer.apply(one)
    data = node.state / "claims" / peer.namespace / "data/words"
    wait_for("the first word", data.exists)
    peer.kubectl("delete", "namespace", peer.namespace)
    peer.kubectl("create", "namespace", peer.namespace)
    for one in (words("two"), claim(storageClassName="longhorn"), deployment(**MOUNTS_DATA)):
        peer.apply(one)
    wait_for("the second word", lambda: data.read_text() == "one\ntwo\n")
    assert "longhorn" in wait_for("a warning", lambda: events(peer, "StorageClassIgnored"))[0]

    node.stop()
    renamed = type(node)(peer.binary, "renamed")
    peer.nodes.append(renamed)
    renamed.sandbox.dir.mkdir()
    shutil.move(node.state, renamed.state)
    renamed.start()
    moved = renamed.state / data.relative_to(node.state)
    wait_for("the third word", lambda: moved.read_text() == "one\ntwo\ntwo\n")
    assert peer.kubectl("get", "nodes", "--output=name").stdout == "node/renamed\n"
