"""How clients and agents come to trust a server, with nothing but a token and the standard library.

A token ends in a pin: a hash of the certificate of the cluster's authority. Its holder fetches that certificate
over a connection that it does not trust and sends nothing on, checks it against the pin, and only then opens the
connection that carries the token. There it asks for `SERVER_NAME`, which the authority gives to the server alone,
so the address may be anything that leads there.

A token for one namespace names that before the pin, so that a client knows where to look without asking. The server
reads neither part.
"""

import hashlib
import os
import re
import ssl
from contextlib import suppress

from berth.model.errors import Unauthorized
from berth.net.addresses import ServerAddress
from berth.net.socket_owners import owner_of

SERVER_NAME = "server.berth"
ROUTER_NAME = "router.berth"
AUTHORITY_PATH = "/v1/ca"
MAX_AUTHORITY_BYTES = 16 * 1024

_PIN_DIGITS = 32
_NAMESPACE = re.compile(r"berth_\w+-([\w-]{1,63})(?:\.|$)", re.ASCII)


def pin_of_authority(certificate: str) -> str:
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).hexdigest()[:_PIN_DIGITS]


def with_pin(token: str, pin: str, namespace: str | None = None) -> str:
    return f"{without_pin(token)}{f'-{namespace}' if namespace else ''}.{pin}"


def without_pin(token: str) -> str:
    """Nor its namespace: just the secret."""
    return token.partition(".")[0].partition("-")[0]


def namespace_in(token: str) -> str | None:
    return named[1] if (named := _NAMESPACE.match(token)) else None


def pin_in(token: str) -> str:
    return token.partition(".")[2]


def require_pin(token: str) -> str:
    if len(pin := pin_in(token)) != _PIN_DIGITS:
        mend = "Copy the whole of it, or make another with `berth token create`."
        raise Unauthorized(f"The token does not end in the pin of a server's certificate, so it was not sent. {mend}")
    return pin


def needs_tls(server: ServerAddress) -> bool:
    """Another user's program may have taken a port on loopback, unless the kernel says that it is ours or root's."""
    if server.tls or (listener := owner_of((server.host, server.port))) is None:
        return True
    return listener.uid not in (0, os.geteuid())


def unverified_context() -> ssl.SSLContext:
    """For fetching the authority's certificate, and for nothing else."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def pinned_context(offered: bytes, pin: str, server: str) -> ssl.SSLContext:
    """A context that trusts the authority on offer, if that is the pinned one."""
    with suppress(ValueError, ssl.SSLError):
        if pin_of_authority(certificate := offered.decode()) == pin:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            # The very bytes that were hashed: the text around them might hold a second certificate.
            context.load_verify_locations(cadata=ssl.PEM_cert_to_DER_cert(certificate))
            return context
    raise Unauthorized(
        f"The server at {server} is not the one that made this token: its certificate does not match the token's "
        "pin, so the token was not sent. Check the address, or get a token from that server."
    )
