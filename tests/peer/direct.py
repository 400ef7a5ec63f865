"""Talks to a node's HTTPS port, or to a standalone node's API, with no API server or kubectl in between."""

import base64
import http.client
import json
import re
import secrets
import socket
import ssl
import struct
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support import DEADLINE, NODE_IP, PKI

PORT = 10250


@dataclass
class Client:
    """With no certificate and no token, a stranger."""

    certificate: tuple[Path, Path] | None = None
    token: str = ""
    address: tuple[str, int] = (NODE_IP, PORT)
    authority: Path | None = None  # with one, the server's certificate is checked

    def connect(self) -> http.client.HTTPSConnection:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.authority:
            context.load_verify_locations(self.authority)
            context.verify_flags |= ssl.VERIFY_X509_STRICT
        else:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if self.certificate:
            context.load_cert_chain(*self.certificate)
        connection = http.client.HTTPSConnection(*self.address, context=context, timeout=DEADLINE)
        connection.connect()
        return connection

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    def request(
        self, path: str, method: str = "GET", headers: Mapping[str, str] | None = None, body: str | None = None
    ) -> tuple[int, str]:
        connection = self.connect()
        try:
            connection.request(method, path, body, headers={**self.headers(), **(headers or {})})
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def get(self, path: str) -> str:
        status, text = self.request(path)
        assert status == 200, f"{path}: {status} {text}"
        return text

    def send(self, method: str, path: str, body: object) -> Any:
        """Writes JSON, which must be accepted. A PATCH is a merge patch."""
        media = "application/merge-patch+json" if method == "PATCH" else "application/json"
        status, text = self.request(path, method, {"Content-Type": media}, json.dumps(body))
        assert status in (200, 201, 202), f"{method} {path}: {status} {text}"
        return json.loads(text)


def admin(kubeconfig: str, folder: Path) -> Client:
    """The holder of what `coracle kubeconfig` printed."""
    fields = dict(re.findall(r"([a-z-]+): (\S+)", kubeconfig))
    files = [folder / f"{secrets.token_hex(4)}.pem" for _ in range(3)]
    for file, field in zip(files, ["client-certificate", "client-key", "certificate-authority"], strict=True):
        file.write_bytes(base64.b64decode(fields[f"{field}-data"]))
    url = urllib.parse.urlsplit(json.loads(fields["server"]))
    return Client((files[0], files[1]), address=(url.hostname or "", url.port or 443), authority=files[2])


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
