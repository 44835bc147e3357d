"""What a token allows: a role, in one namespace or all, and powers over the host."""

from collections.abc import Iterator

import msgspec

from berth.core.status.redaction import redact
from berth.model.api.access import JoinLimits, Power, Role, TokenRequest, TokenView
from berth.model.api.status import Object, moment
from berth.model.errors import Forbidden, Unavailable
from berth.model.names import Key, Kind, Trait
from berth.model.spec.manifests import Manifest
from berth.model.spec.tasks import CompanionSpec, TaskSpec

# The ways in which Podman and skopeo name an image that is on the host, and not in a registry.
_HOST_TRANSPORTS = tuple(
    f"{name}:"
    for name in "oci oci-archive dir docker-archive docker-daemon containers-storage ostree sif tarball".split()  # noqa: SIM905
)


class Grant(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An authenticated caller, and what it may do. It is also a token's row in the store."""

    id: str
    digest: str
    role: Role
    namespace: str | None = None
    name: str | None = None
    allow: frozenset[Power] = frozenset()
    created_at: float
    created_by: str | None = None
    expires_at: float | None = None
    suspended: bool = False
    """It has come out of a backup, and may have been revoked since that was made."""
    join: JoinLimits | None = None
    """In a join token, and in the credentials that it was traded for."""

    node: str = ""
    """In a node's own credential, its name in lower case."""
    installation: str = ""
    node_deleted: bool = msgspec.field(default=False, name="dismissed")
    """The credential stays, so that the node can be told that it was deleted."""
    revoked_at: float | None = None
    """Of a node's credential, whose certificates routers must refuse until they expire."""
    attempt: str = ""
    """In a workload's token, which is never stored, the attempt that it ends with."""

    @property
    def who(self) -> str:
        """Any number of tokens may have one name. A workload's, which is not stored, has a name of its own."""
        if self.name and self.digest:
            return f"{self.name}#{self.id}"
        return self.name or self.id

    @property
    def is_cluster_admin(self) -> bool:
        return self.role is Role.ADMIN and self.namespace is None

    @property
    def powers(self) -> frozenset[Power]:
        """The admin of one namespace has none by right, since each leads out of that namespace."""
        if self.is_cluster_admin:
            return frozenset(Power)
        # Either runtime can take a host's port unasked.
        return self.allow | {Power.PORTS} if self.allow & {Power.PROCESS, Power.PODMAN} else self.allow

    def require(self, role: Role) -> None:
        if not self.role.covers(role):
            raise Forbidden(f"This needs the role {role}, and the token has the role {self.role}.")

    def require_node(self) -> None:
        if not self.node:
            raise Forbidden("This needs a node's own credential, which `berth agent` gets when it joins.")
        if self.suspended:
            raise Unavailable("The database was restored from a backup, and that has not been confirmed.")

    def require_namespace(self, namespace: str | None) -> None:
        """None stands for every namespace."""
        if self.namespace not in (None, namespace):
            mend = f"Name it with `-n {self.namespace}`, or with `namespace=` in Python."
            raise Forbidden(f'This token is for the namespace "{self.namespace}" only. {mend}')

    def require_cluster(self) -> None:
        """For what lies outside any namespace, so that naming one would not help."""
        if self.namespace:
            raise Forbidden(f'This token is for the namespace "{self.namespace}" only. This needs one for all of them.')

    def require_read(self, kind: Kind | None, namespace: str | None) -> None:
        # Every namespace may see nodes and pools, but a worker names an actor of any namespace.
        if kind is None or kind.namespaced:
            self.require_namespace(namespace or None)
        elif Trait.CROSS_NAMESPACE in kind.traits:
            self.require_cluster()

    def redact(self, shown: Object) -> Object:
        """Takes out of a fresh view what is not for this token."""
        return redact(shown, self.namespace)

    def require_write(self, key: Key) -> None:
        if Trait.IMPOSED in key.kind.traits and not self.is_cluster_admin:
            raise Forbidden(f"Only an admin of all namespaces may change {key}.")
        self.require(Role.EDITOR if key.kind.namespaced else Role.ADMIN)
        if key.kind.namespaced:
            self.require_namespace(key.namespace)
        else:
            self.require_cluster()

    def require_powers(self, manifest: Manifest) -> None:
        if lacking := {power: use for power, use in _powers_used(manifest) if power not in self.powers}:
            raise Forbidden(
                f"{manifest.key} uses {' and '.join(lacking.values())}, which is power over the host that this token "
                f"lacks. Use plain `runtime: gvisor`, or ask an admin for a token with `--allow {','.join(lacking)}`."
            )

    def require_no_escalation(self, request: TokenRequest) -> None:
        """Nobody makes a token that can do what their own cannot."""
        self.require_namespace(request.namespace and request.namespace.lower())
        if beyond := request.allow - self.powers:
            raise Forbidden(f"This token cannot allow {', '.join(sorted(beyond))}, which it is not allowed itself.")

    def view(self) -> TokenView:
        return TokenView(
            id=self.id,
            name=self.name,
            role=self.role,
            namespace=self.namespace,
            allow=sorted(self.powers),
            node=self.node or None,
            node_deleted=self.node_deleted,
            join=self.join,
            suspended=self.suspended,
            expires_at=None if self.expires_at is None else moment(self.expires_at),
            created_at=moment(self.created_at),
            created_by=self.created_by,
        )


def _powers_used(manifest: Manifest) -> Iterator[tuple[Power, str]]:
    """An Actor uses none, though one with `env` takes its template's. Nor is `user` one, inside a sandbox."""
    for task in manifest.tasks.values():
        yield from _powers_of_task(task)
    if manifest.tcp_port:
        yield Power.PORTS, "a host's port"


def _powers_of_task(task: TaskSpec) -> Iterator[tuple[Power, str]]:
    if power := task.runtime_can.power:
        yield power, f"the {task.runtime} runtime"
    if task.podman_options and power is not Power.PODMAN:
        yield Power.PODMAN, "podmanOptions"
    programs: list[TaskSpec | CompanionSpec] = [task, *task.init, *task.companions]
    if any(each.mounts for each in programs):
        yield Power.MOUNTS, "a host's folder"
    if any(each.image and each.image.lower().startswith(_HOST_TRANSPORTS) for each in programs):
        yield Power.OCI, "an image from the host's disk"
    if task.ports:
        yield Power.PORTS, "a host's port"
