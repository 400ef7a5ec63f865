"""A Mesos master for what the lab's real one cannot do: elections, TLS, authentication, rescinds and lost agents."""

import base64
import contextlib
import json
import queue
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import PKI, Doc, wait_for


class FakeMaster(ThreadingHTTPServer):
    """`/follower` first has no leader, and then names `/leader`. Both want the login `ops:sesame`."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(PKI / "apiserver.crt", PKI / "apiserver.key")
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.address = f"127.0.0.1:{self.server_port}"
        self.elected = False
        self.heartbeat_seconds = 600.0
        self.calls: list[Doc] = []
        self.streams: list[queue.Queue[Doc | None]] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def send(self, *events: tuple[str, Doc]) -> None:
        for kind, details in events:
            self.streams[-1].put({"type": kind, kind.lower(): details})

    def hang_up(self) -> None:
        self.streams[-1].put(None)

    def details(self, kind: str) -> list[Doc]:
        return [call[kind.lower()] for call in self.calls if call["type"] == kind]

    def await_call(self, kind: str, count: int = 1) -> Doc:
        return wait_for(f"{kind} number {count}", lambda: self.details(kind)[count - 1])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: FakeMaster

    def do_POST(self) -> None:
        master, call = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        stream_id = None if call["type"] == "SUBSCRIBE" else str(len(master.streams))
        if self.headers["Authorization"] != f"Basic {base64.b64encode(b'ops:sesame').decode()}":
            self.answer(401)
        elif not master.elected:
            master.elected = True
            self.answer(503)
        elif self.path != "/leader":
            self.answer(307, Location=f"//{master.address}/leader")
        elif self.headers["Mesos-Stream-Id"] != stream_id:
            self.answer(400)
        elif stream_id:
            master.calls.append(call)
            self.answer(202)
        else:
            with contextlib.suppress(OSError):
                self.subscribe(call)

    def subscribe(self, call: Doc) -> None:
        master = self.server
        events: queue.Queue[Doc | None] = queue.Queue()
        master.streams.append(events)
        subscribed = {"framework_id": {"value": "fake"}, "heartbeat_interval_seconds": master.heartbeat_seconds}
        master.send(("SUBSCRIBED", subscribed))
        master.calls.append(call)
        self.send_response(200)
        self.send_header("Mesos-Stream-Id", str(len(master.streams)))
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.close_connection = True
        while event := events.get():
            text = json.dumps(event)
            record = f"{len(text)}\n{text}"
            for chunk in (record[:7], record[7:]):
                self.wfile.write(f"{len(chunk):x}\r\n{chunk}\r\n".encode())

    def answer(self, status: int, **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": "0", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass
