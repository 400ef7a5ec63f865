"""Sets the guest's real clock. test_cgroup_v2.py takes these tests in, which saves a boot."""

import contextlib
import json
import socketserver
import ssl
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lan
from host import run
from machine import DEADLINE, scratch
from node import Node

HOURS = 7200  # every deadline here, so that none really comes
LAST_OF_32_BITS = 2**31 - 1  # 2038-01-19T03:14:07Z
JUNE_2031, JUNE_2021 = 1_938_038_400, 1_622_505_600  # midnights
FOUR_OCLOCK = 4 * 3600
NEVER_SET = 12 * 3600  # the kernel refuses a time that is less than its uptime


@contextlib.contextmanager
def own_clock(node: Node) -> Iterator[None]:
    try:
        yield
    finally:
        set_clock(node, int(time.time()))


def set_clock(node: Node, seconds: int) -> None:
    # busybox complains of a failure, but exits with 0.
    complaint = node.guest.sh(f"date -s @{seconds} 2>&1 >/dev/null")
    assert not complaint, complaint


def in_2038(node: Node) -> int:
    """The second before 32 bits overflow. A 32-bit guest's own shell breaks after that, so it gets two hours less."""
    return LAST_OF_32_BITS - (0 if node.guest.sh("uname -m").strip().endswith("64") else HOURS)


def workloads() -> list[dict[str, Any]]:
    def pod(script: str, **more: object) -> dict[str, Any]:
        main = {"name": "main", "image": "host", "command": ["sh", "-c", script]}
        return {"containers": [main], "terminationGracePeriodSeconds": 1, "hostNetwork": True, **more}

    def job(script: str, **more: object) -> dict[str, Any]:
        return {"template": {"spec": pod(script, restartPolicy="Never")}, **more}

    def cron(schedule: str) -> dict[str, Any]:
        return {"schedule": schedule, "jobTemplate": {"spec": job("true", suspend=True)}}

    wait, labels = f"exec sleep {HOURS}", {"app": "web"}
    web = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod(wait)}}
    return [
        {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}
        for version, kind, name, spec in (
            ("v1", "Pod", "limited", pod(wait, activeDeadlineSeconds=HOURS)),
            ("v1", "Pod", "leaving", pod(wait)),
            ("apps/v1", "Deployment", "web", {**web, "minReadySeconds": HOURS, "progressDeadlineSeconds": HOURS + 1}),
            ("batch/v1", "Job", "done", job("true", ttlSecondsAfterFinished=HOURS)),
            ("batch/v1", "Job", "slow", job(wait, activeDeadlineSeconds=HOURS)),
            ("batch/v1", "CronJob", "daily", cron("0 4 * * *")),
            # It warns at each sync, and comes after `daily`.
            ("batch/v1", "CronJob", "witness", cron("0 0 30 2 *")),
        )
    ]


class Api:
    def __init__(self, node: Node, folder: Path) -> None:
        self.config = folder / "kubeconfig"
        self.config.write_text(node.guest.wait(f"coracle kubeconfig --server https://{lan.GUEST}:6443"))
        self.flags = (f"--kubeconfig={self.config}", f"--cache-dir={folder}/cache")

    def kubectl(self, *argv: str, stdin: object = None) -> str:
        return run("kubectl", *self.flags, *argv, stdin=json.dumps(stdin).encode()).decode()

    def items(self, kinds: str) -> Any:
        return json.loads(self.kubectl("get", kinds, "--output=json"))["items"]

    def wait(self, kinds: str, holds: Any) -> Any:
        deadline = time.monotonic() + DEADLINE
        while not holds(found := self.items(kinds)):
            assert time.monotonic() < deadline, f"gave up waiting on {kinds}: {found}"
            time.sleep(0.5)
        return found

    def await_witness(self, reason: str, year: str) -> None:
        def says_so(event: Any) -> bool:
            said = (event["involvedObject"]["name"], event["reason"], event["lastTimestamp"][:4])
            return bool(said == ("witness", reason, year))

        self.wait("events", lambda events: any(map(says_so, events)))

    def standing(self) -> dict[str, object]:
        """All that a deadline would change, and the Jobs of `daily`."""
        seen: dict[str, object] = {}
        for item in self.items("pods,jobs,deployments"):
            status, name = item["status"], item["metadata"]["name"]
            conditions = [it["type"] for it in status.get("conditions", []) if it["status"] == "True"]
            if name.startswith("daily-"):
                seen[name] = None
            elif item["kind"] == "Pod":
                seen[name] = [(it["containerID"], list(it["state"])) for it in status["containerStatuses"]]
            else:
                seen[name] = (sorted(conditions), status.get("availableReplicas"))
        return seen


