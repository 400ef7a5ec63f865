"""A standalone node's Services and DNS, with Mosquitto, dig, dnsmasq, nft and iptables."""

import json
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import images
from support import DEADLINE, NODE_IP, Peer, run, wait_for
from web import EXAMPLES, fetch, in_pod, on_node, service, warnings, web_pod, web_server

REGISTRY_ONLY = True
LAN_HOST = NODE_IP
BRIDGE = "10.244.0.1"
IDLE = "exec sleep 1000"


def test_the_mqtt_example(peer: Peer) -> None:
    images.push_programs("library/eclipse-mosquitto", "2", "/usr/sbin/mosquitto", "/usr/bin/mosquitto_pub")
    registries = peer.tmp / "registries.yaml"
    registries.write_text(json.dumps({"mirrors": {"docker.io": {"endpoint": [f"http://{images.REGISTRY}"]}}}))
    node = peer.start_node("--registries", registries, apart=True)
    (node.manifests / "mqtt.yaml").write_text((EXAMPLES / "mqtt/mqtt.yaml").read_text())
    broker = ("-h", node.sandbox.ip, "-p", 31883)

    def receive(topic: str) -> str:
        return wait_for(topic, lambda: run("mosquitto_sub", *broker, "-t", topic, "-C", 1, "-W", 10).stdout)

    assert float(receive("home/board/load")) >= 0
    sensor = ("kubectl", "exec", "deployment/sensor", "--", "mosquitto_pub", "-q", 1, "-r", "-t", "home/door")
    run(*sensor, "-h", "mqtt.default.svc.cluster.local", "-m", "shut")
    run("kubectl", "rollout", "restart", "deployment/mqtt")
    run("kubectl", "rollout", "status", "deployment/mqtt", f"--timeout={DEADLINE}s")
    assert receive("home/door") == "shut\n"

    config = peer.tmp / "lan.conf"
    config.write_text(f"listener 1884 {LAN_HOST}\nallow_anonymous true\n")
    with subprocess.Popen(["mosquitto", "-c", config], stderr=subprocess.DEVNULL) as on_lan:
        try:
            wait_for("the LAN host", lambda: run(*sensor, "-h", LAN_HOST, "-p", 1884, "-m", "open"))
            assert run("mosquitto_sub", "-h", LAN_HOST, "-p", 1884, "-t", "home/door", "-C", 1).stdout == "open\n"
        finally:
            on_lan.kill()


def test_a_rolling_update_and_an_agents_restart_fail_no_connection(peer: Peer) -> None:
    node = peer.start_node(apart=True)

    def roll_out(word: str) -> None:
        template = {"metadata": {"labels": {"app": "web"}}, "spec": web_server(word)}
        spec = {"replicas": 2, "selector": {"matchLabels": {"app": "web"}}, "template": template}
        peer.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec})
        peer.kubectl("rollout", "status", "deployment/web", f"--timeout={DEADLINE}s")
        wait_for("the old pods to go", lambda: len(peer.get("pods", "--selector=app=web")["items"]) == 2)
        wait_for(f"{word} to answer", lambda: fetch(node.sandbox.ip, 30080) == word)

    peer.apply(service("web", 30080))
    roll_out("old")
    peer.run_pod("client", "while :; do wget -qO- $WEB_SERVICE_HOST; echo; usleep 10000; done")
    done = threading.Event()

    def from_lan() -> Counter[str]:
        seen: Counter[str] = Counter()
        while not done.wait(0.005):
            seen[fetch(node.sandbox.ip, 30080)] += 1
        return seen

    wait_for("the client", lambda: peer.kubectl("logs", "client").stdout)
    with ThreadPoolExecutor() as pool:
        lan = pool.submit(from_lan)
        try:
            wait_for("the LAN client", lan.running)
            roll_out("new")
            node.stop(keep_pods=True)
            node.start()
            wait_for("DNS", lambda: in_pod(peer, "client", "wget -qO- web") == "new")
        finally:
            done.set()
    assert set(lan.result()) == {"old", "new"}, lan.result()
    in_client = Counter(peer.kubectl("logs", "client").stdout.splitlines())
    assert set(in_client) == {"old", "new"}, in_client


