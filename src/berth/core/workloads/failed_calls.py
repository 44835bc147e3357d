"""Calls by name that have lately failed, as their callee's events and `berth why` show them.

Only the latest of each fault is kept for a callee, in memory, and a change to the callee's spec makes it old news.
"""

import math
from typing import assert_never

from berth.core.records.objects import Stored
from berth.core.state.cluster import Cluster
from berth.core.state.indexes import Sighting
from berth.core.workloads import routing
from berth.model.directory import CallFault, FailedCall
from berth.model.names import Key, Kind
from berth.model.quantities import show_seconds

REMEMBERED_S = 300.0
"""Also the least time between two events for one callee and fault."""


def take(cluster: Cluster, call: FailedCall) -> None:
    if (callee := _callee_of(cluster, call)) is None or callee.key.kind.dormant:
        return
    sightings = cluster.routes.failed_calls.setdefault(callee.key, {})
    told_at = sightings[call.fault].told_at if call.fault in sightings else -math.inf
    if cluster.now >= told_at + REMEMBERED_S:
        cluster.record_event(callee.key, "CallFailed", _describe(call))
        told_at = cluster.now
    sightings[call.fault] = Sighting(call, callee.generation, cluster.now, told_at)


def _callee_of(cluster: Cluster, call: FailedCall) -> Stored | None:
    """An alias hides the service of its name, but only a workload can refuse a connection."""
    name, _, namespace = call.host.partition(".")
    alias = cluster.objects.get(Key.of(Kind.SERVICE_ALIAS, name, namespace))
    return alias if alias and call.fault is not CallFault.REFUSED else routing.find(cluster, call.host)


def explain(cluster: Cluster, callee: Stored) -> list[str]:
    return [_with_age(cluster, each) for each in _recent(cluster, callee)]


def refusal_by(cluster: Cluster, host: str) -> tuple[int, str] | None:
    """The port at which a workload has lately refused a call, and that in words."""
    if callee := routing.find(cluster, host):
        for each in _recent(cluster, callee):
            if each.call.fault is CallFault.REFUSED:
                return each.call.port, f"{callee.key}: {_with_age(cluster, each)}"
    return None


def _recent(cluster: Cluster, callee: Stored) -> list[Sighting]:
    found = cluster.routes.failed_calls.get(callee.key, {}).values()
    return [
        each for each in found if each.generation == callee.generation and cluster.now < each.seen_at + REMEMBERED_S
    ]


def _with_age(cluster: Cluster, sighting: Sighting) -> str:
    return f"{_describe(sighting.call)} That was seen {show_seconds(cluster.now - sighting.seen_at)} ago."


def _describe(call: FailedCall) -> str:
    match call.fault:
        case CallFault.REFUSED:
            mend = "Check the caller's port or the alias's `targetPort`, and that the program listens at 0.0.0.0."
            return f"A call to its port {call.port} was refused, as nothing listened there. {mend}"
        case CallFault.NO_SUCH_PORT:
            return f"A call to its port {call.port} was refused, as that leads nowhere. Check its `ports` and selector."
        case CallFault.NOT_OPEN:
            return "A call was not allowed, as it came from a namespace that is not in its `allowFrom`."
        case CallFault.NOT_LISTED:
            return "A call was not allowed, as it came from an actor whose template does not list it in `calls`."
        case _:
            assert_never(call.fault)
