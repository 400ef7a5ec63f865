"""The lab's API server, or a standalone node's."""

import base64
import contextlib
import http.client
import json
import re
import socket
import ssl
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

from instance import HOME

from .usage import Doc


class Api:
    def __init__(self) -> None:
        config = (HOME / "admin.kubeconfig").read_text()
        pem = {key: base64.b64decode(value) for key, value in re.findall(r"([\w-]+)-data: (\S+)", config)}
        self.address = re.findall(r"server: \W?https://([\w.:]+)", config)[0]
        self.tls = ssl.create_default_context(cadata=pem["certificate-authority"].decode())
        with tempfile.NamedTemporaryFile() as file:
            file.write(pem["client-certificate"] + pem["client-key"])
            file.flush()
            self.tls.load_cert_chain(file.name)

    def open(self, method: str, path: str, body: Doc | None = None) -> http.client.HTTPResponse:
        connection = http.client.HTTPSConnection(self.address, context=self.tls)
        connection.request(method, path, json.dumps(body) if body else None, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status >= 300:
            sys.exit(f"measure: {method} {path}: {response.status} {response.read()!r}")
        return response

    def call(self, method: str, path: str, body: Doc | None = None) -> Any:
        return json.load(self.open(method, path, body))

    @contextlib.contextmanager
    def watch_ready(self, path: str) -> Iterator[dict[str, float]]:
        """A live map from object name to the time at which a watch first saw it Ready."""
        seen: dict[str, float] = {}
        events = self.open("GET", f"{path}?watch=1&resourceVersion=0")

        def follow() -> None:
            with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
                for line in events:
                    now, item = time.time(), json.loads(line)["object"]
                    if any((c["type"], c["status"]) == ("Ready", "True") for c in item["status"].get("conditions", [])):
                        seen.setdefault(item["metadata"]["name"], now)

        with socket.fromfd(events.fileno(), socket.AF_INET, socket.SOCK_STREAM) as connection:
            threading.Thread(target=follow, daemon=True).start()
            yield seen
            # An open watch would count as a standalone node's load.
            connection.shutdown(socket.SHUT_RDWR)
