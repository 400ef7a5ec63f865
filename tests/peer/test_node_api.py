"""Who may use the node's HTTPS port, and the figures that it serves."""

import contextlib
import json
import re
import socket
import ssl
import time

from control_plane import certificate
from direct import PORT, Client, api_server, websocket_headers
from support import DEADLINE, NODE_IP, Peer, lab, run, wait_for

SPDY = {"Connection": "Upgrade", "Upgrade": "SPDY/3.1", "X-Stream-Protocol-Version": "v4.channel.k8s.io"}


def every_route(peer: Peer) -> list[tuple[str, str, dict[str, str]]]:
    pod = f"{peer.namespace}/web"
    reads = ["/pods", "/healthz", "/stats/summary", "/metrics", "/metrics/resource", f"/containerLogs/{pod}/main"]
    streams = [
        f"/exec/{pod}/main?command=touch&command=/entered&output=1",
        f"/attach/{pod}/main?output=1",
        f"/portForward/{pod}?port=80",
    ]
    return [
        *((path, "GET", {}) for path in [*reads, "/events", "/unknown"]),
        ("/stop", "POST", {}),
        *((path, "POST", SPDY) for path in streams),
        *((path, "GET", websocket_headers("v4.channel.k8s.io")) for path in streams),
    ]


def account(peer: Peer, name: str, *resources: str) -> Client:
    """A service account that may `get` these resources."""
    peer.kubectl("create", "serviceaccount", name)
    if resources:
        role = f"{peer.namespace}-{name}"
        peer.kubectl("create", "clusterrole", role, "--verb=get", f"--resource={','.join(resources)}")
        subject = f"{peer.namespace}:{name}"
        peer.kubectl("create", "clusterrolebinding", role, f"--clusterrole={role}", f"--serviceaccount={subject}")
    return Client(token=peer.kubectl("create", "token", name).stdout.strip())


def self_signed(peer: Peer, subject: str, *extensions: str) -> tuple[str, str]:
    crt, key = str(peer.tmp / "own.crt"), str(peer.tmp / "own.key")
    command = "openssl req -x509 -config /dev/null -newkey rsa:2048 -nodes -days 2"
    run(*command.split(), "-subj", subject, "-out", crt, "-keyout", key, *(f"-addext={ext}" for ext in extensions))
    return crt, key


def test_strangers_and_other_nodes_are_refused_on_every_route(peer: Peer) -> None:
    peer.start_node()
    peer.run_pod("web", "echo secret; exec sleep 1000")
    other_node = Client(certificate("node-other", "/O=system:nodes/CN=system:node:other"))
    refused = [(Client(), 401), (Client(token="not-a-token"), 401), (other_node, 403), (account(peer, "plain"), 403)]

    # The same names as the lab's own authority and the API server's certificate, under other keys.
    ca, ca_key = self_signed(peer, "/CN=lab-ca", "basicConstraints=critical,CA:TRUE")
    crt, key = peer.tmp / "foreign.crt", peer.tmp / "foreign.key"
    command = "openssl req -x509 -config /dev/null -newkey rsa:2048 -nodes -addext extendedKeyUsage=clientAuth"
    subject = "/O=system:masters/CN=kube-apiserver-kubelet-client"
    run(*command.split(), "-subj", subject, "-CA", ca, "-CAkey", ca_key, "-out", crt, "-keyout", key)

    for path, method, headers in every_route(peer):
        for client, want in refused:
            status, text = client.request(path, method, headers)
            assert status == want and "secret" not in text, (path, client, status, text)
        try:
            answer = Client((crt, key)).request(path, method, headers)
        except (ssl.SSLError, ConnectionError):
            continue
        raise AssertionError(f"{path} gave a foreign certificate {answer}")
    peer.kubectl("exec", "web", "--", "test", "!", "-e", "/entered")
    assert api_server().get(f"/containerLogs/{peer.namespace}/web/main") == "secret\n"
    assert api_server().request("/stop", "POST")[0] == 404


def test_a_token_gets_only_what_its_role_grants(peer: Peer) -> None:
    peer.start_node()
    peer.run_pod("web", "exec sleep 1000")
    grants = [
        (account(peer, "scraper", "nodes/metrics"), ("/metrics",)),
        (account(peer, "watcher", "nodes/stats"), ("/stats",)),
        (account(peer, "reader", "nodes/proxy"), ("/pods", "/healthz", "/containerLogs", "/events", "/unknown")),
    ]
    for client, allowed in grants:
        for path, method, headers in every_route(peer):
            status, text = client.request(path, method, headers)
            want = 403 if not path.startswith(allowed) else 404 if path in ("/events", "/unknown") else 200
            assert status == want, (allowed, path, status, text)

    # Without the API server, recent decisions stand and nothing new is granted.
    scraper, newcomer = grants[0][0], account(peer, "newcomer", "nodes/metrics")
    scraper.get("/metrics")
    lab("apiserver", "stop")
    scraper.get("/metrics")
    assert newcomer.request("/metrics")[0] == 401
    assert Client(certificate("somebody", "/CN=somebody")).request("/metrics")[0] == 500


