"""After a reboot with no server, a node starts the pods that it last had, and later catches up."""

import json
import re
import socket
import stat
from pathlib import Path

import images
from joining import Relay, config_for, items, kubeconfig, ready, running, static_pod, write_manifest
from support import Doc, Node, Peer, lab, pod_manifest, wait_for
from web import EXAMPLES, in_pod, service, web_pod

SLEEP = "exec sleep 1000"
GET = "timeout 3 wget -qO- $WEB_SERVICE_HOST"
TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"


def kept(node: Node) -> dict[str, Path]:
    """Each file by its key, such as `Secret NAMESPACE/NAME`."""
    found = {}
    for path in node.state.glob("kept/*/" + "?" * 16):
        try:
            found[json.loads(path.read_text().split("\n")[1])[0]] = path
        except FileNotFoundError:
            continue
    return found


def await_kept(node: Node, *keys: str) -> None:
    wait_for(f"{keys} to be kept", lambda: all(key in kept(node) for key in keys))


def key_of(pod: Doc) -> str:
    return f"Pod {pod['metadata']['uid']}"


def known(node: Node) -> dict[str, str]:
    pods = json.loads(node.coracle("pods", "-o", "json").stdout)["items"]
    return {pod["metadata"]["name"]: pod["status"]["phase"] for pod in pods}


def ask(peer: Peer, node: Node, pod: str, script: str) -> str:
    return node.coracle("exec", pod, "--namespace", peer.namespace, "--", "sh", "-c", script).stdout.strip()


def app(peer: Peer) -> Doc:
    """A pod with a `:latest` image, a mounted ConfigMap, a Secret in its variables and a token."""
    images.push("app", [images.busybox_layer()], "latest")
    peer.kubectl("create", "configmap", "words", "--from-literal=word=ahoy")
    peer.kubectl("create", "secret", "generic", "vault", "--from-literal=WORD=sesame")
    pod = pod_manifest("app", SLEEP, nodeName="coracle", volumes=[{"name": "w", "configMap": {"name": "words"}}])
    pod["spec"]["containers"][0] |= {
        "image": f"{images.REGISTRY}/app:latest",
        "envFrom": [{"secretRef": {"name": "vault"}}, {"configMapRef": {"name": "absent", "optional": True}}],
        "volumeMounts": [{"name": "w", "mountPath": "/words"}],
    }
    return pod


def add_claim(peer: Peer, pod: Doc) -> None:
    """Mounts at /data a claim whose file `mark` holds `here`."""
    (peer.tmp / "mark").write_text("here")
    size, modes = {"storage": "1Mi"}, {"accessModes": ["ReadWriteOnce"]}
    for kind, spec in (
        ("PersistentVolume", {"capacity": size, "hostPath": {"path": str(peer.tmp)}}),
        ("PersistentVolumeClaim", {"resources": {"requests": size}, "volumeName": peer.namespace}),
    ):
        peer.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": peer.namespace}, "spec": spec | modes})
    pod["spec"]["volumes"].append({"name": "d", "persistentVolumeClaim": {"claimName": peer.namespace}})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": "d", "mountPath": "/data"})


