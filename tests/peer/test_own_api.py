"""A standalone node's API without kubectl: who is let in, where it listens, and clients that ask too much."""

import dataclasses
import http.client
import json
import socket
from pathlib import Path
from typing import Any

from direct import Client, WebSocket, admin, websocket_headers
from support import NODE_IP, Node, Peer, pod_manifest, run, wait_for

REGISTRY_ONLY = True
JSON = {"Content-Type": "application/json"}
MAPS = "/api/v1/namespaces/default/configmaps"
LIMIT = 3 << 20


def admin_of(peer: Peer, node: Node) -> Client:
    """Once the API answers."""

    def attempt() -> Client | None:
        client = admin(node.coracle("kubeconfig").stdout, peer.tmp)
        try:
            return client if client.get("/readyz") == "ok" else None
        except OSError:
            return None

    return wait_for("the API", attempt)


def listening_ports() -> set[int]:
    rows = [row.split() for table in ("tcp", "tcp6") for row in Path(f"/proc/net/{table}").read_text().splitlines()]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}


def every_route(client: Client, namespace: str) -> list[tuple[str, str]]:
    roots = json.loads(client.get("/"))["paths"]
    paths = ["/", "/openapi/v2", "/openapi/v3/api/v1", "/apis/apps", "/healthz/ping", "/no/such", *roots]
    routes = [("GET", path) for path in paths]
    routes.append(("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews"))
    routes.append(("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"))
    methods = {"create": "POST", "update": "PUT", "patch": "PATCH", "delete": "DELETE", "deletecollection": "DELETE"}
    for root in (root for root in roots if root.endswith("/v1")):
        for resource in json.loads(client.get(root))["resources"]:
            plural, _, subresource = resource["name"].partition("/")
            place = f"{root}/namespaces/{namespace}/{plural}" if resource["namespaced"] else f"{root}/{plural}"
            for verb in resource["verbs"]:
                is_named = subresource or verb in ("get", "update", "patch", "delete")
                path = f"{place}/host/{subresource}" if is_named else place
                routes.append((methods.get(verb, "GET"), path + ("?watch=1" if verb == "watch" else "")))
    return routes


def test_every_route_refuses_all_but_the_administrator(peer: Peer) -> None:
    node = peer.start_node()
    client = admin_of(peer, node)
    [main] = pod_manifest("", "exec sleep 1000")["spec"]["containers"]
    main["volumeMounts"] = [{"name": "machine", "mountPath": "/machine", "readOnly": True}]
    volumes = [{"name": "machine", "hostPath": {"path": "/"}}]
    peer.run_pod("host", "", hostNetwork=True, containers=[main], volumes=volumes)
    token = peer.kubectl("exec", "host", "--", "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token").stdout
    assert token

    # The same names as the node's own authority and administrator, under other keys.
    ca, ca_key, crt, key = (peer.tmp / name for name in ("ca.crt", "ca.key", "foreign.crt", "foreign.key"))
    make = "openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -addext"
    run(*make.split(), "basicConstraints=CA:TRUE", "-subj", "/CN=coracle authority", "-out", ca, "-keyout", ca_key)
    signed = ["-CA", ca, "-CAkey", ca_key, "-out", crt, "-keyout", key]
    run(*make.split(), "extendedKeyUsage=clientAuth", "-subj", "/CN=admin/O=system:masters", *signed)

    nobody = dataclasses.replace(client, certificate=None)
    strangers = [nobody, dataclasses.replace(nobody, token=token), dataclasses.replace(nobody, certificate=(crt, key))]
    routes = every_route(client, peer.namespace)
    assert len(routes) > 200
    for method, path in routes:
        headers = websocket_headers("v5.channel.k8s.io") if path.endswith(("exec", "attach", "portforward")) else JSON
        for stranger in strangers:
            status, text = stranger.request(path, method, headers, "{}")
            assert (status, json.loads(text)["reason"]) == (401, "Unauthorized"), (method, path, stranger, text)
    assert nobody.request(MAPS, "POST", {"Content-Length": str(1 << 40)})[0] == 401

    # From inside the pod, with the machine's openssl, since the image has no TLS client.
    script = "chroot /machine openssl s_client -quiet -connect 127.0.0.1:6443"
    for path in ("/healthz", "/api/v1/secrets"):
        request = f"GET {path} HTTP/1.1\r\nAuthorization: Bearer {token}\r\n\r\n"
        answer = peer.kubectl("exec", "-i", "host", "--", *script.split(), stdin=request, check=False)
        assert answer.stdout.startswith("HTTP/1.1 401 "), answer

    assert 10250 not in listening_ports()
    with socket.socket() as outside:
        assert outside.connect_ex((NODE_IP, 6443)) != 0


