"""Joins a node that has a network namespace of its own to the lab's link. Run as a program, it is that node's relay."""

import asyncio
import contextlib
import socket
import sys
from pathlib import Path

from instance import NETNS, NODE_IP, enter_network, run

# The registries and the API server, which image names and kubeconfigs expect at 127.0.0.1.
RELAYED_PORTS = (5000, 5001, 6443)
ADDRESSES = [f"{NODE_IP.rpartition('.')[0]}.{number}" for number in range(11, 61)]


def plug_in(pid: int, address: str) -> None:
    """Gives the namespace of `pid` an `eth0` on the link between `lab0` and `lab1`."""
    # Unlike a bridge, macvlan passes no frame through the netfilter hooks of the lab's namespace.
    run("ip", "link", "add", "link", "lab1", "name", "eth0", "netns", pid, "type", "macvlan", "mode", "bridge")
    steps = f"link set lo up\naddr add {address}/24 dev eth0\nlink set eth0 up\n"
    run("nsenter", f"--target={pid}", "--net", "ip", "-batch", "-", stdin=steps)


async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(sink):
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()


async def pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(writer):
        far_reader, far_writer = await asyncio.open_connection(*writer.get_extra_info("sockname"))
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


async def relay(network: Path, ready: Path) -> None:
    """Listens in `network`, and connects to the same ports in the lab's namespace."""
    enter_network(network)
    listeners = [socket.create_server(("127.0.0.1", port)) for port in RELAYED_PORTS]
    enter_network(NETNS)
    servers = [await asyncio.start_server(pass_on, sock=listener) for listener in listeners]
    ready.touch()
    await servers[0].serve_forever()


if __name__ == "__main__":
    asyncio.run(relay(Path(sys.argv[1]), Path(sys.argv[2])))