def test_no_jump_of_the_clock_fires_a_deadline(node: Node) -> None:
    with own_clock(node), scratch() as folder:
        node.reset()
        node.guest.sh("rm -rf /var/lib/coracle")
        set_clock(node, NEVER_SET)
        node.start("--api-listen=0.0.0.0")
        api = Api(node, folder)
        api.kubectl("create", "--filename=-", stdin={"apiVersion": "v1", "kind": "List", "items": workloads()})
        phases = ["Running"] * 4 + ["Succeeded"]
        api.wait("pods", lambda pods: sorted(pod["status"]["phase"] for pod in pods) == phases)
        api.kubectl("wait", "job/done", "--for=condition=Complete", f"--timeout={DEADLINE}s")
        # As process 1, `sleep` ignores the signal.
        api.kubectl("delete", "pod/leaving", f"--grace-period={HOURS}", "--wait=false")
        api.await_witness("ClockNotSet", "1970")
        # This one is stamped by a clock that looks right.
        set_clock(node, JUNE_2021 - 86_400 * 100)
        late = {**workloads()[4], "metadata": {"name": "late"}}
        api.kubectl("create", "--filename=-", stdin=late)
        api.wait("pods", lambda pods: sum(pod["status"]["phase"] == "Running" for pod in pods) == 5)
        expected = api.standing()
        assert not any(name.startswith("daily-") for name in expected), expected

        for midnight, restart in ((JUNE_2031, True), (JUNE_2021, False)):
            set_clock(node, midnight + FOUR_OCLOCK + 3600)  # a run would be an hour overdue
            if restart:
                node.kill()
                node.start("--api-listen=0.0.0.0")
            api.await_witness("InvalidSchedule", time.strftime("%Y", time.gmtime(midnight)))
            due = midnight + 86_400 + FOUR_OCLOCK
            set_clock(node, due - 1)
            api.kubectl("wait", f"job/daily-{due // 60}", "--for=create", f"--timeout={DEADLINE}s")
            expected[f"daily-{due // 60}"] = None
            api.kubectl("annotate", "pods,jobs,deployments", "--all", "--overwrite", f"look-again={due}")
            assert api.standing() == expected

        latest = in_2038(node)
        set_clock(node, latest)
        api.await_witness("InvalidSchedule", "2038")
        node.run("beyond", "sleep 2; echo fine")
        stamp = api.kubectl("logs", "beyond-guest", "--timestamps")
        earliest = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(latest + 1))
        assert earliest < stamp < "2039" and stamp.endswith("Z fine\n"), stamp
        assert expected.items() <= api.standing().items()
        api.kubectl("delete", "pod/leaving", "--grace-period=1", f"--timeout={DEADLINE}s")


@contextlib.contextmanager
def tls_server(folder: Path) -> Iterator[int]:
    """Shakes hands with a certificate that is good for today and that nobody trusts. Gives its port."""
    pem = folder / "server.pem"
    key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", pem)
    subject = ("-subj", "/CN=registry", "-addext", f"subjectAltName=IP:{lan.HOST}")
    run("openssl", "req", "-x509", "-config", "/dev/null", "-days", 2, *subject, *key, "-out", pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)

    class Handshake(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with contextlib.suppress(OSError):
                context.wrap_socket(self.request, server_side=True).close()

    with socketserver.ThreadingTCPServer((lan.HOST, 0), Handshake) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def test_a_certificate_error_names_the_clock(node: Node) -> None:
    with own_clock(node), scratch() as folder, tls_server(folder) as port:
        for seconds, said in (
            (NEVER_SET, "this machine's clock says 1970-01-01"),
            (in_2038(node), "this machine's clock says 2038-01-19"),
            (int(time.time()) + 3600, "not from a trusted authority"),
        ):
            set_clock(node, seconds)
            code, output = node.guest.attempt(f"sleep 1; coracle image pull {lan.HOST}:{port}/any:1")
            assert code == 1 and said in output, output
