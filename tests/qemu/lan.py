"""The guests' network: a tap in a lab of their own, which has the registries and no route out."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import instance
from host import ROOT, run

HOST, GUEST, TAP = "10.201.0.1", "10.201.0.2", "guest0"
NETDEV = f"tap,id=lan,ifname={TAP},script=no,downscript=no"
REGISTRY, PRIVATE_REGISTRY = f"{HOST}:5000", f"{HOST}:5001"
REGISTRIES_FILE = "mirrors:\n" + "".join(
    f"  {name}: {{endpoint: ['http://{name}']}}\n" for name in (REGISTRY, PRIVATE_REGISTRY)
)
RULES = f"""table ip guest {{
    chain registries {{
        type nat hook prerouting priority dstnat
        ip daddr {HOST} tcp dport {{ 5000, 5001 }} dnat to 127.0.0.1
    }}
}}
"""


@contextlib.contextmanager
def up(control_plane: bool = False) -> Iterator[None]:
    """Moves this process there for a while. Nothing can be downloaded meanwhile."""
    lab = ROOT / "tests/lab/lab"
    if instance.NETNS.exists():
        raise SystemExit(f"the lab {instance.LAB!r} is in use; set LAB to another name")
    with Path("/proc/self/ns/net").open() as outside:
        try:
            run(lab, "up", *([] if control_plane else ["--registry-only"]))
            instance.enter()
            steps = f"tuntap add {TAP} mode tap\naddress add {HOST}/24 dev {TAP}\nlink set {TAP} up\n"
            run("ip", "-batch", "-", stdin=steps.encode())
            Path(f"/proc/sys/net/ipv4/conf/{TAP}/route_localnet").write_text("1")
            run("nft", "-f", "-", stdin=RULES.encode())
            yield
        finally:
            instance.enter_network(Path(f"/proc/self/fd/{outside.fileno()}"))
            run(lab, "down")
