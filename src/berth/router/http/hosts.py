"""What a request's `Host`, or Substrate's header, says of the workload that it is for."""

import re
from functools import lru_cache
from typing import NamedTuple

from berth.router.errors import ParseError

MAX_AUTHORITY_BYTES = 300

_HOST = re.compile(rb"(?![\d.]+(?::|$))([\w-]{1,63}\.[\w-]{1,63})(?:\.p(\d{1,62}))?(\.[\w.-]*)?(:\d*)?")
_PORT_FIRST = re.compile(rb"(\d{1,5})-([\w-]{1,63}\.[\w-]{1,63})\.p(\.[\w.-]*)(:\d*)?")
"""`PORT-NAME.NAMESPACE.p.DOMAIN`, as E2B's clients write a host."""
_LOOPBACK = re.compile(rb"(?:localhost\.?|127(?:\.\d{1,3}){3}|\[::1\])(?::\d*)?")
_TARGET_ACTOR = re.compile(rb"([\w-]{1,63})/([\w-]{1,63})")
_UNRESOLVED = (None, b".p", b".actors.resources.substrate.ate.dev")


class Named(NamedTuple):
    host: str = ""
    """`NAME.NAMESPACE` in lower case, or empty."""
    port: int | None = None
    port_first: bool = False
    localhost: bool = False
    """No DNS server decides where it leads, so it is not another site's name that has been pointed at this machine."""
    bare: bool = False
    """It has no domain and no port, as when a program sets the header by itself."""


def named_by(authority: bytes) -> Named:
    return _named_by(authority) if len(authority) <= MAX_AUTHORITY_BYTES else Named()


@lru_cache(1024)
def _named_by(authority: bytes) -> Named:
    if turned := _PORT_FIRST.fullmatch(authority := authority.lower()):
        digits, host, domain, router_port = turned.groups()
    elif named := _HOST.fullmatch(authority):
        host, digits, domain, router_port = named.groups()
    else:
        return Named()
    if (port := int(digits) if digits else None) is not None and not 0 < port < 2**16:
        return Named(port=port)
    localhost = (domain or b"").endswith((b".localhost", b".localhost."))
    return Named(host.decode(), port, bool(turned), localhost, domain in _UNRESOLVED and router_port is None)


def named_by_target_actor(value: bytes, authority: bytes) -> Named:
    """`ate-target-actor`, beside which `Host` is only the router's address."""
    if not (target := _TARGET_ACTOR.fullmatch(value.lower())):
        raise ParseError("there must be one ate-target-actor, written NAMESPACE/ACTOR")
    return Named(f"{target[2].decode()}.{target[1].decode()}", localhost=is_loopback(authority))


def is_loopback(authority: bytes) -> bool:
    return bool(_LOOPBACK.fullmatch(authority.lower()))
