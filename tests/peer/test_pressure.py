"""A node that is short of disk, as the real API server and its controllers see it."""

from support import Peer, pod_manifest, run, wait_for


def test_disk_pressure_evicts_the_pod_that_causes_it_and_then_eases(peer: Peer) -> None:
    def conditions(name: str):
        return {it["type"]: it for it in peer.get(name)["status"]["conditions"]}

    def failed(name: str):
        return wait_for(
            f"{name} to fail", lambda: (it := peer.get(f"pod/{name}")["status"])["phase"] == "Failed" and it
        )

    disk = peer.tmp / "disk"
    run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk)
    try:
        flags = ["--eviction-hard=nodefs.available<32Mi", "--eviction-pressure-transition-period=15s"]
        node = peer.start_node(f"--state-dir={disk}/state", *flags)
        assert peer.get("node/coracle")["status"]["allocatable"]["ephemeral-storage"] == "32Mi"
        peer.run_pod("quiet", "exec sleep 1000")
        peer.apply(pod_manifest("writer", "head -c 40000000 /dev/zero > /a; exec sleep 1000", nodeName="coracle"))
        status = failed("writer")
        assert status["reason"] == "Evicted"
        assert status["message"].startswith("The node was low on resource: ephemeral-storage. Threshold quantity: 32Mi")
        disruption = conditions("pod/writer")["DisruptionTarget"]
        assert (disruption["reason"], disruption["message"]) == ("TerminationByKubelet", status["message"])

        def reasons() -> set[str]:
            return {it["reason"] for it in peer.get("events", "--all-namespaces")["items"]}

        wait_for("the events", lambda: {"Evicted", "EvictionThresholdMet", "NodeHasDiskPressure"} <= reasons())
        wait_for("the pressure to ease", lambda: conditions("node/coracle")["DiskPressure"]["status"] == "False")
        assert peer.get("pod/quiet")["status"]["phase"] == "Running"

        node.stop(keep_pods=True)
        node.start(f"--state-dir={disk}/state", "--eviction-hard=pid.available<1G", wait=False)
        wait_for("pressure", lambda: conditions("node/coracle")["PIDPressure"]["status"] == "True")
        peer.apply(pod_manifest("late", "true", nodeName="coracle"))
        assert failed("late")["message"] == "Pod was rejected: The node had condition: [PIDPressure]. "
        assert "low on resource: pids" in failed("quiet")["message"]
        node.stop()
    finally:
        run("umount", "--lazy", disk)
