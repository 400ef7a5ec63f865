"""A PC that keeps its system in RAM and its data on a `Disk`, and is cheap to switch on again and again.

Its kernel boots once, and is saved before it has mounted the disk. Each `power_on` starts a new QEMU from there.
"""

import json
import shutil
import socket
import time
from pathlib import Path

import debian
import lan
from disk import Disk
from host import run
from machine import DEADLINE, Machine
from system import HERE, system_for
from targets import Target

TARGET = Target.named("x86_64")
DATA, REPORTS = "/mnt", "/run/reports"
KERNEL_ARGUMENTS = [
    "console=ttyS0 quiet panic=-1",
    # A busy host spoils the kernel's measurement of the TSC, and its clock would then run several times too fast.
    "no_timer_check tsc=unstable clocksource=hpet",
    # These spare the emulator. It translates a program again at each new address, for one.
    "norandmaps mitigations=off init_on_alloc=0 randomize_kstack_offset=0 transparent_hugepage=never",
    "cryptomgr.notests audit=0 lsm=capability nowatchdog",
]
MAC = "52:54:00:12:34:56"
MODULES = "overlay veth bridge br_netfilter nf_tables nft_chain_nat nft_nat nft_masq nft_ct nf_conntrack_netlink"


class Plugged(Machine):
    def __init__(self, folder: Path, programs: dict[str, Path]) -> None:
        super().__init__(folder / "console")
        system, root, self.saved = system_for(TARGET), folder / "root", folder / "saved"
        shutil.copytree(system / "root", root, symlinks=True)
        for name in ("init", "serve"):
            shutil.copy(HERE / "guest" / name, root)
        for name, program in programs.items():
            shutil.copy(program, root / "usr/bin" / name)
        (root / "etc/coracle").mkdir()
        (root / "etc/coracle/registries.yaml").write_text(lan.REGISTRIES_FILE)
        (root / "etc/coracle/manifests").symlink_to(f"{DATA}/manifests")
        (root / "var/lib/coracle").symlink_to(f"{DATA}/state")
        (root / "var/log").symlink_to(f"{DATA}/log")
        (folder / "initramfs").write_bytes(debian.initramfs(root))
        for name in ("manifests", "state", "log", "runs"):
            (folder / "data" / name).mkdir(parents=True)
        eager = "lazy_itable_init=0,lazy_journal_init=0"
        run("mkfs.ext4", "-q", "-b", 4096, "-N", 32768, "-E", eager, "-d", folder / "data", folder / "disk", "2G")
        self.disk, self.monitor, self.boots = Disk(folder / "disk"), folder / "monitor", set[str]()
        options = [
            ("-m", 320),
            ("-serial", f"file:{self.console}"),
            ("-drive", f"file=nbd+unix:///?socket={self.disk.address},format=raw,if=virtio,cache=writeback"),
            ("-netdev", lan.NETDEV),
            ("-device", "virtio-serial-pci"),
            ("-device", "virtserialport,chardev=link"),
            ("-device", f"virtio-net-pci,netdev=lan,romfile=,mac={MAC}"),
            ("-device", "vmgenid"),  # tells the kernel to draw new random numbers
            ("-kernel", system / "kernel"),
            ("-initrd", folder / "initramfs"),
            ("-append", " ".join(KERNEL_ARGUMENTS)),
        ]
        self.command = [*TARGET.qemu_system.split(), "-nodefaults", *(str(word) for pair in options for word in pair)]

    def boot_and_save(self) -> None:
        # An ARP query that began while the guest was off would fail the first connection after it is back.
        run("ip", "neighbour", "replace", lan.GUEST, "lladdr", MAC, "dev", lan.TAP, "nud", "permanent")
        self.launch([*self.command, "-qmp", f"unix:{self.monitor},server=on,wait=off"])
        self.answer()
        self.sh(f"modprobe -a {MODULES}; mkfifo {REPORTS}; sleep 99999 <>{REPORTS} &")
        with socket.socket(socket.AF_UNIX) as monitor:
            monitor.settimeout(DEADLINE)
            monitor.connect(str(self.monitor))
            replies = (reply for reply in map(json.loads, monitor.makefile()) if {"return", "error"} & set(reply))

            def ask(command: str, arguments: dict[str, object]) -> dict[str, object]:
                monitor.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
                reply = next(replies)
                assert "return" in reply, reply
                return dict(reply["return"])

            ask("qmp_capabilities", {})
            ask("migrate-set-parameters", {"max-bandwidth": 1 << 40})
            ask("migrate", {"uri": f"exec:cat >{self.saved}"})
            while (status := ask("query-migrate", {})["status"]) != "completed":
                assert status != "failed", "QEMU cannot save the guest"
                time.sleep(0.1)
        self.cut_power()

    def power_on(self) -> None:
        """The disk is not mounted yet, and the link is down."""
        with self.saved.open("rb") as saved:
            self.launch([*self.command, "-incoming", f"fd:{saved.fileno()}"], files=[saved.fileno()])
        boot = self.sh(f"date -s @{int(time.time())} >/dev/null; read -r id </proc/sys/kernel/random/boot_id; echo $id")
        assert boot not in self.boots, "two boots have the same id, so the guest repeats its random numbers"
        self.boots.add(boot)
