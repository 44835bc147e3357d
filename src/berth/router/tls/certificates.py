"""The certificates that a router shows, by the host that a client asks for."""

import os
import ssl
from pathlib import Path
from typing import Protocol, cast

HTTP2 = "h2"


class Issuer(Protocol):
    """Has the certificates for hosts that no installed one covers. A host of None is a client that names none."""

    def find(self, host: str | None) -> ssl.SSLContext | None: ...

    def lacks(self, host: str | None) -> bool:
        """Whether `obtain` could find a better one than `find` has."""

    async def obtain(self, host: str | None) -> None: ...


class Session(ssl.SSLObject):
    server_name: str | None = None
    may_wait = False
    waits = False
    """Its handshake was broken off, for want of a certificate that can be obtained."""


class Certificates:
    """A change applies to the next handshake. Open connections go on."""

    def __init__(self) -> None:
        self.issuer: Issuer | None = None
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._first = new_context()  # Every handshake begins here, so one key seals all session tickets.
        self._first.sslobject_class, self._first.sni_callback = Session, self._choose

    def install(self, host: str, pem: bytes) -> None:
        """Add or replace the key and chain for `host`, or for the hosts one label below if it is `*.DOMAIN`.

        Raises `ssl.SSLError` if they cannot be used, and then changes nothing.
        """
        self._contexts[host] = context_showing(pem)

    def remove(self, host: str) -> None:
        self._contexts.pop(host, None)

    def find(self, host: str) -> ssl.SSLContext | None:
        return self._contexts.get(host) or self._contexts.get(f"*.{host.partition('.')[2]}")

    def new_session(self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *, may_wait: bool) -> Session:
        session = cast(Session, self._first.wrap_bio(incoming, outgoing, server_side=True))
        session.may_wait = may_wait
        return session

    async def obtain(self, host: str | None) -> None:
        if self.issuer:
            await self.issuer.obtain(host)

    def _choose(self, connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> int | None:
        session = cast(Session, connection)
        host = session.server_name = name.lower().removesuffix(".") if name else None
        context = self.find(host) if host else None
        if not context and self.issuer:
            session.waits = session.may_wait and self.issuer.lacks(host)
            context = None if session.waits else self.issuer.find(host)
        if not context:
            return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
        session.context, session.may_wait = context, False
        return None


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
