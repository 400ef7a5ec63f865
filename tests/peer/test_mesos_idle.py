"""An agent with no executor stays usable for longer than Kubernetes waits for a silent node."""

import time

import framework
from framework import HOST, Framework
from joining import conditions, ready
from support import Peer, pod_manifest, wait_for

LAB_ENV = framework.LAB_ENV
LONG = True


def test_a_pod_starts_on_an_agent_that_has_long_been_idle(peer: Peer) -> None:
    mesos = Framework(peer)
    mesos.start_mesos()
    mesos.start_scheduler("--idle-timeout=10secs")
    wait_for("the Node", lambda: not ready(peer, f"node/{HOST}")["spec"].get("taints"))
    for name, idle_seconds in (("first", 180), ("again", 90)):
        until = time.monotonic() + idle_seconds
        while time.monotonic() < until:
            node = peer.get(f"node/{HOST}")
            assert conditions(node)["Ready"] == "True" and not node["spec"].get("taints"), node
            assert not mesos.process("mesos executor")
            time.sleep(5)
        assert (node["status"]["allocatable"]["cpu"], node["status"]["allocatable"]["memory"]) == ("1750m", "896Mi")
        peer.apply(pod_manifest(name, "true", restartPolicy="Never"))
        mesos.await_task(name, "TASK_FINISHED")
        wait_for("the executor's idle exit", lambda: not mesos.process("mesos executor"))
    assert mesos.log().count("idle timeout") == 2
    mesos.check_rights()
