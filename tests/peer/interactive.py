"""kubectl in the background, and a terminal for it."""

import contextlib
import fcntl
import os
import pty
import random
import re
import struct
import subprocess
import termios
from collections.abc import Iterator, Mapping
from pathlib import Path

from support import Peer, wait_for

# kubectl's two ways to the API server. A cluster passes either on to the node as SPDY.
TRANSPORTS = [
    {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": choice, "KUBECTL_PORT_FORWARD_WEBSOCKETS": choice}
    for choice in ("true", "false")
]


class Kubectl:
    """kubectl in the background."""

    def __init__(self, process: "subprocess.Popen[bytes]", output: Path) -> None:
        self.process, self.output = process, output

    def expect(self, pattern: str) -> "re.Match[str]":
        def search() -> "re.Match[str]":
            text = self.output.read_text(errors="replace")
            found = re.search(pattern, text)
            assert found, text[-500:]
            return found

        return wait_for(f"kubectl to print {pattern!r}", search)


@contextlib.contextmanager
def background(
    peer: Peer, *argv: str, stdin: int = subprocess.DEVNULL, env: Mapping[str, str] = {}
) -> Iterator[Kubectl]:
    """Given a terminal as `stdin`, kubectl writes to it too."""
    output = peer.tmp / f"output-{random.getrandbits(64):x}"
    with output.open("wb") as file:
        sink = stdin if stdin >= 0 and os.isatty(stdin) else file.fileno()
        command = ["kubectl", "--namespace", peer.namespace, *argv]
        process = subprocess.Popen(command, stdin=stdin, stdout=sink, stderr=sink, env={**os.environ, **env})
    try:
        yield Kubectl(process, output)
    finally:
        process.kill()
        process.wait()


class Terminal:
    def __init__(self) -> None:
        self.keyboard, self.device = pty.openpty()
        os.set_blocking(self.keyboard, False)
        self.screen = ""

    def resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self.keyboard, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def expect(self, text: str) -> None:
        def is_shown() -> bool:
            with contextlib.suppress(BlockingIOError):
                self.screen += os.read(self.keyboard, 1 << 16).decode(errors="replace")
            assert text in self.screen, self.screen[-500:]
            return True

        wait_for(f"{text!r} on the terminal", is_shown)