def test_idle_strangers_neither_stay_nor_keep_others_out(peer: Peer) -> None:
    peer.start_node()
    kept = api_server().connect()

    def is_healthy() -> bool:
        kept.request("GET", "/healthz")
        return kept.getresponse().read() == b"ok"

    assert is_healthy()
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection((NODE_IP, PORT), DEADLINE)) for _ in range(300)]
        assert api_server().get("/healthz") == "ok" and is_healthy()
        assert all(connection.recv(1) == b"" for connection in idle)
    assert api_server().request("/healthz", headers={"Padding": "x" * 70000})[0] == 431


def test_stats_and_metrics(peer: Peer) -> None:
    node = peer.start_node()
    script = "head -c 20000000 /dev/zero > /dev/shm/held; echo held; while :; do usleep 1000; done"
    pod = peer.run_pod("web", script)
    wait_for("the memory to be held", lambda: "held" in peer.kubectl("logs", "web").stdout)

    def get(path: str) -> str:
        return peer.kubectl("get", "--raw", f"/api/v1/nodes/{node.name}/proxy{path}").stdout

    assert get("/healthz") == "ok"
    (listed,) = json.loads(get("/pods"))["items"]
    assert (listed["metadata"]["uid"], listed["status"]["phase"]) == (pod["metadata"]["uid"], "Running")

    wait_for("a CPU rate", lambda: json.loads(get("/stats/summary"))["pods"][0]["cpu"]["usageNanoCores"])
    summary = json.loads(get("/stats/summary"))
    machine, (of_pod,) = summary["node"], summary["pods"]
    (container,) = of_pod["containers"]
    assert of_pod["podRef"] == {"name": "web", "namespace": peer.namespace, "uid": pod["metadata"]["uid"]}
    assert container["startTime"] == pod["status"]["containerStatuses"][0]["state"]["running"]["startedAt"]
    assert 20e6 < container["memory"]["workingSetBytes"] < 40e6 and 20e6 < of_pod["memory"]["workingSetBytes"] < 40e6
    assert machine["nodeName"] == node.name and machine["memory"]["workingSetBytes"] > 40e6
    assert 0 < container["cpu"]["usageCoreNanoSeconds"] < machine["cpu"]["usageCoreNanoSeconds"]
    assert 0 < machine["fs"]["availableBytes"] < machine["fs"]["capacityBytes"]

    heaps = [node.sandbox.metric("coracle_heap_bytes") or 0 for _ in range(200)]
    assert 50_000 < min(heaps[100:]) < min(heaps[:100]) + 50_000 < 20e6, "freed blocks are taken off the count"

    # metrics-server needs each of these series, with a time in milliseconds.
    before = time.time()
    text = get("/metrics/resource")
    samples = {name: (float(value), int(at)) for name, value, at in re.findall(r"(?m)^(\S+) (\S+) (\d+)$", text)}
    labels = f'{{container="main",namespace="{peer.namespace}",pod="web"}}'
    names = ["cpu_usage_seconds_total", "memory_working_set_bytes"]
    series = [f"node_{name}" for name in names] + [f"container_{n}{labels}" for n in [*names, "start_time_seconds"]]
    for name in series:
        value, millis = samples[name]
        assert value > 0 and before - 1 <= millis / 1000 <= time.time(), (name, text)
    assert 20e6 < samples[f"container_memory_working_set_bytes{labels}"][0] < 40e6
    assert "\nresource_scrape_error 0\n" in text
    assert "\nkubelet_running_pods 1\n" in get("/metrics")


def test_the_serving_certificate_is_kept_or_given(peer: Peer) -> None:
    node = peer.start_node()

    def served() -> str:
        try:
            return ssl.get_server_certificate((NODE_IP, PORT), timeout=DEADLINE)
        except ConnectionError:
            return ""

    first = served()
    node.stop()
    node.start()
    assert wait_for("the port", served) == first

    crt, key = self_signed(peer, "/CN=given", "extendedKeyUsage=serverAuth")
    node.stop()
    node.start(f"--tls-cert-file={crt}", f"--tls-private-key-file={key}")
    for _ in ("as given", "once renewed"):
        with open(crt) as file:
            assert wait_for("the port", served) == file.read()
        self_signed(peer, "/CN=renewed", "extendedKeyUsage=serverAuth")
