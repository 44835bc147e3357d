"""TLS to a router, for any library that takes an `ssl.SSLContext`."""

import ssl
from typing import Any
from urllib.parse import urlsplit

from berth.net.addresses import is_loopback
from berth.net.trust import ROUTER_NAME


class _RouterContext(ssl.SSLContext):
    """It asks for the name that every router has, whatever address its caller has dialled."""

    def wrap_socket(self, sock: Any, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        options["server_hostname"] = ROUTER_NAME
        return super().wrap_socket(sock, *arguments[:3], **options)

    def wrap_bio(self, incoming: Any, outgoing: Any, *arguments: Any, **options: Any) -> ssl.SSLObject:
        options["server_hostname"] = ROUTER_NAME
        return super().wrap_bio(incoming, outgoing, *arguments[:1], **options)


def secured(router: str) -> str:
    """A router's URL as its node gives it, with TLS unless it is on loopback. One port takes both."""
    url = urlsplit(router)
    return router if is_loopback(url.hostname or "") else url._replace(scheme="https").geturl()


def router_context(authority: str) -> ssl.SSLContext:
    """Trusts the routers of the cluster with this authority, and nothing else."""
    context = _RouterContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority)
    return context
