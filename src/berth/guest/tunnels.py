"""CONNECT: the way to any port of the sandbox, even one that listens only on its loopback."""

from __future__ import annotations

import select
import socket
from contextlib import suppress

from .wire import Request, RequestError

CONNECT_TIMEOUT_S = 5
BLOCK_BYTES = 64 << 10


def connect(request: Request) -> None:
    host, _, digits = request.target.rpartition(b":")
    if host or not (digits.isdigit() and len(digits) <= 5 and 0 < int(digits) < 65536):
        raise RequestError("Invalid", "CONNECT takes a colon and a port, such as :8000.")
    with _call(int(digits), request.connection.getsockname()[0].encode()) as inner, suppress(OSError):
        request.replying = True
        request.send(b"HTTP/1.1 200 OK\r\n\r\n")
        _relay(request.connection, inner, request.take_unread())


def _call(port: int, own_address: bytes) -> socket.socket:
    for family, host in ((socket.AF_INET, b"127.0.0.1"), (socket.AF_INET6, b"::1"), (socket.AF_INET, own_address)):
        with suppress(OSError), socket.socket(family) as attempt:
            attempt.settimeout(CONNECT_TIMEOUT_S)
            attempt.connect((host, port))
            attempt.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return socket.socket(fileno=attempt.detach())
    raise RequestError("Failed", f"Nothing in the sandbox listens on port {port}.", status=502)


def _relay(outer: socket.socket, inner: socket.socket, early: bytes) -> None:
    """Each direction holds one block at most, and ends by itself."""
    other = {outer: inner, inner: outer}
    pending = {outer: b"", inner: early}
    """For each socket that may still be written to, what it has yet to take."""
    for end in other:
        end.setblocking(False)
    while pending:
        _await_either(other, pending)
        for sink in list(pending):
            with suppress(BlockingIOError):
                if not _forward(other[sink], sink, pending):
                    del pending[sink]


def _await_either(other: dict[socket.socket, socket.socket], pending: dict[socket.socket, bytes]) -> None:
    watch = select.poll()
    for end in other:
        events = (select.POLLOUT if pending.get(end) else 0) | (select.POLLIN if pending.get(other[end]) == b"" else 0)
        if events:
            watch.register(end, events)
    watch.poll()


def _forward(source: socket.socket, sink: socket.socket, pending: dict[socket.socket, bytes]) -> bool:
    """False once this direction is over. What the sink has said before it stopped listening still gets through."""
    pending[sink] = pending[sink] or source.recv(BLOCK_BYTES)
    try:
        if pending[sink]:
            pending[sink] = pending[sink][sink.send(pending[sink]) :]
            return True
        sink.shutdown(socket.SHUT_WR)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
