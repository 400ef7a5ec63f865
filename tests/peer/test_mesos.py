"""The Mesos framework against real Mesos and a real API server, with no kube-scheduler and the manual's RBAC."""

import json
import signal

import framework
from fake_master import FakeMaster
from framework import EXAMPLES, HOST, RECORD, Framework, K, fetch
from joining import conditions, ready, running, static_pod
from support import BUSYBOX, HOME, NODE_IP, PKI, Doc, Peer, pod_manifest, run, wait_for

LAB_ENV = framework.LAB_ENV
POLITE = "trap 'exit 0' TERM; sleep 1000 & wait"


def apply_example(peer: Peer) -> str:
    """Gives the URL of its host port."""
    peer.kubectl("apply", "--filename=-", stdin=(EXAMPLES / "web.yaml").read_text().replace("busybox:1.37", BUSYBOX))
    return f"http://{NODE_IP}:{ready(peer, 'pod/web')['metadata']['annotations'][K + 'portName_TCP_http']}"


def ship(peer: Peer, *pods: Doc) -> str:
    (peer.tmp / "static").mkdir()
    (peer.tmp / "static/pods.yaml").write_text("\n---\n".join(map(json.dumps, pods)))
    return f"--static-pods={peer.tmp}/static"


def sized(pod: Doc, cpu: str) -> Doc:
    pod["spec"]["containers"][0]["resources"] = {"limits": {"cpu": cpu}}
    return pod


def await_event(peer: Peer, pod: str, words: str) -> None:
    wait_for(f"{words!r} for {pod}", lambda: words in peer.kubectl("events", f"--for=pod/{pod}").stdout)


def test_pods_run_through_offers(peer: Peer) -> None:
    mesos, nosy = Framework(peer), static_pod(peer, "nosy")
    nosy["spec"]["containers"][0]["image"] = "host"
    mesos.start_mesos()
    mesos.start_scheduler(ship(peer, sized(static_pod(peer, "shipped", POLITE), "100m"), sized(nosy, "100m")))
    peer.apply(pod_manifest("elsewhere", POLITE, nodeSelector={K + "attribute-rack": "b"}))
    url = apply_example(peer)
    task = mesos.await_task("web", "TASK_RUNNING")
    assert [status["state"] for status in task["statuses"]] == ["TASK_STARTING", "TASK_RUNNING"]
    assert wait_for("the log", lambda: peer.kubectl("logs", "web").stdout) == wait_for("the page", lambda: fetch(url))
    assert peer.kubectl("exec", "web", "--", "cat", "/www/index.html").stdout == "ahoy\n"

    node = peer.get(f"node/{HOST}")
    attributes = {key: value for key, value in node["metadata"]["labels"].items() if key.startswith(K)}
    assert attributes == {K + "attribute-rack": "a", K + "attribute-gen": "2014", K + "attribute-span": ""}
    assert node["metadata"]["annotations"][K + "executorId"] == task["executor_id"]
    assert (node["status"]["allocatable"]["cpu"], node["status"]["allocatable"]["memory"]) == ("1750m", "896Mi")
    await_event(peer, "elsewhere", "did not match the pod's node affinity/selector")
    wait_for("the condition", lambda: conditions(peer.get("pod/elsewhere")) == {"PodScheduled": "False"})
    assert "kubernetes.io/config.mirror" in ready(peer, f"pod/shipped-{HOST}")["metadata"]["annotations"]
    wait_for("the refusal", lambda: peer.get(f"pod/nosy-{HOST}")["status"]["reason"] == "HostImageForbidden")
    assert not (mesos.state / "kept").exists(), "no task may outlive its executor"

    before = running(mesos)["web"]
    peer.kubectl("set", "image", "pod/web", f"main={BUSYBOX.replace('busybox', 'layers')}")
    wait_for("the new container", lambda: running(mesos)["web"] != before)
    assert wait_for("the page", lambda: fetch(url)) == "ahoy\n"

    # Of two cores, the executor and its static pods hold 450m and the web server 250m.
    peer.apply(sized(pod_manifest("large", "echo done", restartPolicy="Never"), "1550m"))
    await_event(peer, "large", "had insufficient cpus")
    peer.kubectl("delete", "pod/web")
    mesos.await_task("web", "TASK_KILLED")
    mesos.await_task("large", "TASK_FINISHED")
    assert (peer.get("pod/large")["status"]["phase"], peer.kubectl("logs", "large").stdout) == ("Succeeded", "done\n")
    peer.apply(pod_manifest("broken", "exit 3", restartPolicy="Never"))

    mesos.sandbox.start("controller", peer.binary, "controller", "daemonset", "--kubeconfig", HOME / "admin.kubeconfig")
    template = {"metadata": {"labels": {"app": "daemon"}}, "spec": pod_manifest("", POLITE)["spec"]}
    spec = {"selector": {"matchLabels": {"app": "daemon"}}, "template": template}
    peer.apply({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "daemon"}, "spec": spec})
    wait_for("the DaemonSet", lambda: peer.get("daemonset/daemon")["status"]["numberReady"] == 1)
    (daemon,) = peer.get("pods", "--selector=app=daemon")["items"]
    mesos.await_task(daemon["metadata"]["name"], "TASK_RUNNING")
    mesos.await_task("broken", "TASK_FAILED")
    assert mesos.tasks("elsewhere") == []
    mesos.check_rights()


