"""A disk with a write cache and no battery, served to QEMU over NBD."""

import contextlib
import os
import random
import socket
import struct
import threading
from collections.abc import Callable
from pathlib import Path

BLOCK = 4096
READ, WRITE, DISCONNECT, FLUSH = range(4)
HAS_FLAGS, CAN_FLUSH = 1, 4
GREETING = b"NBDMAGIC" + bytes.fromhex("0000420281861253")  # the old style, which has no options to negotiate
REQUEST, REPLY = struct.Struct(">IHHQQI"), struct.Struct(">IIQ")
REPLY_MAGIC = 0x67446698


class Disk:
    """Only a flush makes writes safe. Of those since the last, any blocks may outlast a cut, whatever their order."""

    def __init__(self, image: Path) -> None:
        self.image, self.address = image, image.with_suffix(".socket")
        self.file = os.open(image, os.O_RDWR)
        #: The offset, the old bytes and the new, for each block written since the last flush.
        self.unflushed: list[tuple[int, bytes, bytes]] = []
        #: Writes and flushes, and bytes written, since `fail_when`.
        self.requests = self.written = 0
        self.has_failed = False
        self.is_due: Callable[[], bool] = lambda: False
        self.on_failure: Callable[[], None] = lambda: None
        self.idle = threading.Lock()
        self.listener = socket.create_server(str(self.address), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def fail_when(self, is_due: Callable[[], bool], on_failure: Callable[[], None]) -> None:
        """The power fails as the first write or flush arrives at which `is_due`. That request gets no answer."""
        self.requests = self.written = 0
        self.on_failure, self.is_due = on_failure, is_due

    def lose_power(self, chance: random.Random) -> tuple[int, int]:
        """Call it once QEMU has gone. Returns how many blocks were lost, of how many unflushed."""
        with self.idle:
            for offset, old, _ in reversed(self.unflushed):
                os.pwrite(self.file, old, offset)
            share, luck = chance.choice([0, 0.1, 0.5, 0.9]), random.Random(chance.random())
            kept = [block for block in self.unflushed if luck.random() < share]
            for offset, _, new in kept:
                os.pwrite(self.file, new, offset)
            counts = len(self.unflushed) - len(kept), len(self.unflushed)
            self.unflushed, self.has_failed, self.is_due = [], False, lambda: False
            return counts

    def _accept(self) -> None:
        while True:
            link, _ = self.listener.accept()
            with self.idle, link, contextlib.suppress(ConnectionError):
                self._serve(link)

    def _serve(self, link: socket.socket) -> None:
        link.sendall(GREETING + struct.pack(">QI124x", os.fstat(self.file).st_size, HAS_FLAGS | CAN_FLUSH))
        with link.makefile("rb") as requests:
            while len(head := requests.read(REQUEST.size)) == REQUEST.size:
                _, _, command, cookie, offset, length = REQUEST.unpack(head)
                data = requests.read(length) if command == WRITE else b""
                if command == DISCONNECT or (command == WRITE and len(data) < length):
                    return
                if command != READ and self.is_due():
                    self.has_failed = True
                    self._write(offset, data)
                    return self.on_failure()
                self.requests += command != READ
                self._write(offset, data)
                if command == FLUSH:
                    self.unflushed.clear()
                answer = os.pread(self.file, length, offset) if command == READ else b""
                link.sendall(REPLY.pack(REPLY_MAGIC, 0, cookie) + answer)

    def _write(self, offset: int, data: bytes) -> None:
        old = os.pread(self.file, len(data), offset)
        self.unflushed += [
            (offset + at, old[at : at + BLOCK], data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)
        ]
        self.written += os.pwrite(self.file, data, offset)
