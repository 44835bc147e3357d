"""As much HTTP/1.1 as the guest needs: one request at a time on a blocking connection, and replies in chunks."""

from __future__ import annotations

import errno
import json
import os
import re
import select
import socket
import time

MAX_LINE_BYTES = 32 << 10
MAX_HEADERS = 100
MAX_JSON_BYTES = 1 << 20
BLOCK_BYTES = 128 << 10
LINGER_S = 5
KEEP_ALIVE_S = 60

_STATUSES = {"Invalid": 400, "NotFound": 404, "Conflict": 409, "Failed": 422}
_PHRASES = {200: "OK", 400: "Bad Request", 404: "Not Found", 409: "Conflict", 422: "Unprocessable", 502: "Bad Gateway"}
_CODES = {
    errno.ENOENT: "NotFound",
    errno.ENAMETOOLONG: "Invalid",
    **dict.fromkeys((errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY), "Conflict"),
}
_ESCAPE = re.compile(rb"%([0-9A-Fa-f]{2})")


class RequestError(Exception):
    def __init__(self, code: str, message: str, status: int = 0, *, reason: str = "") -> None:
        super().__init__(message)
        self.code, self.reason = code, reason
        self.status = status or _STATUSES[code]

    @classmethod
    def of(cls, error: OSError, subject: str) -> RequestError:
        number, message = error.errno or 0, f"{subject}: {error.strerror or error}."
        return cls(_CODES.get(number, "Failed"), message, reason=errno.errorcode.get(number, ""))


class Disconnected(Exception):
    """The caller has gone. It is no OSError, so that it is never mistaken for a file's error."""


def shown(path: bytes) -> str:
    return f'"{path[:1000].decode(errors="replace")}"'


