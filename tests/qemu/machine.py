"""An emulated machine whose power can be cut, and the shell in it."""

import base64
import contextlib
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import debian
import lan
from host import run
from system import HERE, system_for
from targets import Target

DEADLINE = 300.0  # for each wait: the processor is emulated, and the host may be busy


class Machine:
    """One QEMU at a time. Its character device `link` leads to a shell that runs `guest/serve`."""

    def __init__(self, console: Path) -> None:
        self.console = console
        self.qemu: subprocess.Popen[bytes] | None = None

    def launch(self, command: list[str], link_options: str = "", files: Sequence[int] = ()) -> None:
        assert not self.qemu, "the machine is on already"
        self.link, theirs = socket.socketpair()
        self.link.settimeout(DEADLINE)
        self.lines = self.link.makefile("rb")
        link = f"socket,id=link,fd={theirs.fileno()}{link_options}"
        with theirs:
            self.qemu = subprocess.Popen(
                [*command, "-display", "none", "-no-reboot", "-chardev", link],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *files],
            )

    def cut_power(self) -> None:
        """Loses all that the guest has not yet sent to its disk. What it has sent stays, flushed or not."""
        if self.qemu:
            self.qemu.kill()
            self.qemu.wait()
            self.lines.close()
            self.link.close()
        self.qemu = None

    @contextlib.contextmanager
    def supervised(self) -> Iterator[None]:
        """Ends QEMU whatever happens, and adds the console to an error."""
        try:
            yield
        except Exception as error:
            text = self.console.read_text(errors="replace") if self.console.exists() else ""
            error.add_note(f"--- the console ---\n{text[-20000:]}")
            raise
        finally:
            self.cut_power()

    def read_until(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + 3 * DEADLINE  # it may be a whole boot away
        for line in self.lines:
            if found := re.search(pattern, line.decode(errors="replace")):
                return found
            assert time.monotonic() < deadline, f"the guest has not said {pattern!r}"
        raise AssertionError(f"the guest stopped before it said {pattern!r}")

    def answer(self) -> tuple[int, str]:
        # Only base64 may follow, since a console can echo the text of `serve` itself.
        code, output = self.read_until(r"@@ (\d+) ([\w+/=]*)\r?\n").groups()
        return int(code), base64.b64decode(output).decode(errors="replace")

    def attempt(self, script: str) -> tuple[int, str]:
        """Runs a script with `sh -e`, and returns its exit code and both its outputs."""
        self.link.sendall(base64.b64encode(script.encode()) + b"\n")
        return self.answer()

    def sh(self, script: str) -> str:
        code, output = self.attempt(script)
        assert code == 0, f"`{script}` ended with {code}:\n{output}"
        return output

    def wait(self, script: str, holds: Callable[[str], bool] = lambda _: True) -> str:
        """Repeats a script until it succeeds with an output that `holds`."""
        deadline = time.monotonic() + DEADLINE
        while True:
            code, output = self.attempt(script)
            if code == 0 and holds(output):
                return output
            assert time.monotonic() < deadline, f"gave up waiting on `{script}`, which ends with {code}:\n{output}"
            time.sleep(0.5)

    def write(self, path: str, text: str) -> None:
        """Puts a file in place whole."""
        encoded = base64.b64encode(text.encode()).decode()
        self.sh(f"mkdir -p $(dirname {path}); echo {encoded} | base64 -d >/tmp/draft; mv /tmp/draft {path}")


class Guest(Machine):
    """A target's test system, with one link to the LAN. Its disk lasts across `cut_power` and `power_on`."""

    def __init__(
        self,
        target: Target,
        binary: Path,
        folder: Path,
        memory_mib: int = 0,
        kernel_arguments: str = "",
        root_in_initramfs: bool = False,
    ) -> None:
        super().__init__(folder / "console")
        self.target, self.disk, self.adapter = target, folder / "disk", folder / "adapter"
        system, root = system_for(target), folder / "root"
        shutil.copytree(system / "root", root, symlinks=True)
        for name in ("init", "serve"):
            shutil.copy(HERE / "guest" / name, root)
        shutil.copy(binary, root / "usr/bin/coracle")
        (root / "etc/coracle").mkdir()
        (root / "etc/coracle/registries.yaml").write_text(lan.REGISTRIES_FILE)
        (root / "etc/resolv.conf").write_text(f"nameserver {lan.HOST}\n")
        initramfs = folder / "initramfs" if root_in_initramfs else system / "initramfs"
        if root_in_initramfs:
            initramfs.write_bytes(debian.initramfs(root))
        run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", "-d", root, self.disk, "2G")
        #: QEMU's options, which a test may change before the next `power_on`.
        self.options = {
            "-m": memory_mib or target.guest_memory_mib,
            "-serial": f"file:{self.console}",
            "-kernel": system / "kernel",
            "-initrd": initramfs,
            "-append": f"console={target.console} quiet panic=-1 cryptomgr.notests {kernel_arguments}",
            "-drive": f"file={self.disk},format=raw,if=virtio,cache=unsafe",
            "-netdev": lan.NETDEV,
        }

    def power_on(self) -> None:
        command = [*self.target.qemu_system.split(), *(str(word) for pair in self.options.items() for word in pair)]
        for device in ("virtio-serial-pci", "virtserialport,chardev=link", "virtio-net-pci,netdev=lan,romfile="):
            command += ["-device", device]
        # A USB serial adapter, which has no driver until a test loads one.
        command += ["-device", "qemu-xhci", "-chardev", f"file,id=adapter,path={self.adapter}"]
        self.launch([*command, "-device", "usb-serial,chardev=adapter,always-plugged=on"])
        self.answer()
        self.sh(f"ip address add {lan.GUEST}/24 dev eth0; ip link set eth0 up; ip route add default via {lan.HOST}")


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="coracle-guest-") as folder:
        yield Path(folder)
