"""Logs, exec, attach, cp and port-forward, through the real API server and kubectl, and straight to the node."""

import json
import os
import random
import signal
import socket
import struct
import subprocess
import urllib.parse
import urllib.request
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from direct import WebSocket, api_server
from interactive import TRANSPORTS, Terminal, background
from support import BUSYBOX, DEADLINE, Peer, run, wait_for


def test_logs_follow_across_rotations(peer: Peer) -> None:
    peer.start_node()
    script = "echo before; until [ -e /go ]; do sleep 0.1; done; seq 400000"
    peer.run_pod("web", script, restartPolicy="Never")
    with background(peer, "logs", "web", "--follow") as follower:
        follower.expect("before\n")
        peer.kubectl("exec", "web", "--", "touch", "/go", check=False)
        assert follower.process.wait(DEADLINE) == 0
    want = "before\n" + "".join(f"{number}\n" for number in range(1, 400001))
    assert follower.output.read_text() == want
    assert peer.kubectl("logs", "web").stdout == want
    assert peer.kubectl("logs", "web", "--tail=1", "--since=1h").stdout == "400000\n"
    assert peer.kubectl("logs", "web", "--since-time=2200-01-01T00:00:00Z").stdout == ""


def test_exec_with_and_without_a_terminal(peer: Peer) -> None:
    peer.start_node()
    peer.run_pod("web", "exec sleep 1000")
    for env in TRANSPORTS:
        command = ["kubectl", "--namespace", peer.namespace, "exec", "-i", "web", "--"]
        done = run(*command, "sh", "-c", "sort; echo err >&2; exit 23", stdin="b\na\n", check=False, env=env)
        assert (done.returncode, done.stdout, done.stderr.split("\n")[0]) == (23, "a\nb\n", "err"), done
        missing = run(*command, "/no/such", check=False, env=env)
        assert missing.returncode != 0 and "/no/such" in missing.stderr, missing

        terminal = Terminal()
        terminal.resize(31, 97)
        script = "trap 'exit 7' INT; while :; do stty size; sleep 0.2; done"
        with background(peer, "exec", "-it", "web", "--", "sh", "-c", script, stdin=terminal.device, env=env) as shell:
            terminal.expect("31 97")
            terminal.resize(40, 120)
            shell.process.send_signal(signal.SIGWINCH)
            terminal.expect("40 120")
            os.write(terminal.keyboard, b"\x03")
            assert shell.process.wait(DEADLINE) == 7

        with background(peer, "exec", "web", "--", "sh", "-c", "echo pid $$; exec sleep 1000", env=env) as abandoned:
            pid = abandoned.expect(r"pid (\d+)\n")[1]
        gone = f"until [ ! -e /proc/{pid} ]; do sleep 0.1; done"
        peer.kubectl("exec", "web", "--", "timeout", int(DEADLINE), "sh", "-c", gone)


def test_a_command_starts_with_its_terminals_size(peer: Peer) -> None:
    peer.start_node()
    peer.run_pod("web", "exec sleep 1000")

    def is_sized(env: Mapping[str, str]) -> bool:
        terminal = Terminal()
        terminal.resize(31, 97)
        with background(peer, "exec", "-it", "web", "--", "stty", "size", stdin=terminal.device, env=env) as stty:
            stty.process.wait(DEADLINE)
        terminal.expect("\n")
        return "31 97" in terminal.screen

    # The size has a moment to arrive, which a busy machine may miss.
    wait_for("sizes that come before the command", lambda: all(map(is_sized, 3 * TRANSPORTS)))


def test_cp_both_ways(peer: Peer) -> None:
    peer.start_node()
    peer.run_pod("web", "exec sleep 1000")
    original, copy = peer.tmp / "original", peer.tmp / "copy"
    for seed, env in enumerate(TRANSPORTS):
        original.write_bytes(random.Random(seed).randbytes(48 << 20))
        run("kubectl", "cp", original, f"{peer.namespace}/web:/large", env=env)
        run("kubectl", "cp", f"{peer.namespace}/web:/large", copy, env=env)
        assert copy.read_bytes() == original.read_bytes()


