"""What the server and `berth e2b env` agree on: where E2B's protocol is served, and how a token is spelt as a key."""

import re
from contextlib import suppress
from ipaddress import ip_address

from berth.net.trust import without_pin

API_PATH = "/e2b/api"
SANDBOX_PATH = "/e2b/sandbox"
INTERPRETER_PORT = 49999

_TOKEN = re.compile(r"berth_([0-9a-f]{12})_([0-9a-f]{48})")
_KEY = re.compile(r"e2b_([0-9a-f]{12})([0-9a-f]{48})")


def key_of(token: str) -> str | None:
    """Many of E2B's clients take nothing but `e2b_` and lower-case hex. None for a token that is not stored."""
    match = _TOKEN.fullmatch(without_pin(token))
    return f"e2b_{match[1]}{match[2]}" if match else None


def token_of(key: str) -> str | None:
    match = _KEY.fullmatch(key)
    return f"berth_{match[1]}_{match[2]}" if match else None


def wildcard_domain(name: str, router_port: int) -> str:
    """The same as `domain`, in a namespace that has a wildcard Route."""
    return name if router_port == 443 else f"{name}:{router_port}"


def domain(namespace: str, host: str, router_port: int) -> str:
    """What a client puts after `PORT-ID.` to reach a sandbox's port, given the host at which it reaches the API."""
    with suppress(ValueError):
        ip_address(host)
        host = "localhost"  # No name can end in an address.
    return f"{namespace}.p.{host}:{router_port}"