def test_where_it_listens_and_what_the_kubeconfig_says(peer: Peer) -> None:
    assert "no standalone node" in peer.coracle("kubeconfig", check=False).stderr
    assert not (peer.tmp / "state").exists()
    with socket.create_server(("127.0.0.1", 6443)):
        node = peer.start_node()
        first = node.coracle("kubeconfig").stdout
        assert admin_of(peer, node).address[1] != 6443 and "instead" in node.log()
        node.stop()
        assert peer.coracle("kubeconfig", "--state-dir", node.state).stdout == first
        node.start()
        assert node.coracle("kubeconfig").stdout == first

    node.stop()
    node.start("--api-listen=0.0.0.0")
    client = admin(first, peer.tmp)
    assert admin_of(peer, node).address == (NODE_IP, 6443)
    # An address that the machine did not have when the agent started.
    run("ip", "address", "add", "192.0.2.7/32", "dev", "lo")
    try:
        for host in (NODE_IP, "192.0.2.7", "localhost"):
            assert dataclasses.replace(client, address=(host, 6443)).get("/livez") == "ok"
        (peer.tmp / "config").write_text(node.coracle("kubeconfig", "--server=https://192.0.2.7:6443").stdout)
        assert node.name in run("kubectl", "--kubeconfig", peer.tmp / "config", "get", "nodes").stdout
    finally:
        run("ip", "address", "del", "192.0.2.7/32", "dev", "lo")
    assert "expected a URL" in node.coracle("kubeconfig", "--server=board", check=False).stderr

    node.stop()
    (node.state / "pki/api.pem").write_text("damage")
    assert "Restart the agent" in peer.coracle("kubeconfig", "--state-dir", node.state, check=False).stderr
    node.start("--api-listen=127.0.0.1:7443")
    assert "is damaged" in node.log() and admin_of(peer, node).address == ("127.0.0.1", 7443)
    assert dataclasses.replace(client, address=("127.0.0.1", 7443), authority=None).request("/livez")[0] == 401
    authority = peer.kubectl("config", "view", "--raw", "-o=jsonpath={..certificate-authority-data}").stdout
    published = ["get", "configmap/kube-root-ca.crt", "-o=jsonpath={.data.ca\\.crt}"]
    wait_for(
        "the new authority", lambda: peer.kubectl(*published).stdout == run("base64", "-d", stdin=authority).stdout
    )

    node.stop()
    node.start("--api-listen=off", wait=False)
    wait_for("the API to be off", lambda: "is off" in node.coracle("kubeconfig", check=False).stderr)
    assert not listening_ports() & {6443, 7443}