def test_a_slow_reader_slows_the_command_and_loses_nothing(peer: Peer) -> None:
    peer.start_node()
    peer.run_pod("web", "exec sleep 1000")
    size = 128 << 20
    script = f"head -c {size} /dev/zero; touch /written"
    command = ["kubectl", "--namespace", peer.namespace, "exec", "web", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.read(1)
        peer.kubectl("exec", "web", "--", "sh", "-c", "sleep 7; test ! -e /written")
        assert len(process.stdout.read()) == size - 1
    assert process.returncode == 0


def test_attach(peer: Peer) -> None:
    peer.start_node()
    main = {"name": "main", "image": BUSYBOX, "stdin": True}
    peer.run_pod("shell", "", containers=[{**main, "command": ["sh"], "tty": True}], restartPolicy="Never")
    for number, env in enumerate(TRANSPORTS):
        terminal = Terminal()
        terminal.resize(30 + number, 90)
        with background(peer, "attach", "-it", "shell", stdin=terminal.device, env=env):
            terminal.expect("command prompt")
            os.write(terminal.keyboard, b"until [ \"$(stty size)\" = '%d 90' ]; do sleep 0.1; done; " % (30 + number))
            os.write(terminal.keyboard, b"visits=$((visits + 1)); echo visit-$visits\r")
            terminal.expect(f"visit-{number + 1}")

    # Without stdinOnce, the end of a client's input is not the end of the container's.
    peer.run_pod("cat", "", containers=[{**main, "command": ["cat"]}], restartPolicy="Never")
    for line in ("one\n", "two\n"):
        peer.kubectl("attach", "-i", "cat", stdin=line)
    wait_for("both lines", lambda: peer.kubectl("logs", "cat").stdout == "one\ntwo\n")


def test_port_forward(peer: Peer) -> None:
    peer.start_node()
    script = (
        "seq 300000 > /large; nc -ll -p 7 -e wc -c & nc -ll -p 8 -e sleep 1000 & exec httpd -f -p '[::1]:8080' -h /"
    )
    peer.run_pod("web", script)
    listening = "until [ $(netstat -ltn | grep -c LISTEN) = 3 ]; do sleep 0.1; done"
    peer.kubectl("exec", "web", "--", "sh", "-c", listening)
    want = "".join(f"{number}\n" for number in range(1, 300001)).encode()

    def fetch(port: str) -> bool:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/large", timeout=DEADLINE) as response:
            return bool(response.read() == want)

    for env in TRANSPORTS:
        with background(peer, "port-forward", "web", ":8080", ":7", ":8", ":9", env=env) as forwarder:
            ports = [forwarder.expect(rf"127.0.0.1:(\d+) -> {port}\n")[1] for port in (8080, 7, 8, 9)]
            web, counter, silent, closed = ports
            with ThreadPoolExecutor(6) as pool:
                assert all(pool.map(fetch, [web] * 12))
            # More than may be open at once, so the node must forget those that have ended.
            for _ in range(300):
                with socket.create_connection(("127.0.0.1", int(counter)), DEADLINE) as connection:
                    connection.sendall(b"half-closed")
                    connection.shutdown(socket.SHUT_WR)
                    assert connection.makefile().read() == "11\n"
            with socket.create_connection(("127.0.0.1", int(silent)), DEADLINE) as connection:
                connection.shutdown(socket.SHUT_WR)
                assert connection.recv(1) == b""
            assert fetch(web)
            with socket.create_connection(("127.0.0.1", int(closed)), DEADLINE):
                forwarder.expect("Connection refused")


def test_websockets_straight_to_the_node(peer: Peer) -> None:
    node = peer.start_node()
    peer.run_pod("web", "echo tunnelled > /index.html; exec httpd -f -p 127.0.0.1:8080 -h /")

    def execute(script: str, protocol: str) -> WebSocket:
        query = urllib.parse.urlencode({"command": ["sh", "-c", script], "input": 1, "output": 1, "error": 1}, True)
        return WebSocket(api_server(), f"/exec/{peer.namespace}/web/main?{query}", protocol)

    stream = execute("wc -c", "v5.channel.k8s.io")
    stream.send(0, bytes(1 << 20))
    stream.send(255, b"\0")
    channels = stream.read_to_end()
    assert (channels[1], json.loads(channels[3])["status"]) == (b"1048576\n", "Success"), channels

    for protocol in ("v4.channel.k8s.io", "v4.base64.channel.k8s.io", "channel.k8s.io", "base64.channel.k8s.io"):
        stream = execute("read line; echo $line; echo err >&2; exit 3", protocol)
        stream.send(0, b"ahoy\n")
        channels = stream.read_to_end()
        assert (channels[1], channels[2]) == (b"ahoy\n", b"err\n"), channels
        if protocol.startswith("v4"):
            assert json.loads(channels[3])["details"]["causes"] == [{"reason": "ExitCode", "message": "3"}]
        else:
            assert channels[3].startswith(b"command terminated with non-zero exit code"), channels

    peer.kubectl("exec", "web", "--", "sh", "-c", "until netstat -ltn | grep -q :8080; do sleep 0.1; done")
    stream = WebSocket(api_server(), f"/portForward/{peer.namespace}/web?port=8080,9", "v4.channel.k8s.io")
    stream.send(0, b"GET / HTTP/1.0\r\n\r\n")
    channels = stream.read_to_end()
    assert channels[0].startswith(struct.pack("<H", 8080) + b"HTTP/1.") and channels[0].endswith(b"tunnelled\n")
    assert channels[3].startswith(struct.pack("<H", 9)) and b"refused" in channels[3], channels
    assert "closing a stream" not in node.log()
