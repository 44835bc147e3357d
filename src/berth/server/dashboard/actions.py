"""Which of the dashboard's actions a token may take on an object. It asks the grant what the routes will ask it."""

from collections.abc import Callable
from typing import TypeVar

from berth.core.policy.base import policy_for
from berth.core.state.cluster import Cluster
from berth.model.api.status import Action
from berth.model.errors import Forbidden
from berth.model.names import Key, Kind
from berth.server.auth.grants import Grant

T = TypeVar("T")


def allowed_actions(cluster: Cluster, grant: Grant, key: Key, own_node: str | None) -> list[Action]:
    """Whatever state the object is in. It must be in memory."""
    actions = policy_for(cluster, key.kind).actions if _passes(grant.require_write, key) else ()
    # The others may apply the spec again, which takes every power over the host that it uses.
    if (record := cluster.objects.get(key)) and not _passes(grant.require_powers, record.manifest):
        return [action for action in actions if action is Action.DELETE]
    return [action for action in actions if action is not Action.DELETE or key != (Kind.NODE, "", own_node)]


def _passes(require: Callable[[T], None], subject: T) -> bool:
    try:
        require(subject)
    except Forbidden:
        return False
    return True
