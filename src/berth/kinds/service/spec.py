"""A Service as users write it."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from berth.model.directory import Listing
from berth.model.errors import FieldPath
from berth.model.guards import Access, Guard
from berth.model.spec.fields import Labels, Name, Namespaces, Port, Priority, Spec, Tolerations
from berth.model.spec.manifests import Manifest
from berth.model.spec.tasks import TaskSpec
from berth.model.spec.workloads import Condition, Dependencies, Recovery, Restart


class Update(StrEnum):
    REPLACE = "replace"
    ROLLING = "rolling"


class ServiceSpec(Spec, frozen=True, kw_only=True):
    task: TaskSpec
    replicas: Annotated[int, Meta(ge=0, le=1000)] = 1
    """Several replicas on one `node` cannot have a fixed host port."""
    node: Name | None = None
    """The one node to run on. It cannot be combined with `nodeSelector`."""
    node_selector: Labels = {}
    tolerations: Tolerations = ()
    spread_by: str | None = None
    """A node label. Replicas are spread over its values first, and over nodes in any case."""
    restart: Restart = Restart.ALWAYS
    depends_on: Dependencies = {}
    update: Update = Update.REPLACE
    """`replace` stops the old replicas first. `rolling` stops each one once its successor is ready."""
    access: Access = Access.AUTO
    """With `auto`, a request by `NAME.NAMESPACE` needs its token from the internet, or from off loopback if the
    namespace has a Route. With `token`, every request does."""
    tcp_port: Port | None = None
    """A port at which every router passes plain TCP to a ready replica. The task itself cannot take it."""
    allow_from: Namespaces = ()
    """The other namespaces whose tasks may call it by name."""
    subdomain: Name | None = None
    """Gives each replica the host name `NAME-INDEX`, and lets tasks call it as `NAME-INDEX.SUBDOMAIN`."""
    port_names: Annotated[dict[str, Port], Meta(title="port names")] = {}
    """Names for its replicas' ports, which a ServiceAlias can use."""
    queue: Name | None = None
    """The Queue whose quota it uses. The default is its namespace's, if that has one."""
    priority: Priority = 0
    """Higher goes first. `priorityClass` can name a PriorityClass in its place."""
    priority_class: Name | None = None
    recovery: Recovery = Recovery()


class Service(Manifest, frozen=True, kw_only=True):
    spec: ServiceSpec

    @property
    def tasks(self) -> dict[FieldPath, TaskSpec]:
        return {("spec", "task"): self.spec.task}

    @property
    def depends_on(self) -> dict[str, Condition]:
        return self.spec.depends_on

    @property
    def listing(self) -> Listing:
        spec = self.spec
        return Listing(
            key=self.key,
            guard=Guard(spec.access),
            allow_from=spec.allow_from,
            labels=self.metadata.labels,
            port_names=spec.port_names,
            replicas=spec.replicas if spec.subdomain else min(spec.replicas, 1),
            subdomain=spec.subdomain and spec.subdomain.lower(),
        )

    @property
    def tcp_port(self) -> int | None:
        return self.spec.tcp_port


def runs_alike(one: ServiceSpec, other: ServiceSpec) -> bool:
    """Whether a replica of one is as good as a replica of the other, given the same Configs and Secrets."""

    def essence(spec: ServiceSpec) -> ServiceSpec:
        spec = replace(spec, access=Access.AUTO, allow_from=(), port_names={})
        return replace(spec, replicas=0, update=Update.REPLACE, spread_by=None, tcp_port=None, recovery=Recovery())

    return essence(one) == essence(other)
