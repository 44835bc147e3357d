"""The actor of the end-to-end tests. It runs inside a task, so it uses the standard library alone."""

import base64
import hashlib
import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock

NAME_FILE = Path(os.environ.get("BERTH_ACTOR_FILE", os.devnull))
COUNT_FILE = Path("count")
SANDBOXED = NAME_FILE.is_relative_to("/run/berth")
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"

lock = Lock()
in_memory = 0


def count_one():
    """Counts twice: in memory, and in a file, which is all that a process keeps when it is suspended."""
    global in_memory
    with lock:
        in_memory += 1
        on_file = int(COUNT_FILE.read_text()) + 1 if COUNT_FILE.exists() else 1
        # In place, so that it works on a full disk.
        with os.fdopen(os.open(COUNT_FILE, os.O_WRONLY | os.O_CREAT), "w") as file:
            file.write(str(on_file))
        return {
            "actor": NAME_FILE.read_text().strip(),
            "edition": os.environ.get("EDITION"),
            "count": in_memory if SANDBOXED else on_file,
            "inMemory": in_memory,
            "onFile": on_file,
        }


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/say":
            os.write(1, body)
        self.answer(json.dumps(count_one()).encode() if self.path == "/count" else body)

    def do_GET(self):
        pages = {"/events": self.stream_events, "/socket": self.echo_frames}
        pages.get(self.path, self.answer)()

    def answer(self, body=b""):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def stream_events(self):
        """An event for the present count and for each change to it, until the client leaves."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.close_connection, told = True, None
        self.connection.settimeout(0.02)
        while not self.client_has_left():
            if (now := in_memory) != told:
                told, event = now, b"data: %d\n\n" % now
                self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))

    def client_has_left(self):
        try:
            return not self.connection.recv(1)
        except OSError as error:
            return not isinstance(error, TimeoutError)

    def echo_frames(self):
        """A WebSocket that sends short frames back, until and including the one that closes it."""
        proof = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(proof).decode())
        self.end_headers()
        self.close_connection = True
        while head := self.rfile.read(6):
            kind, length, mask = head[0], head[1] & 0x7F, head[2:]
            payload = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(length)))
            self.wfile.write(bytes([kind, length]) + payload)
            if kind & 0x0F == 8:
                return

    def log_message(self, *_):
        pass


ThreadingHTTPServer(("" if SANDBOXED else "127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
