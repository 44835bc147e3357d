"""What waiting work needs of nodes, and the room that nodes have, as told to whatever supplies them."""

from msgspec import field

from berth.model.api.status import View
from berth.model.quantities import Amounts

WORKER = "worker:"
"""A worker of a pool that names no size is claimed as a resource, of which each node has its share."""


class Choice(View, kw_only=True):
    """Nodes that would do."""

    selector: dict[str, str] = field(default_factory=dict)
    tolerations: tuple[str, ...] = ()


class Part(View, kw_only=True):
    """`count` identical attempts. Amounts are in thousandths for CPUs, and otherwise in bytes or units."""

    count: int
    claims: Amounts
    runtime: str
    choices: list[Choice]
    """One for each flavor that has the quota, best first."""
    within: str | None = None
    """A label whose value their nodes must share."""


class Need(View, kw_only=True):
    """`copies` workloads, each of which starts with all its parts or not at all."""

    parts: list[Part]
    copies: int = 1
    within: str | None = None


class NodeRoom(View, kw_only=True):
    name: str
    labels: dict[str, str] = field(default_factory=dict)
    taints: dict[str, str] = field(default_factory=dict)
    runtimes: frozenset[str] = frozenset()
    free: Amounts = field(default_factory=dict)
    """Of each resource that waiting work claims, once what is stopping has stopped."""
    busy: bool = False
    open: bool = True
    """It is not cordoned, set aside, leaving or lost."""
    connected: bool = True
    absent: bool = False
    """It has said that it leaves, or its lease has ended."""


class Needs(View, kw_only=True):
    waiting: list[Need]
    nodes: list[NodeRoom]
