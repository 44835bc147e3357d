"""A Route's row, and that of its host's certificate. Times here are times of day, as a certificate's are."""

from msgspec import Struct

from berth.core.records.objects import SideRow, Stored
from berth.kinds.route.spec import Route
from berth.model.names import Key

CLUSTER, ACME = "cluster", "acme"


class RouteRecord(Stored, kw_only=True, tag="RouteRecord"):
    manifest: Route


class Source(Struct, frozen=True, omit_defaults=True):
    """Where a certificate comes from."""

    name: str
    """`CLUSTER`, `ACME` or `secret/NAME`."""
    version: str = ""
    """Of a Secret. Empty if that does not exist."""


class Certificate(Struct, frozen=True, kw_only=True, omit_defaults=True):
    source: Source
    issuer: str
    """Changes with the server's keys and settings, if those call for another certificate."""
    chain: str
    key: str
    """Sealed."""
    expires_at: float
    renew_at: float | None = None


class Failure(Struct, frozen=True, kw_only=True):
    """Of the last try at getting one."""

    source: Source
    issuer: str
    message: str
    count: int
    retry_at: float


class CertificateRecord(SideRow, kw_only=True, tag="CertificateRecord"):
    """Its id is the host. A failure leaves the certificate that it has, so a bad rotation takes nothing down."""

    route: Key
    held: Certificate | None = None
    failure: Failure | None = None
    challenges: dict[str, str] = {}

    @property
    def key(self) -> Key:
        return self.route
