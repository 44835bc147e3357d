"""What each namespace holds and stores, and the queue that its work goes to."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from berth.core.records.attempts import Attempt
from berth.core.records.cluster import Tally
from berth.core.state.nodes import Node
from berth.model.api.needs import WORKER
from berth.model.quantities import TASKS


class DefaultQueue(NamedTuple):
    name: str
    imposed: bool
    """A Quota names it. Otherwise it merely lists the namespace."""


class Tenants:
    """Each by namespace."""

    def __init__(self) -> None:
        self.queues: dict[str, DefaultQueue] = {}
        self.owners: dict[str, set[str]] = {}
        """By queue instead, the namespaces whose Quotas name it."""
        self.held: dict[str, dict[str, int]] = {}
        """The claims and the workers of its live attempts."""
        self.tallies: dict[str, Tally] = {}
        self.log_bytes: Counter[str] = Counter()
        self.log_nodes: Counter[str] = Counter()
        """How many nodes have some of those."""

    def count(self, attempt: Attempt, sign: int) -> None:
        held = self.held.setdefault(namespace := attempt.launch.workload.namespace, {})
        for resource, claimed in holdings_of(attempt).items():
            if total := held.pop(resource, 0) + sign * claimed:
                held[resource] = total
        if TASKS not in held:
            del self.held[namespace]

    def note_logs(self, node: Node, log_bytes: dict[str, int]) -> None:
        if log_bytes != (before := node.log_bytes):
            node.log_bytes = log_bytes
            self.log_bytes = self.log_bytes + Counter(log_bytes) - Counter(before)
            self.log_nodes = self.log_nodes + Counter(log_bytes.keys()) - Counter(before.keys())


def holdings_of(attempt: Attempt) -> dict[str, int]:
    return attempt.claims | {WORKER + pool: 1} if attempt.pool and (pool := attempt.held_pool) else attempt.claims


def admits(namespace: str, listed: Collection[str] | None, owners: Collection[str]) -> bool:
    """A queue belongs to those that it lists and those whose Quotas name it. With neither, it is anyone's."""
    return namespace in owners or (namespace in listed if listed else not owners)
