"""A flashed card in an emulated board, and the router that it may be plugged into."""

import contextlib
import json
import re
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import images
import lan
from host import run
from machine import Machine
from system import HERE
from targets import Board

MIB = 1 << 20
CARD_BYTES = 4 << 30
OVMF = "/usr/share/OVMF/OVMF_CODE.fd"
NTP_EPOCH = -2208988800


class Card(Machine):
    """Files go on and off the FAT partition as they would with a laptop, while the board is off."""

    def __init__(self, board: Board, image: Path, folder: Path) -> None:
        super().__init__(folder / "console")
        self.board, self.folder, self.disk = board, folder, folder / "card"
        run("cp", "--sparse=always", image, self.disk)
        with self.disk.open("r+b") as disk:
            disk.truncate(CARD_BYTES)
        self.fat = f"{self.disk}@@{self.partition(1)[0]}"

    def partition(self, number: int) -> tuple[int, int]:
        """Its start and size in bytes."""
        with self.disk.open("rb") as disk:
            start, size = struct.unpack_from("<II", disk.read(512), 438 + 16 * number)
        return start * 512, size * 512

    def put(self, name: str, content: bytes) -> None:
        run("mcopy", "-o", "-i", self.fat, "-", f"::{name}", stdin=content)

    def get(self, name: str) -> bytes:
        return run("mcopy", "-i", self.fat, f"::{name}", "-")

    def remove(self, name: str) -> None:
        run("mdel", "-i", self.fat, f"::{name}")

    def fat_checksum(self) -> bytes:
        start, size = self.partition(1)
        return run("sh", "-c", f"dd if={self.disk} bs=1M skip={start // MIB} count={size // MIB} status=none | cksum")

    def pi_options(self) -> list[str]:
        """QEMU runs no Pi firmware, so this does what a Pi 3 B's would do with config.txt."""
        named, applies = {}, True
        for line in self.get("config.txt").decode().splitlines():
            if line.startswith("["):
                applies = line in ("[all]", "[pi3]")
            elif applies and (found := re.match(r"(\w+)[= ](\S+)", line)):
                named[found[1]] = found[2]
        options = ["qemu-system-aarch64", "-machine", "raspi3b", "-append", self.get(named["cmdline"]).decode().strip()]
        for flag, key in (("-kernel", "kernel"), ("-initrd", "initramfs"), ("-dtb", "device_tree")):
            (self.folder / key).write_bytes(self.get(named[key]))
            options += [flag, str(self.folder / key)]
        # The second serial port is the one on the board's header.
        return [*options, "-drive", f"file={self.disk},format=raw,if=sd,cache=unsafe", "-serial", "null"]

    def pc_options(self, uefi: bool) -> list[str]:
        options = [*self.board.target.qemu_system.split(), "-m", "512", "-rtc", "base=2001-01-01"]
        options += ["-drive", f"file={self.disk},format=raw,cache=unsafe", "-device", "i6300esb"]
        return options + (["-drive", f"file={OVMF},format=raw,if=pflash,readonly=on"] if uefi else [])

    def power_on(self, plugged_in: bool = False, uefi: bool = False) -> None:
        is_pi = self.board.loader == "pi-firmware"
        command = self.pi_options() if is_pi else self.pc_options(uefi)
        adapter = "usb-net,netdev=lan" if is_pi else "e1000,netdev=lan,romfile="
        command += ["-netdev", lan.NETDEV, "-device", adapter] if plugged_in else ["-nic", "none"]
        self.launch([*command, "-serial", "chardev:link"], f",logfile={self.console}")

    def said(self) -> str:
        return self.console.read_text(errors="replace")

    def take_console(self) -> None:
        """Types `guest/serve` at the shell that `console=on` gives, so that `sh` and `wait` work."""
        self.read_until(r"built-in shell")
        lines = [line for line in (HERE / "guest/serve").read_text().splitlines() if not line.startswith("#")]
        self.link.sendall("\n".join(["dmesg -n 1; stty -echo; cat >/run/serve <<'END'", *lines, "END\n"]).encode())
        self.link.sendall(b"exec sh /run/serve\n")
        self.answer()

    def wait_until_off(self) -> None:
        self.lines.read()
        self.cut_power()


def archive(name: str, architecture: str, layer: bytes) -> bytes:
    """An image as `docker save` writes it."""
    config = {
        "architecture": architecture,
        "os": "linux",
        "config": {"Env": [images.PATH]},
        "rootfs": {"type": "layers", "diff_ids": [images.digest(layer)]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    documents = {"config.json": config, "manifest.json": manifest}
    return images.layer(
        images.entry("layer.tar", layer),
        *(images.entry(path, json.dumps(doc).encode()) for path, doc in documents.items()),
    )


def tell_time(server: socket.socket, ahead: float) -> None:
    while (received := server.recvfrom(512))[0]:
        request, client = received
        stamp = struct.pack(">Q", int((time.time() + ahead - NTP_EPOCH) * 2**32))
        # No leap second, version 4, a server, stratum 1.
        server.sendto(b"\x24\x01\x06\xec" + bytes(8) + b"LOCL" + stamp + request[40:48] + stamp + stamp, client)


@contextlib.contextmanager
def router(folder: Path, clock_ahead: float) -> Iterator[None]:
    """DHCP, which names this end of the LAN as the router, the resolver and the time server; and SNTP."""
    settings = [f"interface {lan.TAP}", f"start {lan.GUEST}", f"end {lan.GUEST}", f"lease_file {folder}/leases"]
    settings += ["max_leases 1", f"pidfile {folder}/udhcpd.pid", "option subnet 255.255.255.0"]
    settings += [f"option {name} {lan.HOST}" for name in ("router", "dns", "ntpsrv")]
    (folder / "udhcpd.conf").write_text("\n".join(settings) + "\n")
    (folder / "leases").touch()
    with (
        socket.socket(type=socket.SOCK_DGRAM) as clock,
        subprocess.Popen(["busybox", "udhcpd", "-f", folder / "udhcpd.conf"], stderr=subprocess.DEVNULL) as dhcp,
    ):
        clock.bind((lan.HOST, 123))
        server = threading.Thread(target=tell_time, args=(clock, clock_ahead))
        server.start()
        try:
            yield
        finally:
            dhcp.kill()
            clock.sendto(b"", (lan.HOST, 123))
            server.join()