def test_readiness_balancers_static_pods_and_the_users_own_slices(peer: Peer) -> None:
    node = peer.start_node(apart=True)
    ip = node.sandbox.ip
    assert not on_node(node, "nft", "list", "ruleset") and " lo " not in on_node(node, "ip", "route")

    peer.apply(service("web", 30080, type="LoadBalancer", sessionAffinity="ClientIP"))
    balancer = {"ingress": [{"ip": ip, "ipMode": "VIP"}]}
    wait_for("the status", lambda: peer.get("service/web")["status"]["loadBalancer"] == balancer)
    assert fetch(ip, 80) == "ConnectionRefusedError"
    static = web_pod("static")
    static["metadata"]["namespace"] = peer.namespace
    (node.manifests / "static.json").write_text(json.dumps(static))
    wait_for("the static pod", lambda: fetch(ip, 80) == "static")
    assert on_node(node, "busybox", "wget", "-qO-", "127.0.0.1:30080") == "static"
    peer.apply(service("rival", type="LoadBalancer"))
    wait_for("the clash", lambda: "/web has one of these ports" in warnings(peer, "SyncLoadBalancerFailed"))

    target = peer.get(f"pod/static-{node.name}")["status"]["podIP"]
    peer.apply(service("manual", 30081, selector=None))
    peer.apply(
        {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": "mine", "labels": {"kubernetes.io/service-name": "manual"}},
            "addressType": "IPv4",
            "ports": [{"name": "http", "port": 8080}],
            "endpoints": [{"addresses": [target]}],
        }
    )
    wait_for("the user's slice", lambda: fetch(ip, 30081) == "static")
    in_pod(peer, f"static-{node.name}", "rm /tmp/index.html")
    wait_for("the pod to be unready", lambda: fetch(ip, 80) == "ConnectionRefusedError")
    assert "404" in fetch(ip, 30081)

    node.coracle("reset")
    assert not on_node(node, "nft", "list", "ruleset") and " lo " not in on_node(node, "ip", "route")


