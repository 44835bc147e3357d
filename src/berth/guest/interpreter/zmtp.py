"""The calling end of a ZeroMQ connection (ZMTP 3.0, with no encryption), since the guest can import no library."""

from __future__ import annotations

import socket

MAX_MESSAGE_BYTES = 16 << 20
MAX_FRAMES = 64
BLOCK_BYTES = 256 << 10

_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_MORE, _LONG, _COMMAND = 1, 2, 4
_SUBSCRIBE_TO_ALL = b"\x01"


class Channel:
    def __init__(self, connection: socket.socket, socket_type: bytes) -> None:
        self.connection, self._socket_type = connection, socket_type
        self.is_open = False
        """The peer has said that it is ready. Nothing may be sent before."""
        self._unread = bytearray()
        self._skip_bytes = len(_GREETING)
        self._frames: list[bytes] = []
        self._room_bytes = MAX_MESSAGE_BYTES
        ready = b"\x05READY\x0bSocket-Type" + len(socket_type).to_bytes(4, "big") + socket_type
        connection.sendall(_GREETING + _frame(ready, _COMMAND))

    def send(self, *frames: bytes) -> None:
        self.connection.sendall(b"".join((*(_frame(each, _MORE) for each in frames[:-1]), _frame(frames[-1], 0))))

    def receive(self) -> list[list[bytes]]:
        """The messages that one read completes. A frame that would pass the bound on its message is left empty."""
        if not (data := self.connection.recv(BLOCK_BYTES)):
            raise ConnectionResetError
        self._unread += data
        messages = []
        while frame := self._next_frame():
            flags, payload = frame
            if flags & _COMMAND:
                self._open()
                continue
            if len(self._frames) < MAX_FRAMES:
                self._frames.append(payload)
                self._room_bytes -= len(payload)
            if not flags & _MORE:
                messages.append(self._frames)
                self._frames, self._room_bytes = [], MAX_MESSAGE_BYTES
        return messages

    def _next_frame(self) -> tuple[int, bytes] | None:
        unread = self._unread
        skipped = min(self._skip_bytes, len(unread))
        del unread[:skipped]
        self._skip_bytes -= skipped
        if not unread or len(unread) < (start := 9 if unread[0] & _LONG else 2):
            return None
        flags, size = unread[0], int.from_bytes(unread[1:start], "big")
        if size > self._room_bytes:
            self._skip_bytes, size = size, 0
        if len(unread) < start + size:
            return None
        payload = bytes(unread[start : start + size])
        del unread[: start + size]
        return flags, payload

    def _open(self) -> None:
        if not self.is_open and self._socket_type == b"SUB":
            self.send(_SUBSCRIBE_TO_ALL)
        self.is_open = True


def _frame(payload: bytes, flags: int) -> bytes:
    if len(payload) < 256:
        return bytes((flags, len(payload))) + payload
    return bytes((flags | _LONG,)) + len(payload).to_bytes(8, "big") + payload