def test_bodies_in_every_form_and_size(peer: Peer) -> None:
    client = admin_of(peer, peer.start_node())
    connection = client.connect()
    wire = connection.sock

    def post(body: Any, query: str = "", **headers: str) -> tuple[http.client.HTTPResponse, Any]:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("POST", MAPS + query, body, {**JSON, **named})
        response = connection.getresponse()
        return response, json.load(response)

    assert post("metadata: {name: yaml}\ndata: {a: b}", Content_Type="application/yaml")[1]["data"] == {"a": "b"}
    assert post(iter([b'{"metadata": {"na', b'me": "chunked"}}']))[0].status == 201
    repeated = '{"metadata": {"name": "twice"}, "data": {"a": "1", "a": "2"}, "odd\\r\\nX: y": 1}'
    assert 'duplicate field "data.a"' in post(repeated, "?fieldValidation=Strict")[1]["message"]
    response, created = post(repeated, "?dryRun=All")
    assert created["data"] == {"a": "2"} and len(response.headers.get_all("Warning", [])) == 2
    assert not response.getheader("X") and client.request(f"{MAPS}/twice")[0] == 404
    assert not post(repeated, "?fieldValidation=Ignore")[0].getheader("Warning")

    laughs = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
    for body, media, want in [
        ("", "application/json", 400),
        ("[" * LIMIT, "application/json", 400),
        ('{"a":' * 101 + "1" + "}" * 101, "application/json", 400),
        ('{"a":[' + "0," * 1_000_000 + "0]}", "application/json", 400),
        ("a: " + "[" * 100_000, "application/yaml", 400),
        (laughs, "application/yaml", 400),
        (b"k8s\0" + b"\xff" * 999, "application/vnd.kubernetes.protobuf", 400),
        (b'{"a": "\xff"}', "application/json", 400),
        ('{"metadata": []}', "application/json", 400),
        (json.dumps({"metadata": {"name": "large"}, "data": {"a": "x" * (2 << 20)}}), "application/json", 422),
        ("{}", "text/plain", 415),
    ]:
        response, status = post(body, Content_Type=media)
        assert (response.status, status["code"], status["kind"]) == (want, want, "Status"), (body[:40], status)
    assert post("{}", "?dryRun=yes")[0].status == post("{}", "?fieldValidation=yes")[0].status == 422
    assert connection.sock is wire

    head = f"POST {MAPS} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n".encode()
    body = b'{"metadata": {"name": "expected"}}'
    with wire.makefile("rb") as answers:
        wire.sendall(head % len(body))
        assert answers.readline() + answers.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        wire.sendall(body)
        assert answers.readline().startswith(b"HTTP/1.1 201 ")
    for start in (head % (LIMIT + 1), f"POST {MAPS} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n300001\r\n".encode()):
        with client.connect().sock as wire:
            wire.sendall(start)
            assert wire.recv(13) == b"HTTP/1.1 413 "
    assert client.request(MAPS, "POST", JSON, " " * (LIMIT + 1))[0] == 413
    assert client.request(f"{MAPS}?labelSelector={'a' * 70_000}")[0] == 431
    names = [item["metadata"]["name"] for item in json.loads(client.get(MAPS))["items"]]
    assert [name for name in names if name != "kube-root-ca.crt"] == ["chunked", "expected", "twice", "yaml"]


def watch(client: Client, query: str, accept: str = "application/json") -> http.client.HTTPResponse:
    connection = client.connect()
    connection.request("GET", f"{MAPS}?watch=1&labelSelector=seen&{query}", headers={"Accept": accept})
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response