def test_a_deployment_runs_with_no_server_or_registry_and_reconciles(peer: Peer) -> None:
    node = peer.start_node()
    peer.kubectl("label", "node/coracle", "site=shed")
    peer.kubectl("create", "service", "clusterip", "broker", "--tcp=1883")
    spec, labels = app(peer)["spec"] | {"nodeName": "", "nodeSelector": {"site": "shed"}}, {"app": "app"}
    template = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}
    peer.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "app"}, "spec": template})
    name = wait_for("its pod", lambda: items(peer, "pods")[0]["metadata"]["name"])
    before = ready(peer, f"pod/{name}")
    doomed, finished = peer.run_pod("doomed", SLEEP), peer.run_pod("finished", SLEEP)
    leaving = peer.run_pod("leaving", SLEEP, terminationGracePeriodSeconds=600)
    job = peer.run_pod("job", "until [ -e /tmp/end ]; do sleep 0.2; done", restartPolicy="OnFailure")
    once = peer.run_pod("once", SLEEP, restartPolicy="Never")
    await_kept(node, *map(key_of, (before, doomed, finished, leaving, job, once)))
    peer.kubectl("delete", "pod/leaving", "--wait=false")
    wait_for("the pod that is being deleted to be forgotten", lambda: key_of(leaving) not in kept(node))
    look = "echo $(cat /words/word) $WORD $BROKER_SERVICE_HOST $KUBERNETES_SERVICE_HOST"
    seen, token = ask(peer, node, name, look), ask(peer, node, name, f"cat {TOKEN}")
    assert re.fullmatch(r"ahoy sesame 10\.96\.\S+ 10\.96\.0\.1", seen), seen

    lab("apiserver", "stop")
    node.coracle("exec", "job", "--namespace", peer.namespace, "--", "touch", "/tmp/end", check=False)
    wait_for("the job to end", lambda: known(node)["job"] == "Succeeded")
    node.stop()
    lab("apiserver", "start")
    peer.kubectl("delete", "pod/doomed", "--force")
    peer.kubectl("patch", "pod/finished", "--subresource=status", '--patch={"status":{"phase":"Failed"}}')
    peer.kubectl("patch", "configmap/words", '--patch={"data":{"word":"avast"}}')
    lab("apiserver", "stop")
    lab("registry", "stop")

    node.start(wait=False)
    wait_for("the pods", lambda: running(node).keys() == {name, "doomed", "finished"})
    containers = running(node)
    assert (ask(peer, node, name, look), ask(peer, node, name, f"cat {TOKEN}")) == (seen, token)
    phases = known(node)
    assert (phases["job"], phases["once"], "leaving" in phases) == ("Succeeded", "Failed", False)
    assert "UsingCachedImage" in node.coracle("events").stdout

    node.stop(keep_pods=True)
    node.start(wait=False)
    wait_for("the next agent to have the same containers", lambda: running(node) == containers)

    lab("registry", "start")
    lab("apiserver", "start")
    wait_for("the pods that ended meanwhile to stop", lambda: running(node) == {name: containers[name]})
    wait_for("the edit", lambda: ask(peer, node, name, "cat /words/word") == "avast")
    wait_for("a new token", lambda: ask(peer, node, name, f"cat {TOKEN}") != token)

    def published() -> Doc | None:
        status: Doc = ready(peer, f"pod/{name}")["status"]
        return status if status["containerStatuses"][0]["containerID"] == containers[name] else None

    status = wait_for("its status", published)
    assert (status["containerStatuses"][0]["restartCount"], status["startTime"]) == (1, before["status"]["startTime"])
    assert status["podIP"].rsplit(".", 1)[0] == before["status"]["podIP"].rsplit(".", 1)[0]
    for pod, phase in (("job", "Succeeded"), ("once", "Failed")):
        peer.kubectl("wait", f"pod/{pod}", f"--for=jsonpath={{.status.phase}}={phase}", "--timeout=180s")
        assert peer.get(f"pod/{pod}")["status"]["containerStatuses"][0]["restartCount"] == 0
    wait_for("one pod to be kept", lambda: [key for key in kept(node) if key.startswith("Pod")] == [key_of(before)])
    peer.kubectl("delete", "deployment/app")
    wait_for("all that it needed to go", lambda: kept(node).keys() == {"Node"})


def test_a_graceful_stop_keeps_mirrors_and_its_pods_return_with_no_server(peer: Peer) -> None:
    node = peer.start_node()
    pod = app(peer)
    add_claim(peer, pod)
    peer.apply(pod)
    write_manifest(node, "static", static_pod(peer, "static"))
    served, mirror = ready(peer, "pod/app"), ready(peer, "pod/static-coracle")
    await_kept(node, key_of(served))

    node.coracle("stop")
    assert peer.get("pod/static-coracle")["metadata"]["uid"] == mirror["metadata"]["uid"]
    assert peer.get("pod/app")["status"]["phase"] not in ("Succeeded", "Failed")
    node.stop()
    lab("apiserver", "stop")
    try:
        node.start(wait=False)
        wait_for("both pods", lambda: running(node).keys() == {"app", "static-coracle"})
        assert ask(peer, node, "app", "echo $(cat /words/word) $WORD $(cat /data/mark)") == "ahoy sesame here"
    finally:
        lab("apiserver", "start")


def test_servers_that_hang_or_cannot_be_found_or_reached(peer: Peer) -> None:
    relay = Relay()
    server = {"server": f"https://{relay.address}"}
    node = peer.start_node(config_for(peer, server))
    pod = app(peer)
    add_claim(peer, pod)
    peer.apply(pod)
    ready(peer, "pod/app")

    def reboot(cluster: Doc) -> None:
        node.stop()
        node.start(config_for(peer, server | cluster), wait=False)
        wait_for(f"the pod to run with {cluster}", lambda: running(node)["app"])
        assert ask(peer, node, "app", "echo $(cat /words/word) $WORD $(cat /data/mark)") == "ahoy sesame here"

    relay.go_silent()
    lab("registry", "stop")
    with socket.create_server(("127.0.0.1", 5000)):
        reboot({})
        assert "gave no answer within 5 s" in node.coracle("events").stdout

    # The lab has no name server, and nothing at that address of its link. A proxy changes the way, and not the server.
    for host in ("gateway.invalid", "10.200.0.250"):
        reboot({"proxy-url": f"http://{host}:3128"})
        wait_for(f"the log to name {host}", lambda host=host: host in node.log(), 60)

    node.stop()
    node.start(config_for(peer, server), "--cached-image-fallback=false", wait=False)
    wait_for("the pull to fail", lambda: "Failed to pull image" in node.coracle("events").stdout)
    assert not running(node)
    lab("registry", "start")
    relay.resume()
    relay.hang_up()
    container = wait_for("the pod", lambda: running(node)["app"])
    wait_for("its status", lambda: peer.get("pod/app")["status"]["containerStatuses"][0]["containerID"] == container)


