"""Who may do what through the API."""

import hashlib
from datetime import datetime
from enum import StrEnum

from msgspec import Struct


def node_hostname(node: str) -> str:
    """The name in a node's certificate. It is a hash, since a node's name need not be a valid DNS label."""
    return f"{hashlib.sha256(node.lower().encode()).hexdigest()[:32]}.node.berth"


class Role(StrEnum):
    ADMIN = "admin"
    EDITOR = "editor"
    VIEWER = "viewer"
    AGENT = "agent"

    def covers(self, needed: "Role") -> bool:
        """An admin can do all; an editor what a viewer can; an agent nothing but be a node."""
        return self is needed or self is Role.ADMIN or (self is Role.EDITOR and needed is Role.VIEWER)


class Power(StrEnum):
    """A way in which a workload reaches out of its sandbox, to the host."""

    PROCESS = "process"
    PODMAN = "podman"
    MOUNTS = "mounts"
    OCI = "oci"
    PORTS = "ports"


class TokenRequest(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    role: Role
    namespace: str | None = None
    name: str | None = None
    allow: frozenset[Power] = frozenset()


class NewToken(Struct, frozen=True):
    id: str
    token: str
    """Shown this once. The store keeps only its hash."""


class TokenView(Struct, frozen=True, kw_only=True, rename="camel"):
    id: str
    name: str | None
    role: Role
    namespace: str | None
    allow: list[Power]
    node: str | None
    """Set in a node's own credential."""
    node_deleted: bool
    created_at: datetime
    created_by: str | None
    """Null for the admin's token that the server makes at its start."""


class JoinRequest(Struct, frozen=True, kw_only=True, rename="camel"):
    name: str
    installation: str
    cluster: str | None = None
    """The cluster whose tasks the node holds, if it holds any's."""
    public_key: str


class Joined(Struct, frozen=True, kw_only=True):
    token: str
    authority: str
    certificate: str


class CertificateRequest(Struct, frozen=True, kw_only=True, rename="camel"):
    public_key: str


class Certified(Struct, frozen=True, kw_only=True):
    certificate: str
