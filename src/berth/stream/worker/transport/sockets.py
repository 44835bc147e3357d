"""ZeroMQ sockets on the event loop, encrypted with CURVE. Only holders of the namespace's key can be at either end."""

import asyncio
import hashlib
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import zmq
from zmq.utils import z85

from berth.stream.events.codec import MAX_BATCH_BYTES
from berth.stream.worker.transport.messages import AnyReply, AnyRequest, Message

Reply = Callable[[Message], None]

_ZAP_ADDRESS = "inproc://zeromq.zap.01"
_MAX_SOCKETS = 16_384
_MAX_QUEUED = 32
_READS_PER_TURN = 32
_LINGER_MS = 500
_READABLE = int(zmq.POLLIN)

_encode = msgspec.msgpack.Encoder().encode
_requests = msgspec.msgpack.Decoder(AnyRequest)
_replies = msgspec.msgpack.Decoder(AnyReply)


class AsyncSocket:
    """Never blocks: a message for which there is no room is lost, as it might have been on the network."""

    def __init__(self, sock: "zmq.Socket[bytes]", receive: Callable[[list[bytes]], None]) -> None:
        self._socket, self._receive = sock, receive
        self._loop = asyncio.get_running_loop()
        self._descriptor = sock.fileno()
        self._loop.add_reader(self._descriptor, self._read)
        self._loop.call_soon(self._read)

    def send(self, message: Message, *route: bytes) -> None:
        self.send_frames([*route, _encode(message)])

    def send_frames(self, frames: list[bytes]) -> None:
        if not self._socket.closed:
            with suppress(zmq.Again):
                self._socket.send_multipart(frames, zmq.NOBLOCK)
            # The descriptor signals changes, not readiness, and sending may have used up the signal.
            self._loop.call_soon(self._read)

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._descriptor)
            self._socket.close()

    @property
    def closed(self) -> bool:
        return self._socket.closed

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN):
            if self._socket.closed or not int(self._socket.get(zmq.EVENTS)) & _READABLE:
                return
            self._receive(self._socket.recv_multipart(zmq.NOBLOCK))
        self._loop.call_soon(self._read)


class CurveContext:
    def __init__(self, key: str) -> None:
        self._server_public, self._server_secret = _key_pair(key, b"server")
        self._client_public, self._client_secret = _key_pair(key, b"client")
        self._zmq: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._zmq.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        self._channels: list[AsyncSocket] = []
        # CURVE alone admits any client that knows the server's public key.
        authenticator = self._zmq.socket(zmq.REP)
        authenticator.bind(_ZAP_ADDRESS)
        self._authenticator = self._open(authenticator, self._admit)

    def listen(self, host: str, handle: Callable[[AnyRequest, Reply], None]) -> int:
        """Returns the port."""

        def receive(frames: list[bytes]) -> None:
            if request := _decode(_requests, frames[-1]):
                handle(request, lambda reply: channel.send(reply, frames[0]))

        sock = self._socket(zmq.ROUTER, host := str(socket.getaddrinfo(host, None)[0][4][0]))
        sock.curve_server, sock.curve_secretkey, sock.zap_domain = True, self._server_secret, b"berth"
        sock.bind(_endpoint(host, "*"))
        channel = self._open(sock, receive)
        return int(sock.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def connect(self, host: str, port: int, handle: Callable[[AnyReply], None]) -> AsyncSocket:
        def receive(frames: list[bytes]) -> None:
            if reply := _decode(_replies, frames[-1]):
                handle(reply)

        sock = self._socket(zmq.DEALER, host)
        sock.curve_serverkey = self._server_public
        sock.curve_publickey, sock.curve_secretkey = self._client_public, self._client_secret
        sock.connect(_endpoint(host, port))
        return self._open(sock, receive)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        self._zmq.term()

    def _socket(self, kind: int, host: str) -> "zmq.Socket[bytes]":
        sock = self._zmq.socket(kind)
        sock.ipv6, sock.linger, sock.maxmsgsize = ":" in host, _LINGER_MS, 2 * MAX_BATCH_BYTES
        sock.sndhwm = sock.rcvhwm = _MAX_QUEUED
        # A machine that loses power closes no connection.
        sock.tcp_keepalive, sock.tcp_keepalive_idle, sock.tcp_keepalive_intvl = 1, 15, 5
        return sock

    def _open(self, sock: "zmq.Socket[bytes]", receive: Callable[[list[bytes]], None]) -> AsyncSocket:
        channel = AsyncSocket(sock, receive)
        self._channels = [*(each for each in self._channels if not each.closed), channel]
        return channel

    def _admit(self, frames: list[bytes]) -> None:
        version, request, _domain, _address, _identity, *credentials = frames
        known = credentials == [b"CURVE", z85.decode(self._client_public)]
        self._authenticator.send_frames([version, request, b"200" if known else b"400", b"", b"", b""])


def _key_pair(key: str, role: bytes) -> tuple[bytes, bytes]:
    secret = z85.encode(hashlib.blake2b(key.encode(), digest_size=32, person=role).digest())
    return zmq.curve_public(secret), secret


def _endpoint(host: str, port: int | str) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _decode(decoder: "msgspec.msgpack.Decoder[Any]", data: bytes) -> Any:
    """None for what is not understood, such as a newer Berth's. The sender counts what it has no receipt for."""
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        return None