def test_restarts_relaunch_and_kill_nothing(peer: Peer) -> None:
    mesos, settings = Framework(peer), {"RESOURCES": "cpus(prod):0.4;cpus:1;mem:1024;disk:10;ports:[31000-31009]"}
    mesos.start_mesos(settings)
    mesos.start_scheduler("--role=prod")
    # This leaves the executor with reserved and unreserved cpus, which the next scheduler must repeat exactly.
    reserved = pod_manifest("first", POLITE)
    reserved["metadata"]["annotations"] = {K + "roles": "prod,*"}
    peer.apply(reserved)
    task, containers = mesos.await_task("first", "TASK_RUNNING"), running(mesos)
    wait_for(
        "the annotation", lambda: "prod" in peer.get(f"node/{HOST}")["metadata"]["annotations"][K + "executorResources"]
    )

    mesos.kill("scheduler")
    mesos.start_scheduler("--role=prod")
    mesos.kill("mesos")
    mesos.start_mesos(settings)
    peer.apply(pod_manifest("second", POLITE))
    assert mesos.await_task("second", "TASK_RUNNING")["framework_id"] == task["framework_id"]

    mesos.kill("mesos")
    mesos.start_mesos(settings)
    peer.kubectl("delete", "pod/second", "--force")
    mesos.await_task("second", "TASK_KILLED")
    assert mesos.await_task("first", "TASK_RUNNING")["id"] == task["id"]
    assert running(mesos) == containers
    assert peer.get("configmap", RECORD, "--namespace=kube-system")["data"] == {"frameworkId": task["framework_id"]}
    mesos.check_rights()


def test_no_pod_outlives_its_executor(peer: Peer) -> None:
    mesos = Framework(peer)
    mesos.start_mesos()
    mesos.start_scheduler(ship(peer, static_pod(peer, "shipped", "exec sleep 1001")))
    port = apply_example(peer).split(":")[-1]
    ready(peer, f"pod/shipped-{HOST}")
    assert mesos.process("httpd") and f"dport {port}" in run("nft", "list", "ruleset").stdout

    mesos.kill("executor")
    wait_for("the pods to end", lambda: not any(map(mesos.process, ("httpd", "sleep 1001", "coracle keeper"))))
    assert f"dport {port}" not in run("nft", "list", "ruleset").stdout
    mesos.await_task("web", "TASK_FAILED")
    wait_for("the pod and the mirror to go", lambda: not peer.get("pod/web") and not peer.get(f"pod/shipped-{HOST}"))

    peer.apply(pod_manifest("stubborn", "exec sleep 1002", terminationGracePeriodSeconds=600))
    mesos.await_task("stubborn", "TASK_RUNNING")
    wait_for("these pods alone", lambda: sorted(running(mesos)) == [f"shipped-{HOST}", "stubborn"])
    mesos.kill("executor", signal.SIGTERM)
    wait_for("the pods to end", lambda: not any(map(mesos.process, ("sleep 1002", "sleep 1001", "coracle keeper"))))
    wait_for("the pod to go", lambda: not peer.get("pod/stubborn"))
    mesos.check_rights()


