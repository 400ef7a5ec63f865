"""--service-proxy against the real API server and EndpointSlice controller."""

from support import Peer, lab, wait_for
from web import EXAMPLES, fetch, in_pod, on_node, service, warnings, web_pod


def test_the_manuals_access_is_needed_and_enough_and_rules_outlast_the_server(peer: Peer) -> None:
    node = peer.start_node("--service-proxy", apart=True)
    peer.apply(service("web", 30080, type="LoadBalancer", externalTrafficPolicy="Local"))
    peer.apply(web_pod("one"))
    peer.kubectl("wait", "pod/one", "--for=condition=Ready", "--timeout=180s")
    wait_for("the refusal to be logged", lambda: "cannot follow endpointslices" in node.log())
    assert "-services" not in on_node(node, "nft", "list", "tables")

    peer.kubectl("apply", "--filename", EXAMPLES / "service-proxy")
    wait_for("the node port", lambda: fetch(node.sandbox.ip, 30080) == "one")
    cluster_ip = peer.get("service/web")["spec"]["clusterIP"]
    assert (
        in_pod(peer, "one", f"wget -qO- {cluster_ip}") == on_node(node, "busybox", "wget", "-qO-", cluster_ip) == "one"
    )
    wait_for("the warning", lambda: "healthCheckNodePort" in warnings(peer, "UnsupportedField"))

    node.stop(keep_pods=True)
    lab("apiserver", "stop")
    node.start("--service-proxy", wait=False)
    wait_for("the new agent", lambda: "Running" in node.coracle("pods").stdout)
    assert fetch(node.sandbox.ip, 30080) == "one"

    node.stop(keep_pods=True)
    node.start(wait=False)
    wait_for("the rules to go with the flag", lambda: fetch(node.sandbox.ip, 30080) == "ConnectionRefusedError")
    assert cluster_ip not in on_node(node, "ip", "route")