class Request:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.method = ""
        self.target = b""
        self.replying = False
        self._query: dict[bytes, bytes] = {}
        self._ahead = b""
        self._left = 0
        """Of the body, or of its present chunk."""
        self._chunks_to_come = False
        self._within_chunks = False
        self._understood = False
        self._keep_alive = False
        """Only if asked: an agent of release 0.1.0 waits for the guest to hang up."""
        self._answered = False
        self._head = b""
        """The reply's, which goes out with its first chunk."""

    # The request.

    def read_key(self, timeout_s: float) -> bytes:
        """The first line. A caller gets one wait for it, so that one without the key cannot linger."""
        self.connection.settimeout(timeout_s)
        key, _, self._ahead = self._receive(4096).partition(b"\n")
        self.connection.settimeout(None)
        return key

    def read_line(self) -> bytes:
        while b"\n" not in self._ahead:
            if len(self._ahead) > MAX_LINE_BYTES:
                raise RequestError("Invalid", f"A line of the request is longer than {MAX_LINE_BYTES} bytes.")
            self._ahead += self._receive(4096)
        line, _, self._ahead = self._ahead.partition(b"\n")
        return line.rstrip(b"\r")

    def read_head(self) -> None:
        words = self.read_line().split(b" ")
        if len(words) != 3 or not words[2].startswith(b"HTTP/1."):
            raise RequestError("Invalid", "The request is not HTTP/1.1.")
        self.method = words[0].decode("latin-1")
        self.target, _, query = words[1].partition(b"?")
        pairs = (pair.replace(b"+", b" ").partition(b"=") for pair in query.split(b"&"))
        self._query = {name: unquote(value) for name, _, value in pairs}
        headers = self._read_headers()
        self._chunks_to_come = headers.get(b"transfer-encoding") == b"chunked"
        if not self._chunks_to_come:
            self._left = _size(headers.get(b"content-length", b"0"), 10)
        self._understood, self._keep_alive = True, headers.get(b"connection") == b"keep-alive"

    def _read_headers(self) -> dict[bytes, bytes]:
        headers: dict[bytes, bytes] = {}
        for _ in range(MAX_HEADERS + 1):
            if not (line := self.read_line()):
                return headers
            name, _colon, value = line.lower().partition(b":")
            headers[name] = value.strip()
        raise RequestError("Invalid", f"The request has more than {MAX_HEADERS} headers.")

    def read(self, limit: int = BLOCK_BYTES) -> bytes:
        """Some of the body, as soon as there is any. Empty at its end."""
        if not self._left and self._chunks_to_come:
            if self._within_chunks and self.read_line():
                raise RequestError("Invalid", "A chunk of the request is longer than it says.")
            self._left, self._within_chunks = _size(self.read_line().partition(b";")[0].strip(), 16), True
            if not self._left:
                self._read_headers()
                self._chunks_to_come = False
        if not (count := min(limit, self._left)):
            return b""
        data, self._ahead = self._ahead[:count] or self._receive(count), self._ahead[count:]
        self._left -= len(data)
        return data

    def read_json(self) -> object:
        body = bytearray()
        while data := self.read():
            body += data
            if len(body) > MAX_JSON_BYTES:
                raise RequestError("Invalid", f"The request is larger than {MAX_JSON_BYTES} bytes.")
        try:
            return json.loads(body)
        except (ValueError, RecursionError) as error:
            raise RequestError("Invalid", f"The request is not JSON: {error}.") from error

    def take_unread(self) -> bytes:
        data, self._ahead = self._ahead, b""
        return data

    def _receive(self, limit: int) -> bytes:
        try:
            data = self.connection.recv(limit)
        except OSError as error:
            raise Disconnected from error
        if not data:
            raise Disconnected
        return data

    def text(self, name: str) -> bytes:
        return self._query.get(name.encode(), b"")

    def flag(self, name: str) -> bool:
        if self.text(name) not in (b"", b"true", b"false"):
            raise RequestError("Invalid", f"`{name}` must be true or false.")
        return self.text(name) == b"true"

    def number(self, name: str, lowest: int, highest: int, default: int | None = None) -> int:
        text = self.text(name)
        if not text and default is not None:
            return default
        if not (text.isdigit() and len(text) < 20 and lowest <= int(text) <= highest):
            raise RequestError("Invalid", f"`{name}` must be a whole number from {lowest} to {highest}.")
        return int(text)

    # The reply.

    def begin(self, content_type: str = "application/octet-stream", status: int = 200) -> None:
        self._keep_alive = self._keep_alive and not (self._left or self._chunks_to_come)
        connection = "keep-alive" if self._keep_alive else "close"
        self._head = (
            f"HTTP/1.1 {status} {_PHRASES[status]}\r\nContent-Type: {content_type}\r\n"
            f"Transfer-Encoding: chunked\r\nConnection: {connection}\r\n\r\n"
        ).encode()

    def write(self, data: bytes, *, last: bool = False) -> None:
        chunk = (b"%x\r\n" % len(data), data, b"\r\n") if data else ()
        head, self._head, self.replying = self._head, b"", True
        self.send(b"".join((head, *chunk, b"0\r\n\r\n" if last else b"")))
        self._answered = last

    def send(self, data: bytes) -> None:
        try:
            self.connection.sendall(data)
        except OSError as error:
            raise Disconnected from error

    def answer(self, value: object, status: int = 200) -> None:
        self.begin("application/json", status)
        self.write(json.dumps(value).encode(), last=True)

    def refuse(self, error: RequestError) -> None:
        """Once a reply has begun, all that can be done is to leave it without its last chunk."""
        if not self.replying:
            self.answer({"code": error.code, "message": str(error), "reason": error.reason}, error.status)

    def check_caller(self) -> None:
        watch = select.poll()
        watch.register(self.connection, 0)
        if watch.poll(0):
            raise Disconnected

    def following(self) -> Request | None:
        """The connection's next request, if it is to have one. The caller first asks for an echo of a newline."""
        if not (self._keep_alive and self._answered) or self._ahead:
            return None
        watch = select.poll()
        watch.register(self.connection, select.POLLIN)
        if not watch.poll(KEEP_ALIVE_S * 1000) or self._receive(1) != b"\n":
            return None
        self.send(b"\n")
        return Request(self.connection)

    def linger(self) -> None:
        """To close with a request unread would reset the connection, and the reply could be lost with it."""
        if self._left or self._chunks_to_come or not self._understood:
            self.connection.shutdown(socket.SHUT_WR)
            self.connection.settimeout(LINGER_S)
            deadline = time.monotonic() + LINGER_S
            while self.connection.recv(BLOCK_BYTES) and time.monotonic() < deadline:
                pass


def unquote(text: bytes) -> bytes:
    return _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), text)


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def _size(text: bytes, base: int) -> int:
    if not 0 < len(text) < 20 or text.lower().strip(b"0123456789abcdef"[:base]):
        raise RequestError("Invalid", f"{shown(text[:40])} is not the length of a body or a chunk.")
    return int(text, base)
