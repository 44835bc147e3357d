"""Which names the authority gives a node's router. None of them is a server's, or one of Berth's own."""

from collections.abc import Iterable

from berth.model.errors import Forbidden
from berth.model.link.messages import NodeInfo
from berth.net.addresses import WILDCARDS, ServerAddress, check_host
from berth.net.router_names import LOCAL_DOMAIN, certified_name, covers, domains_of, own_hosts

_LOCAL_HOSTS = (LOCAL_DOMAIN, *WILDCARDS.values())
_RESERVED = "berth"
"""The last label of the server's name and of the nodes', which are all that Berth's own clients check."""


def names_for_router(node: NodeInfo, host: str | None, servers: Iterable[str], *, is_server: bool) -> list[str]:
    """For `host`, or without one for the node itself. Under `berth up` the router is the server, at its addresses."""
    own = [check_host(name) for name in own_hosts(node) if name.rpartition(".")[2] != _RESERVED]
    taken = {*_LOCAL_HOSTS, *(ServerAddress.parse(server).host for server in servers)}
    if host is None:
        return list(dict.fromkeys([*own, *_LOCAL_HOSTS])) if is_server else [name for name in own if name not in taken]
    name = certified_name(host, domains_of(own))
    if name is None or any(covers(name, server) for server in taken):
        raise Forbidden(f'"{host[:80]}" is not a host of this node\'s router.')
    return [name]
