"""What a connection tells of the client at its other end. No header can change it."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from typing import Self

from berth.model.guards import Origin
from berth.net.socket_owners import owner_of

Network = IPv4Network | IPv6Network

_LOOPBACK = (b"127.", b"::ffff:127.")
_SYSTEM_ACCOUNTS = (range(1, 1000), range(61184, 65536))
"""The second has systemd's dynamic users, and `nobody`."""


def on_loopback(address: bytes) -> bool:
    return address.startswith(_LOOPBACK) or address == b"::1"


def parse_address(text: bytes) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text.decode())
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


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
    proxies: Sequence[Network] = ()
    behind_nat: bool = False
    """Whether a private address may hide a client on the internet."""

    @classmethod
    def of(
        cls,
        transport: asyncio.BaseTransport,
        proxies: Sequence[Network],
        behind_nat: bool,
        secure: bool = False,
        server_name: str | None = None,
    ) -> Self:
        if not ((peer := transport.get_extra_info("peername")) and (own := transport.get_extra_info("sockname"))):
            return cls(b"unknown", secure, server_name)
        trusted = any(ip_address(peer[0]) in network for network in proxies)
        return cls(peer[0].encode(), secure, server_name, peer[1], own[:2], trusted, proxies, behind_nat)

    @property
    def is_confidential(self) -> bool:
        return self.secure or on_loopback(self.address)

    @cached_property
    def origin(self) -> Origin:
        """A listed proxy is an outsider until it names its client."""
        if self.trusted:
            return Origin.OUTSIDE
        return Origin.TRUSTED if on_loopback(self.address) else self.origin_of(parse_address(self.address))

    def origin_of(self, client: IPv4Address | IPv6Address | None) -> Origin:
        """Another machine's loopback is not this one's."""
        if client and client.is_loopback and on_loopback(self.address):
            return Origin.TRUSTED
        return Origin.OUTSIDE if client is None or client.is_global or self.behind_nat else Origin.PRIVATE

    @cached_property
    def is_local_user(self) -> bool:
        """Whether it is on loopback, and not under another system account, as a proxy that sets no header would be."""
        if not on_loopback(self.address):
            return False
        if (owner := owner_of((self.address.decode(), self.port), self.router)) is None:
            return True
        is_daemon = owner.uid != os.geteuid() and any(owner.uid in uids for uids in _SYSTEM_ACCOUNTS)
        return owner.holds_it and not is_daemon
