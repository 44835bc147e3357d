"""An HTTP server that gives scripted replies and records its requests, for testing the client and the CLI."""

import json
import re
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

import pytest


class Request(NamedTuple):
    route: str
    query: dict
    body: object
    token: str
    client_port: int


class ScriptedApi(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.replies = defaultdict(list)

    def handle_error(self, request, client_address):
        """A client may hang up at any time, and this would print into the stderr that a test reads."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def reply(self, route, body, status=200):
        """Queue a reply to `GET /v1/...`: JSON, or a list of chunks. The last for a route is repeated.

        Among the chunks, None cuts the connection, and a function is called when its turn comes.
        """
        self.replies[route].append((status, body))

    def sent(self, route):
        return [request for request in self.requests if request.route == route]

    def refuse(self, route, error, **where):
        self.reply(route, {"error": {"code": error.code, "message": error.message, **where}}, error.http_status)


def frame(kind, payload=b""):
    """A piece of a command's reply."""
    payload = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    return kind.encode() + len(payload).to_bytes(4) + payload


STARTED = frame("S", {"id": "c", "pid": 7})


def exited(code=0, timed_out=False):
    return frame("X", {"exitCode": code, "timedOut": timed_out})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        if self.path == "/v1/ca":  # A client with several addresses asks this first.
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
            return
        url = urlsplit(self.path)
        route = re.sub(r"/commands/[0-9a-f]{16}", "/commands/ID", f"{self.command} {url.path}")
        body = self.read_body()
        query = dict(parse_qsl(url.query, errors="surrogateescape"))
        token = self.headers["Authorization"].removeprefix("Bearer ")
        self.server.requests.append(Request(route, query, body, token, self.client_address[1]))
        queue = self.server.replies[route] or [(404, [b"nothing here"])]
        status, reply = queue.pop(0) if len(queue) > 1 else queue[0]
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in [*reply, b""] if isinstance(reply, list) else [json.dumps(reply).encode(), b""]:
            if chunk is None:  # The server dies here.
                self.close_connection = True
                return
            if callable(chunk):
                chunk()
            else:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def read_body(self):
        """JSON if it came in one piece and is JSON, and otherwise bytes."""
        if "Content-Length" in self.headers:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            with suppress(ValueError):
                return json.loads(body or "null")
            return body
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def api(tmp_path, monkeypatch):
    """A scripted server, found as a local one is."""
    with ScriptedApi() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        (tmp_path / "server.json").write_text(json.dumps({"api": server.url}))
        (tmp_path / "admin.token").write_text("admin-secret\n")
        monkeypatch.setenv("BERTH_DATA_DIR", str(tmp_path))
        for name in ("BERTH_SERVER", "BERTH_TOKEN", "BERTH_DEBUG"):
            monkeypatch.delenv(name, raising=False)
        yield server
        server.shutdown()
