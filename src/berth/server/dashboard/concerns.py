"""What an operator should look at first: which statuses count as failing or as waiting, grouped by their cause."""

from datetime import datetime, timedelta
from enum import StrEnum

from berth.model.api.status import NodeStatus, Reason, State, Status, View
from berth.model.names import Key, Kind

MAX_GROUPS = 50
MAX_NAMES = 3
SLOW_AFTER = timedelta(seconds=10)
"""A start or a stop is no news until it has taken this long."""

_FAULTS = {
    Reason.EXITED,
    Reason.OUT_OF_MEMORY,
    Reason.TOO_MANY_PROCESSES,
    Reason.OUT_OF_DISK,
    Reason.UNHEALTHY,
    Reason.NOT_ANSWERING,
    Reason.START_FAILED,
    Reason.RESTORE_FAILED,
    Reason.SNAPSHOT_UNFIT,
    Reason.SUSPEND_FAILED,
    Reason.USER_CODE_FAILED,
    Reason.DROPPING,
    Reason.DEPENDENCY_FAILED,
    Reason.TEMPLATE_FAILED,
    Reason.ACCEPT_TIMEOUT,
    Reason.HOST_ERROR,
    Reason.SNAPSHOT_UNAVAILABLE,
    Reason.NODE_LOST,
    Reason.INTERNAL_ERROR,
    Reason.SET_ASIDE,
    Reason.POOLS_UNFIT,
    Reason.QUEUE_UNUSABLE,
}
_DELAYS = {
    Reason.NO_CAPACITY,
    Reason.WAITING_FOR_DEPENDENCY,
    Reason.WAITING_FOR_QUOTA,
    Reason.WAITING_FOR_PREEMPTION,
    Reason.EXCEEDS_QUOTA,
    Reason.NOT_READY,
    Reason.DRAINING,
}
_UNDER_WAY = (State.STARTING, State.STOPPING, State.RESUMING, State.SUSPENDING)


class Standing(StrEnum):
    FAILING = "failing"
    WAITING = "waiting"
    WELL = "well"


def standing_of(status: Status, now: datetime, *, stateful: bool) -> Standing:
    if isinstance(status, NodeStatus) and status.reason is Reason.NODE_LEFT:
        return Standing.WELL  # It was asked to.
    if status.state in (State.FAILED, State.CRASHED, State.UNRESPONSIVE, State.UNKNOWN):
        return Standing.FAILING
    # What is stateful goes on telling of its last rollback, although it is well again.
    if status.reason in _FAULTS and (not stateful or _is_failing_now(status)):
        return Standing.FAILING
    if status.state is State.PENDING or status.reason in _DELAYS:
        return Standing.WAITING
    slow = any(each.state in _UNDER_WAY and now - each.since > SLOW_AFTER for each in status.instances)
    return Standing.WAITING if slow else Standing.WELL


def _is_failing_now(status: Status) -> bool:
    return status.state is State.PENDING or status.reason in (Reason.SUSPEND_FAILED, Reason.NOT_ANSWERING)


class Concern(View, kw_only=True):
    """Objects of one kind and namespace that have one and the same cause."""

    kind: Kind
    namespace: str | None
    state: State
    reason: Reason | None
    message: str | None
    names: list[str]
    """The first few."""
    count: int


class Concerns:
    """The first `MAX_GROUPS` causes of each kind."""

    def __init__(self) -> None:
        self._by_kind: dict[Kind, dict[tuple[object, ...], Concern]] = {}

    def add(self, key: Key, name: str, status: Status) -> None:
        groups = self._by_kind.setdefault(key.kind, {})
        cause = key.namespace, status.state, status.reason, status.message
        if cause not in groups:
            if len(groups) >= MAX_GROUPS:
                return
            groups[cause] = Concern(
                kind=key.kind,
                namespace=key.namespace or None,
                state=status.state,
                reason=status.reason,
                message=status.message,
                names=[],
                count=0,
            )
        group = groups[cause]
        group.count += 1
        if len(group.names) < MAX_NAMES:
            group.names.append(name)

    def of(self, kind: Kind) -> list[Concern]:
        """In an order that holds still while their messages change."""
        return sorted(self._by_kind.get(kind, {}).values(), key=lambda group: (group.namespace or "", group.names))