def test_an_idle_executor_exits_and_a_slow_pod_is_given_up(peer: Peer) -> None:
    mesos = Framework(peer)
    mesos.start_mesos()
    mesos.start_scheduler("--idle-timeout=3secs", "--launch-grace=2secs")
    slow = pod_manifest("slow", POLITE)
    slow["spec"]["containers"][0]["envFrom"] = [{"configMapRef": {"name": "missing"}}]
    peer.apply(slow)
    mesos.await_task("slow", "TASK_KILLED")
    wait_for("the executor to exit", lambda: "idle timeout" in mesos.log() and not mesos.process("mesos executor"))
    wait_for("the keeper and the pod to go", lambda: not mesos.process("coracle keeper") and not peer.get("pod/slow"))

    # The scheduler now answers for the Node.
    lost = [{"type": "Ready", "status": "Unknown"}, {"type": "DiskPressure", "status": "True"}]
    peer.kubectl(
        "patch", f"node/{HOST}", "--subresource=status", "--patch", json.dumps({"status": {"conditions": lost}})
    )
    assert "DiskPressure" not in conditions(ready(peer, f"node/{HOST}"))
    mesos.check_rights()


def test_a_fake_master_elects_authenticates_rescinds_and_loses_an_agent(peer: Peer) -> None:
    mesos, master, secret = Framework(peer), FakeMaster(), peer.tmp / "secret"
    peer.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": HOST}})
    secret.write_text("wrong\n")
    login = ("--principal=ops", f"--secret-file={secret}", f"--master-ca-file={PKI}/ca.crt")
    mesos.start_scheduler(*login, master=f"https://{master.address}/follower")
    wait_for("the refusal", lambda: "401: the credentials are missing or wrong" in mesos.log())
    secret.write_text("sesame\n")
    assert master.await_call("SUBSCRIBE")["framework_info"]["principal"] == "ops"

    def offer(name: str, agent: str = "a") -> tuple[str, Doc]:
        resources = [{"name": kind, "type": "SCALAR", "scalar": {"value": 512}} for kind in ("cpus", "mem")]
        it = {"id": {"value": name}, "agent_id": {"value": agent}, "hostname": HOST, "resources": resources}
        return "OFFERS", {"offers": [it]}

    master.send(offer("rescinded"), ("RESCIND", {"offer_id": {"value": "rescinded"}}))
    master.send(offer("lost", "b"), ("FAILURE", {"agent_id": {"value": "b"}}))
    peer.apply(pod_manifest("web", POLITE, tolerations=[{"operator": "Exists"}]))
    wait_for("the pod to be seen", lambda: any(call["type"] == "REVIVE" for call in master.calls))
    master.send(offer("good"))
    accept = master.await_call("ACCEPT")
    assert accept["offer_ids"] == [{"value": "good"}]

    ids = {"task_id": accept["operations"][0]["launch"]["task_infos"][0]["task_id"], "agent_id": {"value": "a"}}
    master.send(("UPDATE", {"status": {**ids, "state": "TASK_RUNNING", "uuid": "AAAA"}}))
    assert master.await_call("ACKNOWLEDGE") == {**ids, "uuid": "AAAA"}
    master.send(("UPDATE", {"status": {**ids, "state": "TASK_LOST", "reason": "REASON_AGENT_REMOVED"}}))
    assert master.await_call("MESSAGE")["agent_id"] == ids["agent_id"]
    assert master.details("DECLINE") == []

    master.heartbeat_seconds = 0.1
    master.hang_up()
    assert master.await_call("SUBSCRIBE", 2)["framework_info"]["id"] == {"value": "fake"}
    master.heartbeat_seconds = 600
    wait_for("the silence to be noticed", lambda: "missed five heartbeats" in mesos.log())

    def dismissed() -> bool:
        master.send(("ERROR", {"message": "Framework has been removed"}))
        return not mesos.sandbox.pid("scheduler")

    wait_for("the scheduler to end", dismissed)
    assert f"Delete ConfigMap kube-system/{RECORD} to begin as a new framework" in mesos.log()
