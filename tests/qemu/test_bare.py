"""The least that a board may offer: a root that is the initramfs, and no memory cgroup, as on Raspberry Pi OS."""

import fixtures
from node import Node

GUEST = {"root_in_initramfs": True, "kernel_arguments": "cgroup_disable=memory", "memory_mib": 256}


def test_a_pod_on_an_initramfs_sees_none_of_the_hosts_mounts(node: Node) -> None:
    assert node.guest.sh("grep ' / ' /proc/mounts").startswith("rootfs / rootfs ")
    node.guest.sh("mkdir -p /mnt/canary; mount -t tmpfs canary /mnt/canary")
    try:
        for name, image in (("own", "host"), ("pulled", fixtures.push("pulled", [node.guest.target.platform]))):
            node.add(name, "exec sleep 3600", image=image)
            node.status(name, "Running")
            code, mounts = node.exec(name, "cat /proc/1/mountinfo; test ! -e /../../init")
            roots = [line for line in mounts.splitlines() if line.split()[4] == "/"]
            assert code == 0 and len(roots) == 1 and " - overlay " in roots[0] and "canary" not in mounts, mounts
        # A chroot would hide the host's mounts from the pod, but leave them in its namespace.
        for pid in node.guest.sh("pidof sleep").split():
            assert "canary" not in node.guest.sh(f"nsenter -t {pid} -m cat /proc/1/mountinfo")
    finally:
        node.guest.sh("umount /mnt/canary")


def test_without_the_memory_cgroup_pods_run_and_say_so(node: Node) -> None:
    assert "memory" not in node.guest.sh("cat /sys/fs/cgroup/cgroup.controllers")
    script = "dd if=/dev/zero of=/dev/null bs=24M count=1 2>/dev/null; cat /sys/fs/cgroup/cpu.max"
    assert node.run("limited", script, resources={"limits": {"memory": "8Mi", "cpu": "900m"}}) == "90000 100000\n"
    events = node.guest.wait("coracle events", lambda events: "LimitNotEnforced" in events)
    assert "cgroup_enable=memory" in events, events
    assert "cgroup_disable=memory" in node.guest.sh("coracle doctor")
