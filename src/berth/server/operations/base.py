"""What an operation is made of: the context that it is given, and the decorators that check the caller's grant."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Annotated, Any, TypeVar, cast

from msgspec import Meta

from berth.model.api.access import Role
from berth.model.errors import Invalid
from berth.model.link.metrics import Histogram
from berth.model.names import Key, Kind, check_name
from berth.server.auth.authority import Authority
from berth.server.auth.derived_tokens import ActorTokens
from berth.server.auth.grants import Grant
from berth.server.auth.keyring import Keyring
from berth.server.auth.sign_in_codes import SignInCodes
from berth.server.auth.tokens import Tokens
from berth.server.builds.registry import Builds
from berth.server.control.loop import ControlLoop
from berth.server.disks import ServerDisks
from berth.server.nodes.keep_awake import KeepAwakeCommands
from berth.server.nodes.tunnels import Tunnels
from berth.server.snapshot_store import SnapshotStore
from berth.server.stored_trees import StoredTrees
from berth.server.turns import Turns

T = TypeVar("T")

ALL_NAMESPACES = "*"
HEARTBEAT_S = 15.0

Seconds = Annotated[float, Meta(ge=0, le=10 * 365 * 86400)]
Count = Annotated[int, Meta(ge=0, le=2**62)]

Chunks = AsyncGenerator[bytes, None]
Batches = AsyncGenerator[list[T] | None, None]
"""None is a heartbeat, which comes at least every `HEARTBEAT_S` while there is nothing new."""

AnyOperation = Callable[..., Any]
F = TypeVar("F", bound=AnyOperation)


@dataclass(kw_only=True)
class Context:
    """The parts of a running server."""

    control: ControlLoop
    tokens: Tokens
    actor_tokens: ActorTokens
    keyring: Keyring
    authority: Authority
    snapshots: SnapshotStore
    tunnels: Tunnels
    builds: Builds
    address: str
    local_address: str
    """Where this machine reaches the API, which others may do at `address` only."""
    disks: ServerDisks
    loop_lag: Histogram
    own_node: str | None = None
    """Under `berth up`, the node without which this server cannot take work."""
    standbys: Callable[[], list[str] | None] = lambda: None
    """The other servers' addresses. None on a database that only one can use."""
    database_warnings: Callable[[], list[str]] = list
    sign_in_codes: SignInCodes = field(default_factory=SignInCodes)
    stored_trees: StoredTrees = field(default_factory=StoredTrees)
    keep_awake: KeepAwakeCommands = field(default_factory=KeepAwakeCommands)
    turns: Turns = field(default_factory=Turns)


@dataclass(frozen=True)
class Access:
    role: Role
    node_only: bool = False
    cluster_wide: bool = False
    on_key: Callable[[Grant, Key], None] | None = None
    """Set if the operation's first own argument is an object's key."""
    kind: Kind | None = None
    """The only kind that this key may have."""

    def check_role(self, grant: Grant) -> None:
        """The part that needs no arguments, so that an adapter may refuse a caller before it parses any."""
        grant.require(self.role)
        if self.node_only:
            grant.require_node()

    def __call__(self, function: F) -> F:
        @wraps(function)
        def operation(context: Context, grant: Grant, /, *arguments: Any, **options: Any) -> Any:
            self.check_role(grant)
            if self.cluster_wide:
                grant.require_cluster()
            if self.on_key:
                self.on_key(grant, key := arguments[0])
                if self.kind not in (None, key.kind):
                    raise Invalid(f"{key} is no {self.kind}.")
            return function(context, grant, *arguments, **options)

        OPERATIONS[operation] = self
        return cast(F, operation)


OPERATIONS: dict[AnyOperation, Access] = {}


def requires(role: Role, *, node_only: bool = False, cluster_wide: bool = False) -> Access:
    """`node_only` takes a node's own credential, and `cluster_wide` a grant that is not limited to a namespace."""
    return Access(role, node_only, cluster_wide)


def reads(kind: Kind | None = None, role: Role = Role.VIEWER) -> Access:
    """The caller must be allowed to see the object."""
    return Access(role, on_key=lambda grant, key: grant.require_read(key.kind, key.namespace), kind=kind)


def writes(kind: Kind | None = None) -> Access:
    """The caller must be allowed to change the object."""
    return Access(Role.ADMIN if kind and not kind.namespaced else Role.EDITOR, on_key=Grant.require_write, kind=kind)


def require_scope(grant: Grant, namespace: str, kind: Kind | None = None) -> str | None:
    """Check that the caller may list a namespace, or one kind in it. Returns its name in a key, or None for all."""
    everywhere = namespace == ALL_NAMESPACES or (kind and not kind.namespaced)
    scope = None if everywhere else check_name(namespace).lower()
    grant.require_read(kind, scope)
    return scope