def test_dns(peer: Peer) -> None:
    resolv_conf = peer.tmp / "resolv.conf"
    node = peer.start_node("--resolv-conf", resolv_conf, apart=True)
    zone = f"{peer.namespace}.svc.cluster.local"
    peer.apply(service("web"))
    peer.apply(service("crew", clusterIP="None"))
    peer.apply(service("alias", type="ExternalName", externalName="nas.example", selector=None))
    peer.apply(web_pod("one", hostname="first", subdomain="crew"))
    peer.run_pod("host", IDLE, hostNetwork=True, dnsPolicy="ClusterFirstWithHostNet")
    wait_for("the hostNetwork client", lambda: in_pod(peer, "host", "wget -qO- web") == "one")
    web, one = peer.get("service/web")["spec"]["clusterIP"], peer.get("pod/one")["status"]["podIP"]

    def dig(question: str) -> str:
        return on_node(node, "dig", f"@{BRIDGE}", "+tries=1", "+time=60", *question.split()).strip()

    wait_for("the headless name", lambda: dig(f"+short crew.{zone}") == one)
    for transport in ("+notcp", "+tcp"):
        for question, answer in {
            f"WEB.{zone}": web,
            f"first.crew.{zone}": one,
            f"{one.replace('.', '-')}.{peer.namespace}.pod.cluster.local": one,
            f"SRV _http._tcp.web.{zone}": f"0 100 80 web.{zone}.",
            f"SRV _http._tcp.crew.{zone}": f"0 100 8080 first.crew.{zone}.",
            f"-x {web}": f"web.{zone}.",
            f"CNAME alias.{zone}": "nas.example.",
            "TXT dns-version.cluster.local": '"1.1.0"',
        }.items():
            assert dig(f"+short {transport} {question}") == answer, question
    assert "NXDOMAIN" in dig(f"none.{zone}") and "NOERROR" in dig(f"AAAA web.{zone}")
    assert "SERVFAIL" in dig("nas.example"), "the machine has no resolver yet"

    # A resolver of the machine's on every address, as Pi-hole is, and a pod with that host port as well.
    many = [f"--host-record=many.example,192.0.2.{host}" for host in range(1, 101)]
    options = ["--keep-in-foreground", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--pid-file="]
    dnsmasq = node.sandbox.inside(
        "dnsmasq", *options, "--local=/example/", "--host-record=nas.example,192.0.2.7", *many
    )
    with subprocess.Popen(dnsmasq) as resolver:
        try:
            resolv_conf.write_text("nameserver 192.0.2.53\nnameserver 127.0.0.1\n")
            wait_for("the machine's resolver", lambda: dig("+short nas.example") == "192.0.2.7")
            assert dig(f"+short alias.{zone}").split() == ["nas.example.", "192.0.2.7"]
            assert " tc " in dig("+ignore +noedns many.example") and len(dig("+short many.example").split()) == 100
            assert "NXDOMAIN" in dig("none.example")
            assert "192.0.2.7" in in_pod(peer, "one", "nslookup -type=a nas.example")
        finally:
            resolver.kill()
    squatter = web_pod("squatter")
    squatter["metadata"]["labels"] = {}
    squatter["spec"]["containers"][0]["ports"] += [{"containerPort": 53, "hostPort": 53, "protocol": "UDP"}]
    peer.apply(squatter)
    peer.kubectl("wait", "pod/squatter", "--for=condition=Ready", f"--timeout={DEADLINE}s")
    assert in_pod(peer, "squatter", "wget -qO- first.crew:8080") == "one"

    run("ip", "route", "add", BRIDGE, "via", node.sandbox.ip)
    port = next(word for word in on_node(node, "ss", "-Hlnu").split() if word.startswith(f"{BRIDGE}:")).split(":")[1]
    for asked in ("53", port):
        for transport in ("+notcp", "+tcp"):
            from_lan = run(
                "dig", f"@{BRIDGE}", "-p", asked, transport, "+tries=1", "+time=1", f"web.{zone}", check=False
            )
            assert from_lan.returncode and web not in from_lan.stdout
    run("ip", "route", "del", BRIDGE)


FIREWALL = """flush ruleset
table inet fire {
    chain in {
        type filter hook input priority 0
        iif lo accept; ct state established accept; tcp dport 6443 accept; reject
    }
    chain through { type filter hook forward priority 0; policy drop; }
}
"""


def test_a_firewall_is_named_its_remedy_works_and_its_reload_is_survived(peer: Peer) -> None:
    node = peer.start_node(apart=True)
    on_node(node, "nft", "--file", "-", stdin=FIREWALL)
    on_node(node, "sh", "-ec", "iptables -N DOCKER-USER; iptables -A FORWARD -j DOCKER-USER; iptables -P FORWARD DROP")
    peer.apply(service("web", 30080, sessionAffinity="ClientIP"))
    peer.apply(web_pod("one"))
    wait_for("three obstacles", lambda: warnings(peer, "FirewallInTheWay").splitlines()[2])
    advice = warnings(peer, "FirewallInTheWay")
    assert fetch(node.sandbox.ip, 30080, 1) != "one"
    remedies = [part for part in advice.split("`")[1::2] if part.startswith(("nft ", "iptables "))]
    assert len(remedies) == 5 and "DOCKER-USER" in advice, advice
    on_node(node, "sh", "-ec", "\n".join(remedies))
    wait_for("the node port", lambda: fetch(node.sandbox.ip, 30080, 1) == "one")
    assert in_pod(peer, "one", "wget -qO- web") == "one"

    saved = on_node(node, "nft", "list", "ruleset")
    node.stop(keep_pods=True)
    logged = len(node.log())
    node.start()
    # The saved copy of the table leads to the last agent's DNS port.
    for reload in ("flush ruleset\n" + saved, "flush ruleset"):
        wait_for("the rules", lambda: in_pod(peer, "one", "timeout 3 wget -qO- web") == "one")
        on_node(node, "nft", "--file", "-", stdin=reload)
    wait_for("both tables", lambda: on_node(node, "nft", "list", "tables").count("coracle-") == 2)
    wait_for("the node port", lambda: fetch(node.sandbox.ip, 30080, 1) == "one")
    assert "FirewallInTheWay" not in node.log()[logged:]


def test_pods_start_and_resolve_names_while_the_kernel_refuses_the_rules(peer: Peer) -> None:
    node = peer.start_node(apart=True)
    peer.apply(service("web"))
    table = wait_for("the table", lambda: on_node(node, "nft", "list", "tables").strip())
    node.stop(keep_pods=True)
    # Only its owner may change such a table, and it goes when its owner does.
    with subprocess.Popen(node.sandbox.inside("nft", "-i"), stdin=subprocess.PIPE, bufsize=0) as owner:
        assert owner.stdin
        owner.stdin.write(f"delete {table}\nadd {table} {{ flags owner; }}\n".encode())
        wait_for("the owner", lambda: "flags owner" in on_node(node, "nft", "list", "ruleset"))
        node.start()
        peer.apply(service("crew", clusterIP="None"))
        peer.apply(web_pod("one"))
        wait_for("DNS", lambda: in_pod(peer, "one", "wget -qO- crew:8080") == "one")
        wait_for("the warning", lambda: "cannot route Services" in warnings(peer, "FailedServiceRules"))
    peer.apply(service("later"))
    wait_for("the rules", lambda: in_pod(peer, "one", "timeout 3 wget -qO- later") == "one")
    wait_for("port 53 to be free", lambda: f"{BRIDGE}:53 " not in on_node(node, "ss", "-Hlntu"))
