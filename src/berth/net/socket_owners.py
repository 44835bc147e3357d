"""Which user has a TCP socket of this machine, asked of the kernel as `ss` asks it (sock_diag(7))."""

import socket
import struct
from contextlib import suppress
from typing import NamedTuple

_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST = 4, 20, 1
_ANY = 2**32 - 1
_HEADER = struct.Struct("=IHHII")
_QUERY = struct.Struct("=BBxxI4s16s16sIII")
_REPLY = struct.Struct("=4xH74xII")


class Owner(NamedTuple):
    uid: int
    holds_it: bool
    """If no process does, as after a close, the kernel has forgotten the user."""


def owner_of(address: tuple[str, int], peer: tuple[str, int] | None = None) -> Owner | None:
    """Of the socket at `address` that is connected to `peer`, or else listens. None if the kernel names none."""
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    with suppress(OSError, AttributeError, struct.error):  # Only Linux has netlink, and a refusal is too short.
        ports = struct.pack("!HH", address[1], peer[1] if peer else 0)
        hosts = socket.inet_pton(family, address[0]), socket.inet_pton(family, peer[0]) if peer else b""
        query = _QUERY.pack(family, socket.IPPROTO_TCP, _ANY, ports, *hosts, 0, _ANY, _ANY)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + _QUERY.size, _BY_FAMILY, _REQUEST, 0, 0) + query)
            kind, uid, inode = _REPLY.unpack_from(kernel.recv(1024))
        if kind == _BY_FAMILY:
            return Owner(uid, inode != 0)
    return None
