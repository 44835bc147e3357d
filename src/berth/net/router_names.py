"""The names in a router's own certificates: those for the hosts that need no Route."""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from berth.model.link.messages import NodeInfo

LOCAL_DOMAIN = "localhost"
MAX_NAME_CHARS = 200

_LABEL = r"[a-z0-9_-]{1,63}"


def own_hosts(node: NodeInfo) -> list[str]:
    """Where its router listens, and what it advertises."""
    hosts = (urlsplit(node.router or "").hostname, node.peer.host if node.peer else None)
    return list(dict.fromkeys(host.lower().removesuffix(".") for host in hosts if host))


def domains_of(hosts: Iterable[str]) -> set[str]:
    """Nothing is below an address."""
    return {LOCAL_DOMAIN, *(host for host in hosts if not (":" in host or host.rpartition(".")[2].isdigit()))}


def certified_name(host: str, domains: Iterable[str]) -> str | None:
    """What covers `NAME.NAMESPACE.DOMAIN`, also with `p` or `pPORT` before the domain. None for any other host.

    That is a wildcard for the name, so that a namespace needs one certificate. Clients match none against a "_".
    """
    below = "|".join(map(re.escape, domains))
    form = re.fullmatch(rf"(?:\*|{_LABEL})(\.{_LABEL}(?:\.p([1-9][0-9]{{0,4}})?)?\.(?:{below}))", host)
    if not form or int(form[2] or 0) >= 2**16:
        return None
    name = host if "_" in host else f"*{form[1]}"
    return name if len(name) <= MAX_NAME_CHARS else None


def covers(name: str, host: str) -> bool:
    return name in (host, f"*.{host.partition('.')[2]}")
