"""A site: all that a router needs in order to serve the host of one or more Routes."""

from msgspec import Struct

WILDCARD = "*."


class SitePath(Struct, frozen=True, omit_defaults=True):
    prefix: str
    to: str
    """The name of an alias or a workload. Empty if a wildcard's first label names it."""
    port: str | None = None
    """A number or a name."""
    allow_http: bool = False


class Site(Struct, frozen=True, omit_defaults=True):
    namespace: str
    paths: tuple[SitePath, ...]
    chain: str = ""
    """Its certificate and that one's issuers, in PEM."""
    key: str = ""
    """Sealed, until it leaves the server."""
    challenges: dict[str, str] = {}
    """ACME's HTTP-01 answers, by token."""


class SiteChanges(Struct, frozen=True, omit_defaults=True):
    version: int
    """Counts the changes in this run of the server."""
    sites: dict[str, Site | None] = {}
    """By host. None is one that is gone."""
    whole: bool = False
    """There are no others."""


def wildcard_over(host: str) -> str:
    """The wildcard that matches a host. As in a certificate, it stands for exactly one label."""
    return WILDCARD + host.partition(".")[2]
