"""The certificates that a router shows, by the host that a client asks for."""

import os
import ssl
from pathlib import Path

HTTP2 = "h2"


class Certificates:
    """A change applies to the next handshake. Open connections go on."""

    def __init__(self) -> None:
        self._contexts: dict[str, ssl.SSLContext] = {}

    def install(self, host: str, pem: bytes) -> None:
        """Add or replace the key and chain for `host`, or for the hosts one label below if it is `*.DOMAIN`.

        Raises `ssl.SSLError` if they cannot be used, and then changes nothing.
        """
        self._contexts[host] = context_showing(pem)

    def remove(self, host: str) -> None:
        self._contexts.pop(host, None)

    def find(self, host: str) -> ssl.SSLContext | None:
        return self._contexts.get(host) or self._contexts.get(f"*.{host.partition('.')[2]}")


def new_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")  # Of TLS 1.2's, those that HTTP/2 allows.
    context.set_alpn_protocols([HTTP2, "http/1.1"])
    return context


def context_showing(pem: bytes) -> ssl.SSLContext:
    context = new_context()
    with os.fdopen(os.memfd_create("certificate"), "wb", buffering=0) as file:  # `ssl` reads keys only from files.
        file.write(pem)
        # Without a password of its own, OpenSSL would ask the terminal for an encrypted key's.
        context.load_cert_chain(Path("/proc/self/fd", str(file.fileno())), password="")
    return context
