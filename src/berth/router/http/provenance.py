"""What a request's fields tell of where it comes from: through which proxies, and from which page.

Most requests have none of these fields, and cost one search. Here a field begins with its CRLF, as `syntax` gives it.
"""

import re

from berth.router.http.hosts import is_loopback, named_by
from berth.router.http.sender import Sender, on_loopback

# WSGI and CGI read `_` in a name as `-`.
_FORWARDING = rb"[fF](?i:orwarded)|[xX][-_](?i:forwarded[-_][^:]*|real[-_]ip)"
_OTHERS = rb"[aA](?i:te-target-actor)|[oO](?i:rigin)|[rR](?i:eferer)|[sS](?i:ec-fetch-site)|[vV](?i:ia)"
TELLING_FIELD = re.compile(rb"\r\n(?=[aAfFoOrRsSvVxX])(%b|%b): ([^\r]*)" % (_FORWARDING, _OTHERS))
_FORWARDING_FIELD = re.compile(rb"\r\n(%b): ([^\r]*)" % _FORWARDING)
_PROTO = re.compile(rb'(?:^|;)\s*proto="?(\w+)')
_PAGE = re.compile(rb"https?://([^/]+)")

FORWARDING = b"X-Forwarded-For: %b\r\nX-Forwarded-Host: %b\r\nX-Forwarded-Proto: %b\r\n"


class Provenance:
    def __init__(self, fields: bytes, sender: Sender) -> None:
        self._sender = sender
        self._told: dict[bytes, bytes] = {}
        for spelt, value in TELLING_FIELD.findall(fields):
            name = spelt.lower()
            self._told[name] = self._told[name] + b", " + value if name in self._told else value
        self.target_actor = self._told.get(b"ate-target-actor")
        self.proxied = b"via" in self._told or bool(_FORWARDING_FIELD.search(fields))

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
        return self._sender.secure or on_loopback(self._sender.address)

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

    def forward(self, passed: bytes, authority: bytes) -> tuple[bytes, bytes]:
        """What is left of the fields that pass, and the lines that the router adds."""
        address, told = self._sender.address, self._told
        if not self._sender.trusted:
            return _FORWARDING_FIELD.sub(b"", passed), FORWARDING % (address, authority, self.scheme)
        clients = b", ".join(filter(None, (told.get(b"x-forwarded-for"), address)))
        added = FORWARDING % (clients, told.get(b"x-forwarded-host") or authority, self.scheme)
        return _FORWARDING_FIELD.sub(_unless_rewritten, passed), added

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


def _unless_rewritten(field: re.Match[bytes]) -> bytes:
    name = field[1].lower()
    return b"" if b"_" in name or name in (b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto") else field[0]
