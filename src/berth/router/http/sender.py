"""What a connection tells of the client at its other end. No header can change it."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import Self

from berth.net.socket_owners import owner_of

Network = IPv4Network | IPv6Network

_LOOPBACK = (b"127.", b"::ffff:127.")
_SYSTEM_ACCOUNTS = (range(1, 1000), range(61184, 65536))
"""The second has systemd's dynamic users, and `nobody`."""


def on_loopback(address: bytes) -> bool:
    return address.startswith(_LOOPBACK) or address == b"::1"


@dataclass
class Sender:
    address: bytes
    secure: bool = False
    """Whether it speaks TLS."""
    server_name: str | None = None
    """The host that its handshake asked for, in small letters. A request may name another."""
    port: int = 0
    router: tuple[str, int] = ("", 0)
    """Where it has connected to."""
    trusted: bool = False
    """It is a listed proxy."""

    @classmethod
    def of(
        cls,
        transport: asyncio.BaseTransport,
        proxies: Sequence[Network],
        secure: bool = False,
        server_name: str | None = None,
    ) -> Self:
        if not ((peer := transport.get_extra_info("peername")) and (own := transport.get_extra_info("sockname"))):
            return cls(b"unknown", secure, server_name)
        trusted = any(ip_address(peer[0]) in network for network in proxies)
        return cls(peer[0].encode(), secure, server_name, peer[1], own[:2], trusted)

    @property
    def is_confidential(self) -> bool:
        return self.secure or on_loopback(self.address)

    @cached_property
    def is_local_user(self) -> bool:
        """Whether it is on loopback, and not under another system account, as a proxy that sets no header would be."""
        if not on_loopback(self.address):
            return False
        if (owner := owner_of((self.address.decode(), self.port), self.router)) is None:
            return True
        is_daemon = owner.uid != os.geteuid() and any(owner.uid in uids for uids in _SYSTEM_ACCOUNTS)
        return owner.holds_it and not is_daemon
