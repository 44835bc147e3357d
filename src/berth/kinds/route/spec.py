"""A Route's manifest."""

from typing import Annotated

from msgspec import Meta

from berth.model.link.sites import SitePath
from berth.model.names import ROUTED, Key, Kind
from berth.model.spec.fields import Name, Spec
from berth.model.spec.manifests import Manifest

MAX_PATHS = 32


class RoutePath(Spec, frozen=True, kw_only=True):
    prefix: str = "/"
    """It matches whole segments, and the longest wins. The program gets the path unchanged."""
    to: Name
    """A ServiceAlias, a service, a stream or an actor of the Route's namespace. An alias hides the others."""
    port: str | None = None
    """A port of an alias or a service, by its number or its name; or the number of another port of a gVisor actor."""


class RouteTls(Spec, frozen=True, kw_only=True):
    """With neither field, the certificate is from the cluster's CA."""

    secret: Name | None = None
    """A Secret with the certificate and its issuers in `tls.crt`, and the key in `tls.key`, both in PEM."""
    acme: bool = False
    """Get the certificate from the server's `--acme-directory`. The host cannot be a wildcard."""


class RouteSpec(Spec, frozen=True, kw_only=True):
    host: str
    """A DNS name, or `*.` and a domain, where `*` is one label. One namespace holds a host."""
    paths: Annotated[tuple[RoutePath, ...], Meta(max_length=MAX_PATHS)] = ()
    """Up to 32. A wildcard with none names actors: `NAME.DOMAIN` and `PORT-NAME.DOMAIN`."""
    tls: RouteTls = RouteTls()
    allow_http: bool = False
    """Serve plain HTTP from other machines, which is otherwise redirected to HTTPS."""

    @property
    def site_paths(self) -> list[SitePath]:
        written = [SitePath(each.prefix, each.to.lower(), each.port, self.allow_http) for each in self.paths]
        return written or [SitePath("/", "", allow_http=self.allow_http)]


class Route(Manifest, frozen=True, kw_only=True):
    spec: RouteSpec

    def candidates(self, name: str) -> list[Key]:
        return [Key.of(kind, name, self.metadata.namespace) for kind in ROUTED]

    @property
    def targets(self) -> list[Key]:
        return [key for path in self.spec.paths for key in self.candidates(path.to)]

    @property
    def aliases(self) -> list[Key]:
        return [Key.of(Kind.SERVICE_ALIAS, path.to, self.metadata.namespace) for path in self.spec.paths]

    @property
    def secret(self) -> Key | None:
        return Key.of(Kind.SECRET, self.spec.tls.secret, self.metadata.namespace) if self.spec.tls.secret else None
