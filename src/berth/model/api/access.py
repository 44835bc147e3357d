"""Who may do what through the API."""

import hashlib
from datetime import datetime
from enum import StrEnum

from msgspec import Struct

JOIN_TOKEN_TTL = "24h"
CREDENTIAL_DOMAIN = ".credential.berth"


def node_hostname(node: str) -> str:
    """The name in a node's certificate. It is a hash, since a node's name need not be a valid DNS label."""
    return f"{hashlib.sha256(node.lower().encode()).hexdigest()[:32]}.node.berth"


def credential_hostname(credential: str) -> str:
    """A second name in a node's certificate, by which it is revoked together with the credential that got it."""
    return credential + CREDENTIAL_DOMAIN


class Role(StrEnum):
    ADMIN = "admin"
    EDITOR = "editor"
    VIEWER = "viewer"
    METRICS = "metrics"
    AGENT = "agent"

    def covers(self, needed: "Role") -> bool:
        """Each role can do what those after it can, but only an admin what an agent can."""
        return self is needed or self is Role.ADMIN or needed in _INCLUDED.get(self, ())


_INCLUDED = {Role.EDITOR: (Role.VIEWER, Role.METRICS), Role.VIEWER: (Role.METRICS,)}


class Power(StrEnum):
    """A way in which a workload reaches out of its sandbox, to the host."""

    PROCESS = "process"
    PODMAN = "podman"
    MOUNTS = "mounts"
    OCI = "oci"
    PORTS = "ports"


class JoinLimits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A node that joins with such a token has these labels and no others, and at least these taints."""

    node: str = "*"
    """The name that it must have, in which `*` stands for any text."""
    labels: dict[str, str] = {}
    taints: dict[str, str] = {}


class TokenRequest(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    role: Role
    namespace: str | None = None
    name: str | None = None
    allow: frozenset[Power] = frozenset()
    ttl: str | None = None
    """A duration, or `never`. By default 24h for a join token, and otherwise never. No token outlives its maker."""
    join: JoinLimits | None = None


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
    join: JoinLimits | None
    suspended: bool
    """It has come out of a backup, and does not work until it is reinstated."""
    expires_at: datetime | None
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


class RouterCertificateRequest(Struct, frozen=True, kw_only=True, rename="camel"):
    public_key: str
    host: str | None = None
    """One of the hosts that need no Route. Null stands for the node's own name and address."""


class Certified(Struct, frozen=True, kw_only=True):
    certificate: str
