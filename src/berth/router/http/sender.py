"""What a connection tells of the client at its other end. No header can change it."""

from msgspec import Struct


class Sender(Struct, frozen=True):
    address: bytes
    secure: bool = False
    """Whether it speaks TLS."""
    server_name: str | None = None
    """The host that its handshake asked for, in small letters. A request may name another."""
