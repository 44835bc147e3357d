"""What a request's fields tell of where it comes from: through which proxies, and from which page.

They are cut out of a head in the same pass as its other own fields, so a request that has none pays nothing for them.
"""

import re

from berth.model.guards import Origin
from berth.router.http.hosts import is_loopback, named_by
from berth.router.http.sender import Sender, on_loopback, parse_address

TELLING_FIELDS = (
    b"forwarded x-forwarded[-_][^:]* x_forwarded[-_][^:]* x-real[-_]ip x_real[-_]ip "
    b"ate-target-actor origin referer sec-fetch-site via"
)
"""Patterns of their names. WSGI and CGI read `_` in a name as `-`."""

_PASSED = (b"ate-target-actor", b"origin", b"referer", b"sec-fetch-site", b"via")
_REWRITTEN = (b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto")
_PROTO = re.compile(rb'(?:^|;)\s*proto="?(\w+)')
_FOR = re.compile(rb'(?:^|;)\s*for="?([^";]*)')
_WITH_PORT = re.compile(rb"\[(.*)\](?::.*)?|([\d.]+):.*")
_MAX_HOPS = 16
_PAGE = re.compile(rb"https?://([^/]+)")

FORWARDING = b"X-Forwarded-For: %b\r\nX-Forwarded-Host: %b\r\nX-Forwarded-Proto: %b\r\n"


class Provenance:
    def __init__(self, told: dict[bytes, bytes], sender: Sender) -> None:
        """`told` has the telling fields, by their names in lower case."""
        self._told, self._sender = told, sender
        self.target_actor = told.get(b"ate-target-actor")
        self.proxied = b"via" in told or any(name not in _PASSED for name in told)

    @property
    def scheme(self) -> bytes:
        """The one that the client used, if a listed proxy says. Otherwise the connection's own."""
        return self._claimed_scheme() or (b"https" if self._sender.secure else b"http")

    def is_confidential(self) -> bool:
        """Whether it has come over TLS or loopback. A listed proxy answers for its own hop."""
        match self._claimed_scheme():
            case b"https":
                return True
            case b"http" if not on_loopback(_last(self._told.get(b"x-forwarded-for", b""))):
                return False
        return self._sender.is_confidential

    def origin(self) -> Origin:
        """That of the client whom a listed proxy names. If its fields disagree, the farthest counts."""
        if not self._sender.trusted:
            return self._sender.origin
        lists = (self._told[name].split(b",") for name in (b"x-forwarded-for", b"x-real-ip") if name in self._told)
        origins = list(map(self._origin_behind, lists))
        hops = [_FOR.search(each) for each in self._told.get(b"forwarded", b"").lower().split(b",")]
        if any(hops):
            origins.append(self._origin_behind([hop[1] if hop else b"" for hop in hops]))
        return max(origins, default=Origin.OUTSIDE)

    def _origin_behind(self, hops: list[bytes]) -> Origin:
        """The client is the nearest that is no listed proxy. Whatever comes before it is its own claim."""
        for hop in reversed(hops[-_MAX_HOPS:]):
            ported = _WITH_PORT.fullmatch(hop := hop.strip())
            client = parse_address((ported[1] or ported[2] or b"") if ported else hop)
            if client is None or not any(client in network for network in self._sender.proxies):
                return self._sender.origin_of(client)
        return self._sender.origin_of(client if len(hops) <= _MAX_HOPS else None)

    def is_from_another_site(self, host: str, authority: bytes) -> bool:
        """Whether a browser sends it for a page that none of this workload's ports has served."""
        if (site := self._told.get(b"sec-fetch-site")) in (b"none", b"same-origin"):
            return False
        if (source := self._told.get(b"origin") or self._told.get(b"referer")) is None:
            return site is not None
        if (page := _PAGE.match(source)) and page[1] == authority.lower():
            return False
        if not (page and page[1].endswith(b":%d" % self._sender.router[1])):
            return True
        # The router's bare address has no pages. Libraries for WebSockets make up such an origin.
        named = named_by(page[1])
        return not ((named.localhost and named.host == host) or is_loopback(page[1]))

    def forwarded(self, authority: bytes) -> bytes:
        """The lines that the program gets in place of these fields."""
        believed = self._told if self._sender.trusted else {n: v for n, v in self._told.items() if n in _PASSED}
        kept = (name for name in believed if name not in _REWRITTEN and b"_" not in name)
        clients = b", ".join(filter(None, (believed.get(b"x-forwarded-for"), self._sender.address)))
        added = FORWARDING % (clients, believed.get(b"x-forwarded-host") or authority, self.scheme)
        return b"".join([b"%b: %b\r\n" % (name.title(), believed[name]) for name in kept]) + added

    def _claimed_scheme(self) -> bytes | None:
        if not self._sender.trusted:
            return None
        claimed = _last(self._told.get(b"x-forwarded-proto", b"")).lower()
        if not claimed and (proto := _PROTO.search(_last(self._told.get(b"forwarded", b"")).lower())):
            claimed = proto[1]
        return {b"http": b"http", b"ws": b"http", b"https": b"https", b"wss": b"https"}.get(claimed)


def _last(values: bytes) -> bytes:
    """What the nearest proxy has added to a list."""
    return values.rpartition(b",")[2].strip()