def test_only_changes_are_written_and_what_is_lost_is_fetched_again(peer: Peer) -> None:
    node = peer.start_node()
    peer.apply(app(peer))
    pod, space = ready(peer, "pod/app"), peer.namespace
    data = [f"ConfigMap {space}/{name}" for name in ("words", "absent", "kube-root-ca.crt")] + [f"Secret {space}/vault"]
    keys = ["Node", key_of(pod), f"Links {space}", f"Token {pod['metadata']['uid']} 3607 ", *data]
    await_kept(node, *keys)

    def stamps() -> dict[str, int]:
        return {key: path.stat().st_mtime_ns for key, path in kept(node).items()}

    before, token = stamps(), ask(peer, node, "app", f"cat {TOKEN}")
    assert before.keys() == set(keys)
    assert {stat.S_IMODE(path.stat().st_mode) for path in kept(node).values()} == {0o600}
    peer.kubectl("annotate", "configmap/words", "leader=other")
    peer.kubectl("patch", "pod/app", "--subresource=status", '--patch={"status":{"message":"churn"}}')
    due = f"sed -i 's/^[0-9]* /0 /' {node.state}/run/pods/*/tokens/*"
    lab("node-exec", node.name, "sh", "-c", due)
    peer.kubectl("taint", "node", "coracle", "busy:NoSchedule")
    wait_for("the token to be renewed", lambda: ask(peer, node, "app", f"cat {TOKEN}") != token)
    node.stop(keep_pods=True)  # an agent that ends writes whatever waits
    assert stamps() == before

    for key in keys[1:]:
        kept_file = next(path for path in node.state.glob("kept/*/*") if f'["{key}",' in path.read_text())
        kept_file.write_text("\0" * 100)
    node.start()
    wait_for("the event", lambda: "DamagedFile" in node.coracle("events").stdout)
    await_kept(node, *keys)

    peer.kubectl("delete", "configmap/words")
    peer.kubectl("taint", "node", "coracle", "busy-")
    wait_for("its copy to go", lambda: "ahoy" not in kept(node)[data[0]].read_text())


def test_a_refusal_another_cluster_and_the_flag_start_nothing(peer: Peer) -> None:
    relay = Relay()
    server = {"server": f"https://{relay.address}"}
    node = peer.start_node(config_for(peer, server))
    pod = peer.run_pod("app", SLEEP)

    # With no credentials the node is anonymous, and the server answers 403.
    node.stop()
    node.start(f"--kubeconfig={kubeconfig(peer.tmp / 'anonymous', {}, server)}", wait=False)
    wait_for("the refusal to hold", lambda: "so its kept pods do not start" in node.log())
    assert not known(node) and key_of(pod) in kept(node)

    other = kubeconfig(peer.tmp / "other", {"token": "unused"}, {"server": "https://127.0.0.1:1"})
    renamed = kubeconfig(peer.tmp / "renamed", {"token": "unused"}, server)
    for flags in (
        [f"--kubeconfig={other}"],
        [f"--kubeconfig={renamed}", "--node-name=renamed"],
        [config_for(peer, server), "--offline-start=false"],
    ):
        node.stop()
        node.start(config_for(peer, server))
        await_kept(node, key_of(pod))
        node.stop()
        relay.go_silent()
        node.start(*flags, wait=False)
        wait_for(f"the agent with {flags}", lambda: node.coracle("pods"))
        assert not kept(node) and not known(node)
        relay.resume()
    relay.hang_up()
    wait_for("the pod to run once the server answers", lambda: running(node)["app"])
    node.stop()
    assert not kept(node)


def test_services_lead_to_the_nodes_own_pods(peer: Peer) -> None:
    relay = Relay()
    peer.kubectl("apply", "--filename", EXAMPLES / "service-proxy")
    flags = (config_for(peer, {"server": f"https://{relay.address}"}), "--service-proxy")
    node = peer.start_node(*flags)
    peer.apply(service("web"))
    peer.apply(web_pod("one"))
    ready(peer, "pod/one")
    peer.run_pod("client", SLEEP)
    await_kept(node, f"Routes {peer.namespace}")

    node.stop()
    relay.go_silent()
    node.start(*flags, wait=False)
    wait_for("the Service", lambda: ask(peer, node, "client", GET) == "one")

    peer.apply(web_pod("two"))
    peer.kubectl("delete", "pod/one", "--force")
    relay.resume()
    relay.hang_up()
    wait_for("the server's endpoints", lambda: in_pod(peer, "client", GET) == "two")
