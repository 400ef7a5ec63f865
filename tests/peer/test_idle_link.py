"""What a node says to its cluster while nothing happens, through a relay that counts it."""

import json
import time

from joining import Relay, config_for, ready
from support import Peer, pod_manifest, wait_for

LONG = True
CHECK_SECONDS = 60
BALLAST = "x" * 200_000


def test_mounted_objects_cross_the_link_only_when_they_change(peer: Peer) -> None:
    relay = Relay()
    node = peer.start_node(config_for(peer, {"server": f"https://{relay.address}"}))
    kinds = {"configmap": "data", "secret": "stringData"}

    def write(word: str) -> None:
        for kind, field in kinds.items():
            peer.kubectl("patch", kind, "big", "--patch-file=/dev/stdin", stdin=json.dumps({field: {"word": word}}))

    def read() -> str:
        script = "cat /configmap/word /secret/word"
        return node.coracle("exec", "app", "--namespace", peer.namespace, "--", "sh", "-c", script).stdout

    (peer.tmp / "ballast").write_text(BALLAST)
    # Like `kubectl apply`, --save-config leaves a copy in an annotation.
    for kind in (["configmap", "--save-config"], ["secret", "generic"]):
        peer.kubectl("create", *kind, "big", f"--from-file={peer.tmp / 'ballast'}")
    write("one")
    secrets = {"sources": [{"secret": {"name": name, "optional": True}} for name in ("big", "absent")]}
    volumes = [{"name": "configmap", "configMap": {"name": "big"}}, {"name": "secret", "projected": secrets}]
    pod = pod_manifest("app", "exec sleep 1000", volumes=volumes)
    pod["spec"]["containers"][0]["volumeMounts"] = [{"name": kind, "mountPath": f"/{kind}"} for kind in kinds]
    peer.apply(pod)
    ready(peer, "pod/app")

    for now, later in (("one", "two"), ("two", "three")):
        time.sleep(5)
        before = relay.carried_bytes
        time.sleep(CHECK_SECONDS + 5)
        assert 0 < relay.carried_bytes - before < len(BALLAST) / 2 and read() == now * 2
        write(later)
        wait_for("the new words", lambda: read() == later * 2)  # noqa: B023
    peer.kubectl("create", "secret", "generic", "absent", "--from-literal=late=here")
    look = ("exec", "app", "--namespace", peer.namespace, "--", "ls", "/secret")
    wait_for("the optional Secret", lambda: "late" in node.coracle(*look).stdout)


def test_an_idle_node_reports_its_status_every_five_minutes(peer: Peer) -> None:
    node = peer.start_node()
    ready(peer, f"node/{node.name}")
    time.sleep(5)

    def conditions() -> list[dict[str, str]]:
        return list(peer.get(f"node/{node.name}")["status"]["conditions"])

    before = conditions()
    time.sleep(280)
    assert conditions() == before
    after = wait_for("a heartbeat", lambda: (found := conditions()) != before and found or None)
    for old, new in zip(before, after, strict=True):
        assert old.pop("lastHeartbeatTime") < new.pop("lastHeartbeatTime") and old == new
