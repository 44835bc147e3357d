"""Which of the dashboard's actions a token may take on an object. It asks the grant what the routes will ask it."""

from collections.abc import Callable
from enum import StrEnum
from typing import TypeVar

from berth.core.state import Cluster
from berth.model.errors import Forbidden
from berth.model.names import Key, Kind
from berth.server.auth.grants import Grant

T = TypeVar("T")


class Action(StrEnum):
    SUSPEND = "suspend"
    RESUME = "resume"
    SCALE = "scale"
    CORDON = "cordon"
    UNCORDON = "uncordon"
    DRAIN = "drain"
    DELETE = "delete"


_OPERATIONS = {Kind.ACTOR: [Action.SUSPEND, Action.RESUME], Kind.NODE: [Action.CORDON, Action.UNCORDON, Action.DRAIN]}
_APPLIES = {Kind.JOB: [Action.SUSPEND, Action.RESUME], Kind.SERVICE: [Action.SCALE], Kind.STREAM: [Action.SCALE]}
"""These apply the spec again, which takes every power over the host that it uses."""


def allowed_actions(cluster: Cluster, grant: Grant, key: Key, own_node: str | None) -> list[Action]:
    """Whatever state the object is in. It must be in memory."""
    if key.kind is Kind.WORKER or not _passes(grant.require_write, key):
        return []
    actions = list(_OPERATIONS.get(key.kind, ()))
    if key.kind in _APPLIES and _passes(grant.require_powers, cluster.objects[key].manifest):
        actions += _APPLIES[key.kind]
    if not (key.kind is Kind.NODE and key.name == own_node):
        actions.append(Action.DELETE)
    return actions


def _passes(require: Callable[[T], None], subject: T) -> bool:
    try:
        require(subject)
    except Forbidden:
        return False
    return True
