"""Talks to the node's HTTPS port without the API server in between."""

import base64
import http.client
import secrets
import socket
import ssl
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from support import DEADLINE, NODE_IP, PKI

PORT = 10250


@dataclass
class Client:
    """With neither field, a stranger."""

    certificate: tuple[Path, Path] | None = None
    token: str = ""

    def connect(self) -> http.client.HTTPSConnection:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if self.certificate:
            context.load_cert_chain(*self.certificate)
        connection = http.client.HTTPSConnection(NODE_IP, PORT, context=context, timeout=DEADLINE)
        connection.connect()
        return connection

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    def request(self, path: str, method: str = "GET", headers: Mapping[str, str] | None = None) -> tuple[int, str]:
        connection = self.connect()
        try:
            connection.request(method, path, headers={**self.headers(), **(headers or {})})
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def get(self, path: str) -> str:
        status, text = self.request(path)
        assert status == 200, f"{path}: {status} {text}"
        return text


def api_server() -> Client:
    return Client((PKI / "kubelet-client.crt", PKI / "kubelet-client.key"))


def websocket_headers(protocol: str) -> dict[str, str]:
    return {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": base64.b64encode(secrets.token_bytes(16)).decode(),
        "Sec-WebSocket-Protocol": protocol,
    }


class WebSocket:
    """Kubernetes' channels over a WebSocket."""

    def __init__(self, client: Client, path: str, protocol: str) -> None:
        self.base64 = "base64" in protocol
        self.socket: socket.socket = client.connect().sock
        self.input = self.socket.makefile("rb")
        headers = {"Host": NODE_IP, **client.headers(), **websocket_headers(protocol)}
        lines = [f"GET {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        self.socket.sendall("\r\n".join(lines).encode())
        status = self.input.readline()
        assert b" 101 " in status, status
        assert http.client.parse_headers(self.input)["Sec-WebSocket-Protocol"] == protocol

    def send(self, channel: int, data: bytes) -> None:
        payload = str(channel).encode() + base64.b64encode(data) if self.base64 else bytes([channel]) + data
        mask, size = secrets.token_bytes(4), len(payload)
        if size < 126:
            length = bytes([0x80 | size])
        else:
            length = struct.pack(">BH", 0xFE, size) if size < 1 << 16 else struct.pack(">BQ", 0xFF, size)
        masked = bytes(byte ^ mask[at % 4] for at, byte in enumerate(payload))
        self.socket.sendall(bytes([0x81 if self.base64 else 0x82]) + length + mask + masked)

    def read_to_end(self) -> dict[int, bytes]:
        """All that each channel carries until the node closes the WebSocket."""
        channels: dict[int, bytes] = {}
        while True:
            first, size = self.input.read(2)
            if size >= 126:
                size = int.from_bytes(self.input.read(2 if size == 126 else 8), "big")
            payload = self.input.read(size)
            if first == 0x88:
                self.input.close()
                self.socket.close()
                return channels
            if first in (0x81, 0x82):
                channel, data = payload[0], payload[1:]
                if self.base64:
                    channel, data = channel - ord("0"), base64.b64decode(data)
                channels[channel] = channels.get(channel, b"") + data
