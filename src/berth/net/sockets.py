"""TCP options, and the wording of a socket's errors."""

import asyncio
import os
import socket
import ssl
import struct

TCP_ESTABLISHED, TCP_CLOSE, TCP_CLOSE_WAIT = 1, 7, 8

_TCP_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}
_HANG_UP_S = 1.0


def keep_alive(sock: socket.socket) -> None:
    """Find a peer that vanishes in the middle of a quiet stream. Accepted sockets inherit this."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _TCP_KEEPALIVE.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def tcp_state(transport: asyncio.BaseTransport) -> int:
    """The kernel's, which shows a peer's FIN or reset even while nothing is being read."""
    sock: socket.socket = transport.get_extra_info("socket")
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]


def reset(transport: asyncio.Transport) -> None:
    """End a connection at once, in a way that cannot be taken for the end of its data."""
    if not transport.is_closing():
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


def hang_up(transport: asyncio.Transport) -> None:
    """Send what is written and a FIN. Once that is acknowledged the connection is forgotten, with no TIME_WAIT."""

    def give_up() -> None:
        if transport.get_write_buffer_size():
            transport.abort()

    if transport.is_closing():
        return
    if (sock := transport.get_extra_info("socket")).family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_LINGER2, -1)
    transport.close()
    asyncio.get_running_loop().call_later(_HANG_UP_S, give_up)


def cause_of(error: OSError) -> str:
    """A failure to listen or connect, in a few words."""
    if isinstance(error, TimeoutError):
        return "no answer"
    if error.errno and error.errno > 0 and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno)
    return str(error) or "the connection was closed"
