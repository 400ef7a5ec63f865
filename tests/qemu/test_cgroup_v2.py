"""Pods on a stock kernel with cgroup v2 alone, as boards have. Each test ends with `reset` leaving nothing."""

import http.client
import re

import fixtures
import images
import lan
from clocks import test_a_certificate_error_names_the_clock, test_no_jump_of_the_clock_fires_a_deadline  # noqa: F401
from machine import DEADLINE
from node import Node


def test_a_pod_runs_on_a_pure_v2_hierarchy(node: Node) -> None:
    assert " cgroup " not in node.guest.sh("cat /proc/mounts")
    log = node.run("plain", "cat /proc/self/cgroup; grep ' /sys/fs/cgroup ' /proc/mounts")
    assert re.fullmatch(r"0::/\n\S+ /sys/fs/cgroup cgroup2 ro,.*\n", log), log


def test_the_memory_limit_kills(node: Node) -> None:
    resources = {"limits": {"memory": "32Mi"}}
    script = "cat /sys/fs/cgroup/memory.max; dd if=/dev/zero of=/dev/null bs=8M count=1 2>/dev/null"
    assert node.run("modest", script, resources=resources) == f"{32 << 20}\n"
    # Only a child outgrows the limit. On v2 the whole container goes with it, as under the kubelet.
    node.add("greedy", "dd if=/dev/zero of=/dev/null bs=100M count=1 || true; sleep 3600", resources=resources)
    end = node.status("greedy", "Failed")["containerStatuses"][0]["state"]["terminated"]
    assert (end["reason"], end["exitCode"]) == ("OOMKilled", 137), end


def test_the_cpu_limit_throttles(node: Node) -> None:
    script = "cd /sys/fs/cgroup; cat cpu.max cpu.weight; until grep -q 'nr_throttled [1-9]' cpu.stat; do :; done"
    small = node.run("small", script, resources={"requests": {"cpu": "100m"}, "limits": {"cpu": "250m"}}).split()
    large = node.run("large", "cd /sys/fs/cgroup; cat cpu.max cpu.weight", resources={"requests": {"cpu": "1"}}).split()
    assert (small[:2], large[:2]) == (["25000", "100000"], ["max", "100000"])
    assert int(small[2]) < int(large[2])


def test_devices_are_denied_by_default(node: Node) -> None:
    major, minor = node.guest.sh("cat /sys/block/vda/dev").strip().split(":")
    script = f"echo x >/dev/null; head -c3 /dev/zero | wc -c; mknod /dev/probe b {major} {minor}; "
    script += "if head -c1 /dev/probe 2>&1 >/dev/null; then echo opened; fi"
    assert node.run("plain", script) == "3\nhead: /dev/probe: Operation not permitted\n"
    assert node.run("privileged", script, securityContext={"privileged": True}) == "3\nopened\n"


def test_a_usb_adapter_goes_to_the_pod_that_asks_even_when_replugged(node: Node) -> None:
    guest = node.guest
    node.kill()
    node.start("--device=radio=usb:0403:6001,class=tty,as=/dev/ttyRADIO")
    guest.sh("modprobe -a xhci-pci ftdi_sio")
    node.add("radio", "exec sleep 3600", resources={"limits": {"coracle/radio": 1}})
    node.status("radio", "Running")
    assert node.exec("radio", "printf ahoy >/dev/ttyRADIO") == (0, "")
    number = guest.sh("tr : ' ' </sys/class/tty/ttyUSB0/dev").strip()
    refusal = node.run("other", f"mknod /dev/probe c {number}; head -c0 /dev/probe 2>&1 || true")
    assert refusal == "head: /dev/probe: Operation not permitted\n"

    plug = guest.sh("dirname $(grep -l 0403 /sys/bus/usb/devices/*/idVendor)").strip() + "/authorized"
    guest.sh(f"echo 0 >{plug}")
    guest.wait("coracle exec radio-guest -- test ! -e /dev/ttyRADIO")
    guest.sh(f"echo 1 >{plug}")
    guest.wait("coracle exec radio-guest -- sh -ec 'test -c /dev/ttyRADIO; printf again >/dev/ttyRADIO'")
    guest.wait("true", lambda _: guest.adapter.read_text() == "ahoyagain")


def test_the_default_seccomp_profile_filters(node: Node) -> None:
    script = "grep Seccomp: /proc/self/status; if unshare -U true 2>/dev/null; then echo allowed; fi"
    assert node.run("unconfined", script) == "Seccomp:\t0\nallowed\n"
    confined = {"seccompProfile": {"type": "RuntimeDefault"}}
    assert node.run("confined", script, securityContext=confined) == "Seccomp:\t2\n"
    # A program with threads, timers and an event loop needs far more of the table than a shell does.
    node.add("threads", "coracle image pull 127.0.0.1:1/absent:1", securityContext=confined)
    node.status("threads", "Failed")
    assert "refused" in node.guest.sh("coracle logs threads-guest")


