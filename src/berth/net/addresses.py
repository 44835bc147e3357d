"""Hosts and addresses: how a server's is written, which are loopback, and which is this machine's own."""

import fcntl
import ipaddress
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from berth.model.errors import Invalid

LOOPBACK = "127.0.0.1"
API_PORT = 7400
ROUTER_PORT = 7401
WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}
"""The hosts that stand for every interface, each with the address at which this machine reaches it."""

_SCHEME_PORTS = {"http": 80, "https": 443, "": API_PORT}
_SIOCGIFADDR = 0x8915


class ServerAddress(NamedTuple):
    host: str
    port: int
    tls: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        """Only `http://` on loopback means plain text. Every server speaks TLS, so anything else gets that."""
        with suppress(ValueError):
            url = urlsplit(text if "://" in text else f"//{text}")
            bare = not (url.path.strip("/") or url.query or url.fragment or url.username)
            if url.scheme in _SCHEME_PORTS and url.hostname and bare:
                plain = url.scheme == "http" and is_loopback(url.hostname)
                return cls(check_host(url.hostname), url.port or _SCHEME_PORTS[url.scheme], not plain)
        raise Invalid(f'"{text[:80]}" is not a server\'s address. Write HOST:{API_PORT}.')

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self}"

    def __str__(self) -> str:
        return host_and_port(self.host, self.port)


def split_servers(text: str) -> list[str]:
    return [address.strip().rstrip("/") for address in text.split(",") if address.strip()]


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_host(text: str) -> str:
    """An IP address or a DNS name, in its one spelling."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(text.strip("[]")))
    labels = [label.replace("-", "a").replace("_", "a") for label in text.removesuffix(".").split(".")]
    if len(text) < 254 and all(label.isascii() and label.isalnum() and len(label) < 64 for label in labels):
        return text.lower()
    raise Invalid(f'"{text[:80]}" is not a host. Write an IP address or a DNS name, with no scheme or port.')


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def reachable_host(listening_on: str, advertised: str = "") -> str:
    """Where others find a listener. For a wildcard, failing `advertised`, the default route's interface is a guess."""
    if listening_on not in WILDCARDS:
        return listening_on
    if advertised:
        return advertised
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        for interface, *_ in sorted(routes, key=lambda route: route[1] != "00000000"):
            with suppress(OSError):
                reply = fcntl.ioctl(any_socket, _SIOCGIFADDR, interface.encode().ljust(40, b"\0"))
                return socket.inet_ntoa(reply[20:24])
    return socket.gethostname()
