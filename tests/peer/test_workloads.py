"""The workload controllers of a standalone node, with real pods and the real kubectl."""

from support import DEADLINE, Doc, Peer, pod_manifest, wait_for

REGISTRY_ONLY = True
TIMEOUT = f"--timeout={DEADLINE}s"


def template(name: str, script: str, **spec: object) -> Doc:
    return {"metadata": {"labels": {"app": name}}, "spec": pod_manifest(name, script, **spec)["spec"]}


def apply_server(peer: Peer, kind: str, name: str, version: str, **spec: object) -> None:
    script = f"trap exit TERM; echo {version}; sleep 1000 & wait"
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template(name, script), **spec}
    peer.apply({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})


def apply_job(peer: Peer, name: str, script: str, policy: str = "Never", **spec: object) -> None:
    spec = {"template": template(name, script, restartPolicy=policy), **spec}
    peer.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec})


def pods(peer: Peer, app: str) -> list[Doc]:
    return (peer.get("pods", f"--selector=app={app}") or {"items": []})["items"]


def logs(peer: Peer, app: str) -> list[str]:
    return sorted(peer.kubectl("logs", f"--selector=app={app}").stdout.split())


def await_rollout(peer: Peer, what: str, wanted: list[str]) -> None:
    peer.kubectl("rollout", "status", what, TIMEOUT)
    wait_for(f"{what} to log {wanted}", lambda: logs(peer, what.split("/")[1]) == wanted)


def test_rollouts_undo_and_a_restart(peer: Peer) -> None:
    node = peer.start_node()
    counts = {"deployment/web": 2, "deployment/db": 1, "daemonset/agent": 1}
    for version in ["one", "two"]:
        apply_server(peer, "Deployment", "web", version, replicas=2)
        apply_server(peer, "Deployment", "db", version, strategy={"type": "Recreate"})
        apply_server(peer, "DaemonSet", "agent", version)
        for what, count in counts.items():
            await_rollout(peer, what, [version] * count)
    for what in counts:
        peer.kubectl("rollout", "undo", what)
    for what, count in counts.items():
        await_rollout(peer, what, ["one"] * count)
        assert peer.kubectl("rollout", "history", what).stdout.split()[3::2] == ["2", "3"]

    def containers() -> list[str]:
        return [pod["status"]["containerStatuses"][0]["containerID"] for pod in peer.get("pods")["items"]]

    before = containers()
    node.stop(keep_pods=True)
    node.start()
    for what, count in counts.items():
        await_rollout(peer, what, ["one"] * count)
    assert containers() == before
    peer.kubectl("delete", *counts)
    wait_for("the pods to go", lambda: not peer.kubectl("get", "pods,replicasets,controllerrevisions").stdout)


def test_a_bad_edit_is_rolled_back_and_can_be_undone(peer: Peer) -> None:
    node = peer.start_node()
    apply_server(peer, "Deployment", "db", "one", strategy={"type": "Recreate"}, revisionHistoryLimit=0)
    await_rollout(peer, "deployment/db", ["one"])
    refused = peer.kubectl("annotate", "deployment/db", "coracle/rollback-after=5", check=False)
    assert "such as 90s" in refused.stderr, refused
    peer.kubectl("annotate", "deployment/db", "coracle/rollback-after=2s")

    def edit() -> None:
        bad = template("db", "exec sleep 1000")
        bad["spec"]["containers"][0]["command"] = ["/no-such-program"]
        apply_server(peer, "Deployment", "db", "", strategy={"type": "Recreate"}, revisionHistoryLimit=0, template=bad)

    def await_rollback() -> None:
        peer.kubectl("wait", "deployment/db", "--for=condition=RolledBack", TIMEOUT)
        assert (
            "exceeded its progress deadline" in peer.kubectl("rollout", "status", "deployment/db", check=False).stderr
        )
        wait_for("the old version", lambda: logs(peer, "db") == ["one"])

    edit()
    await_rollback()
    node.stop()
    node.start()
    edit()
    await_rollback()
    assert [it["spec"]["containers"][0]["command"][0] for it in pods(peer, "db")] == ["sh"]
    peer.kubectl("rollout", "undo", "deployment/db")
    await_rollout(peer, "deployment/db", ["one"])
    assert "RolledBack" not in [it["type"] for it in peer.get("deployment/db")["status"]["conditions"]]


def test_jobs_end_once(peer: Peer) -> None:
    node = peer.start_node()
    apply_job(peer, "parts", "echo $JOB_COMPLETION_INDEX", completions=3, parallelism=2, completionMode="Indexed")
    apply_job(peer, "fails", "exit 3", backoffLimit=0)
    apply_job(peer, "loops", "exit 3", "OnFailure", backoffLimit=1)
    apply_job(peer, "slow", "sleep 1000", activeDeadlineSeconds=1)
    apply_job(peer, "brief", "true", ttlSecondsAfterFinished=0)
    job = {"spec": {"template": template("tick", "echo tick", restartPolicy="Never")}}
    spec = {"schedule": "@every 2s", "timeZone": "UTC", "jobTemplate": job}
    peer.apply({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "tick"}, "spec": spec})
    peer.kubectl("wait", "job/parts", "--for=condition=Complete", TIMEOUT)
    peer.kubectl("wait", "job/fails", "job/loops", "job/slow", "--for=condition=Failed", TIMEOUT)
    wait_for("the expiry", lambda: not peer.get("job/brief") and not pods(peer, "brief"))
    wait_for("a scheduled run", lambda: peer.get("cronjob/tick")["status"]["lastSuccessfulTime"])
    assert logs(peer, "parts") == ["0", "1", "2"]

    def outcomes() -> list[tuple[int, int, str]]:
        statuses = [job["status"] for job in peer.get("jobs", "parts", "fails", "loops", "slow")["items"]]
        return [(it.get("succeeded", 0), it.get("failed", 0), it["conditions"][-1]["reason"]) for it in statuses]

    limit = (0, 1, "BackoffLimitExceeded")
    before = outcomes()
    assert before[:3] == [(3, 0, "CompletionsReached"), limit, limit] and before[3][2] == "DeadlineExceeded", before
    peer.kubectl("delete", "pods", "--selector=app=parts")
    node.stop()
    node.start()
    apply_job(peer, "after", "true")
    peer.kubectl("wait", "job/after", "--for=condition=Complete", TIMEOUT)
    assert outcomes() == before and not pods(peer, "parts") and len(pods(peer, "fails")) == 1