def test_seccomp_denies_keyctl_in_each_instruction_set(node: Node) -> None:
    # The shell's session keyring is the container's own. glibc's loader needs ARM's private calls to get that far.
    script = "cat /platform; if keyctl rdescribe @s 2>&1 >/dev/null; then echo allowed; fi"
    confined = {"seccompProfile": {"type": "RuntimeDefault"}}
    for platform in sorted({node.guest.target.platform, "arm/v7"}):
        name = platform.replace("/", "")
        image = fixtures.push(name, [platform])
        assert node.run(f"free-{name}", script, image=image) == f"{platform}\nallowed\n"
        log = node.run(f"confined-{name}", script, image=image, securityContext=confined)
        assert re.fullmatch(rf"{platform}\nkeyctl_describe\w*: Operation not permitted\n", log), log


def test_a_pull_takes_the_best_variant(node: Node) -> None:
    everything = ["amd64", "arm/v5", "arm/v8", "arm/v6", "arm64", "arm/v7"]
    assert node.run("best", "cat /platform", image=fixtures.push("best", everything)) == (
        f"{node.guest.target.platform}\n"
    )
    older = fixtures.push("older", ["amd64", "arm/v5", "arm/v6"])
    assert node.run("older", "cat /platform", image=older) == "arm/v6\n"
    code, refusal = node.guest.attempt(f"coracle image pull {fixtures.push('foreign', ['amd64', 's390x'])}")
    assert code == 1 and "linux/amd64" in refusal and "linux/s390x" in refusal, refusal


def test_exec_joins_the_container(node: Node) -> None:
    context = {"runAsUser": 1234, "seccompProfile": {"type": "RuntimeDefault"}}
    node.add("host", "exec sleep 3600", securityContext=context, resources={"limits": {"memory": "48Mi"}})
    node.status("host", "Running")
    script = (
        "id -u; cat /proc/1/comm /proc/self/cgroup /sys/fs/cgroup/memory.max; grep Seccomp: /proc/self/status; exit 3"
    )
    assert node.exec("host", script) == (3, f"1234\nsleep\n0::/\n{48 << 20}\nSeccomp:\t2\n")


def test_pods_meet_on_the_bridge(node: Node) -> None:
    ports = [{"containerPort": 80, "hostPort": 8080}]
    node.add("server", "mkdir /www; echo ahoy >/www/index.html; exec httpd -f -h /www", ports=ports)
    address = node.status("server", "Running")["podIP"]
    assert node.guest.wait(f"wget -qO- http://{address}/") == "ahoy\n"
    assert node.run("client", f"wget -qO- http://{address}/") == "ahoy\n"
    assert node.guest.sh("wget -qO- http://127.0.0.1:8080/") == "ahoy\n"


def test_a_service_is_found_by_name_and_from_the_lan(node: Node) -> None:
    spec = {
        "type": "NodePort",
        "selector": {"app": "web"},
        "ports": [{"port": 80, "targetPort": 81, "nodePort": 30080}],
    }
    node.apply("service", {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec})
    node.add("web", "mkdir /www; echo ahoy >/www/index.html; exec httpd -f -p 81 -h /www")
    node.status("web", "Running")
    assert node.guest.wait(f"timeout 10 wget -qO- http://{lan.GUEST}:30080/") == "ahoy\n"
    assert node.run("client", "until timeout 20 wget -qO- http://web/ 2>/dev/null; do sleep 1; done") == "ahoy\n"
    from_the_lan = http.client.HTTPConnection(lan.GUEST, 30080, timeout=DEADLINE)
    from_the_lan.request("GET", "/")
    assert from_the_lan.getresponse().read() == b"ahoy\n"
    from_the_lan.close()


def test_a_container_outlives_the_agent(node: Node) -> None:
    node.add("steady", "exec sleep 3600")
    before = node.status("steady", "Running")["containerStatuses"][0]["containerID"], node.guest.wait("pidof sleep")
    node.kill()
    node.start()
    after = node.status("steady", "Running")["containerStatuses"][0]["containerID"], node.guest.sh("pidof sleep")
    assert after == before


def test_a_layer_is_whole_or_absent_after_a_power_cut(node: Node) -> None:
    guest, layers = node.guest, "/var/lib/coracle/images/layers"
    contents = {f"{number:04}": f"{number}\n".encode() * 200 for number in range(400)}
    want = images.digest(b"".join(contents.values())).removeprefix("sha256:")
    done, cut = (
        fixtures.push(name, [guest.target.platform], *(images.entry(f"{name}/{n}", d) for n, d in contents.items()))
        for name in ("done", "cut")
    )
    guest.sh("sync")  # the guest's own files
    guest.sh(f"coracle image pull {done}")
    # The second pull is frozen with part of its layer written, and none of that flushed.
    guest.sh(f"""
        coracle image pull {cut} >/dev/null 2>&1 &
        until [ -n "$(find /var/lib/coracle/images -path '*/cut/0001')" ] || [ ! -e /proc/$!/exe ]; do :; done
        kill -STOP $! || true
    """)
    guest.cut_power()
    guest.power_on()

    assert done.removesuffix(":1") in guest.sh("coracle image ls")
    folders = guest.sh(f"find {layers} -name done -type d -o -name cut -type d").split()
    assert folders, "the finished pull was lost"
    for folder in folders:
        assert guest.sh(f"cat {folder}/* | sha256sum").startswith(want), f"{folder} is damaged"
    node.start()
    assert node.run("done", "cat /done/* | sha256sum", image=done, imagePullPolicy="Never").startswith(want)
    assert node.run("cut", "cat /cut/* | sha256sum", image=cut).startswith(want)