def test_watches(peer: Peer) -> None:
    node = peer.start_node()
    client = admin_of(peer, node)

    def create(name: str) -> str:
        made = client.send("POST", MAPS, {"metadata": {"name": name, "labels": {"seen": ""}}, "data": {"a": "b"}})
        return str(made["metadata"]["resourceVersion"])

    first = create("one")
    streaming = watch(client, "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true")
    added, synced = json.loads(streaming.readline()), json.loads(streaming.readline())
    assert (added["type"], synced["type"]) == ("ADDED", "BOOKMARK")
    assert synced["object"]["metadata"]["annotations"] == {"k8s.io/initial-events-end": "true"}
    second = create("two")
    assert json.loads(streaming.readline())["object"]["metadata"]["name"] == "two"

    replay = watch(client, f"resourceVersion={first}&timeoutSeconds=3&allowWatchBookmarks=true")
    bare = watch(client, "", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1")
    assert set(json.loads(bare.readline())["object"]) == {"kind", "apiVersion", "metadata"}
    *events, last = map(json.loads, replay)
    assert [event["object"]["metadata"]["name"] for event in events] == ["two"]
    assert last["type"] == "BOOKMARK" and int(last["object"]["metadata"]["resourceVersion"]) >= int(second)
    for query, want in [("watch=1&sendInitialEvents=true", 422), ("watch=1&resourceVersion=x", 400), ("limit=x", 400)]:
        assert client.request(f"{MAPS}?{query}")[0] == want, query

    node.stop(keep_pods=True)
    node.start()
    [expired] = map(json.loads, watch(client, f"resourceVersion={first}"))
    assert (expired["type"], expired["object"]["code"]) == ("ERROR", 410)


def test_a_watcher_that_stops_reading_is_dropped(peer: Peer) -> None:
    client = admin_of(peer, peer.start_node())
    client.send("POST", MAPS, {"metadata": {"name": "big", "labels": {"seen": ""}}, "data": {"a": "x" * 900_000}})
    connection = client.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.sock.sendall(f"GET {MAPS}?watch=1 HTTP/1.1\r\n\r\n".encode())
    port, healthy = connection.sock.getsockname()[1], watch(client, "")
    healthy.readline()

    def is_served() -> bool:
        rows = [row.split() for row in Path("/proc/net/tcp").read_text().splitlines()]
        return any(row[2].endswith(f":{port:04X}") and row[3] == "01" for row in rows)

    for turn in range(1000):
        if not is_served():
            break
        client.send("PATCH", f"{MAPS}/big", {"data": {"turn": str(turn)}})
        assert json.loads(healthy.readline())["object"]["data"]["turn"] == str(turn)
    assert turn > 0 and not is_served()


def test_the_proxy_and_plain_websockets(peer: Peer) -> None:
    client = admin_of(peer, peer.start_node())
    # Answers with the head that it was sent, and would keep the connection.
    echo = (
        'while read -r line && [ ${#line} -gt 1 ]; do head="$head$line"; done; '
        r"printf 'HTTP/1.1 302 Found\r\nLocation: /there\r\nContent-Length: %d\r\n\r\n%s' "
        '${#head} "$head"; cat >> /more'
    )
    [main] = pod_manifest("", 'exec nc -ll -p 80 -e sh -c "$ECHO"')["spec"]["containers"]
    peer.run_pod("echo", "", containers=[{**main, "env": [{"name": "ECHO", "value": echo}]}])
    peer.kubectl("exec", "echo", "--", "sh", "-c", "until netstat -ltn | grep -q :80; do sleep 0.1; done")
    pod = f"/api/v1/namespaces/{peer.namespace}/pods/echo"

    connection = client.connect()
    wire = connection.sock
    wire.sendall(f"DELETE {pod}/proxy/a%2Fb/?c=d HTTP/1.1\r\nAuthorization: Bearer x\r\nX-Own: kept\r\n\r\n".encode())
    response = http.client.HTTPResponse(wire)
    response.begin()
    seen = response.read().decode()
    assert (response.status, response.getheader("Location"), response.will_close) == (302, f"{pod}/proxy/there", True)
    assert seen.startswith("DELETE /a%2Fb/?c=d HTTP/1.1") and "X-Own: kept" in seen and "Bearer" not in seen, seen
    wire.sendall(b"GET /api/v1/secrets HTTP/1.1\r\n\r\n")
    wire.close()
    peer.kubectl("exec", "echo", "--", "sh", "-c", "while pidof cat; do sleep 0.1; done; test ! -s /more")

    channels = WebSocket(client, f"{pod}/exec?command=hostname&stdout=True", "v4.channel.k8s.io").read_to_end()
    assert (channels[1], json.loads(channels[3])["status"]) == (b"echo\n", "Success"), channels
    closed = WebSocket(client, f"{pod}/portforward?ports=9", "v4.channel.k8s.io").read_to_end()
    assert b"refused" in closed[1], closed
