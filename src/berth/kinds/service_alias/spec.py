"""A ServiceAlias as users write it."""

from berth.model.directory import Listing
from berth.model.spec.fields import Labels, Name, Namespaces, Port, Spec
from berth.model.spec.manifests import Manifest


class AliasPort(Spec, frozen=True, kw_only=True):
    port: Port
    """The port that callers use."""
    name: str | None = None
    """A Route can use it in place of the number."""
    target_port: str | None = None
    """A number, or one of a service's `portNames`. The default is `port`."""


class ServiceAliasSpec(Spec, frozen=True, kw_only=True):
    """A name by which tasks call other workloads, like a Kubernetes Service. Set `selector` or `to`."""

    selector: Labels = {}
    """It leads to the services of its namespace that have all these labels."""
    to: Name | None = None
    """It leads to this service, stream or actor."""
    ports: tuple[AliasPort, ...] = ()
    """Up to 100. No other port is then open. With none, every port leads to itself."""
    headless: bool = False
    """It resolves to the address of each replica that has a `subdomain`. Only Routes then go by `ports`."""
    allow_from: Namespaces = ()
    """The other namespaces whose tasks may call it."""


class ServiceAlias(Manifest, frozen=True, kw_only=True):
    spec: ServiceAliasSpec

    @property
    def listing(self) -> Listing:
        spec = self.spec
        return Listing(
            key=self.key,
            allow_from=spec.allow_from,
            port_names={each.name: each.port for each in spec.ports if each.name},
            selector=spec.selector,
            to=spec.to and spec.to.lower(),
            ports={each.port: each.target_port or str(each.port) for each in spec.ports},
            headless=spec.headless,
        )
