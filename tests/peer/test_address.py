"""The node's address changes under a running agent, as it does with DHCP."""

from support import NODE_IP, Peer, run, wait_for

NEW_IP = "10.201.0.7"


def test_the_node_and_its_pods_follow(peer: Peer) -> None:
    # The empty flag takes back the address that the lab gives.
    peer.start_node("--node-ip=")
    before = peer.run_pod("app", "echo ahoy; exec sleep 1000")["status"]
    assert before["hostIP"] == NODE_IP

    def reported() -> set[str]:
        addresses = peer.get("node/coracle")["status"]["addresses"]
        internal = {address["address"] for address in addresses if address["type"] == "InternalIP"}
        return internal | {peer.get("pod/app")["status"]["hostIP"]}

    run("ip", "address", "add", f"{NEW_IP}/24", "dev", "lab0")
    try:
        run("ip", "route", "add", "default", "dev", "lab0", "src", NEW_IP)
        wait_for("the new address", lambda: reported() == {NEW_IP})
        assert peer.kubectl("logs", "app").stdout == "ahoy\n"
    finally:
        run("ip", "address", "del", f"{NEW_IP}/24", "dev", "lab0")
    wait_for("the old address", lambda: reported() == {NODE_IP})
    assert peer.get("pod/app")["status"]["containerStatuses"] == before["containerStatuses"]
