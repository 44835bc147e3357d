"""The dashboard's overview: objects counted by state, at a cost that follows what is awake and not what exists.

What is in memory is visited one by one. Of what lives only in the store, the failed are found by an index, and
suspended actors are what remains of the count that their templates keep.
"""

import asyncio
from collections import Counter
from datetime import datetime, timedelta
from enum import StrEnum

from berth.core.policy.base import policy_for
from berth.core.records.objects import Stored, Workload
from berth.core.state.cluster import Cluster
from berth.core.state.pending import PendingGroup
from berth.core.status import views
from berth.core.status.redaction import redact_lines
from berth.kinds import REGISTRY
from berth.model.api.access import Role
from berth.model.api.status import NodeStatus, Reason, State, Status, View, moment
from berth.model.names import DEFAULT_NAMESPACE, Key, Kind
from berth.server.auth.grants import Grant
from berth.server.control.loop import ControlLoop
from berth.server.operations.base import Context, require_scope, requires
from berth.server.operations.objects.reading import get_objects

MAX_GROUPS = 50
MAX_NAMES = 3
OBJECTS_PER_BATCH = 100
"""Between batches the event loop gets on with wakes and heartbeats."""
SLOW_AFTER = timedelta(seconds=10)
"""A start or a stop does not count as waiting until it has taken this long."""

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
    Reason.SNAPSHOT_MISSING,
    Reason.VOLUME_LOST,
    Reason.COPY_FAILED,
    Reason.NODE_LOST,
    Reason.INTERNAL_ERROR,
    Reason.SET_ASIDE,
    Reason.POOLS_UNFIT,
    Reason.QUEUE_UNUSABLE,
    Reason.DISK_PRESSURE,
}
_DELAYS = {
    Reason.NO_CAPACITY,
    Reason.WAITING_FOR_DEPENDENCY,
    Reason.WAITING_FOR_VOLUME,
    Reason.WAITING_FOR_QUOTA,
    Reason.WAITING_FOR_PREEMPTION,
    Reason.EXCEEDS_QUOTA,
    Reason.NOT_READY,
    Reason.DRAINING,
}
_TRANSITIONAL = (State.STARTING, State.STOPPING, State.RESUMING, State.SUSPENDING)
_RANKS = {kind: its.listed for kind, its in REGISTRY.items() if its.listed is not None}
COUNTED = sorted(_RANKS, key=_RANKS.__getitem__)


class Severity(StrEnum):
    FAILING = "failing"
    WAITING = "waiting"
    OK = "ok"


def severity_of(status: Status, now: datetime, *, stateful: bool) -> Severity:
    if isinstance(status, NodeStatus) and status.reason is Reason.NODE_LEFT:
        return Severity.OK  # It was asked to.
    if isinstance(status, NodeStatus) and any(disk.pressure for disk in status.disks):
        return Severity.FAILING
    if status.state in (State.FAILED, State.CRASHED, State.UNRESPONSIVE, State.UNKNOWN):
        return Severity.FAILING
    # What is stateful keeps the reason for its last rollback, although it has recovered.
    current = status.state is State.PENDING or status.reason in (Reason.SUSPEND_FAILED, Reason.NOT_ANSWERING)
    if status.reason in _FAULTS and (current or not stateful):
        return Severity.FAILING
    if status.state is State.PENDING or status.reason in _DELAYS:
        return Severity.WAITING
    slow = any(each.state in _TRANSITIONAL and now - each.since > SLOW_AFTER for each in status.instances)
    return Severity.WAITING if slow else Severity.OK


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


class _Causes:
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


class Tally(View, kw_only=True):
    kind: Kind
    states: dict[State, int]
    """Jobs that have succeeded are not counted."""
    failing: int
    waiting: int


class Overview(View, kw_only=True):
    tallies: list[Tally]
    failing: list[Concern]
    waiting: list[Concern]
    """Both name only so many. `tallies` counts all."""
    warnings: list[str]
    """Of the server's own disks."""


@requires(Role.VIEWER)
async def overview(context: Context, grant: Grant, *, namespace: str = DEFAULT_NAMESPACE) -> Overview:
    """What is failing or waiting, and why, and how many objects are in each state."""
    counts = _Counts(context.control, grant, require_scope(grant, namespace))
    await counts.count_in_memory()
    await context.control.committed()
    await counts.count_failed()
    warnings = context.disks.warnings(context.control.cluster, context.own_node)
    return counts.result(redact_lines(warnings, grant.namespace))


class _Counts:
    def __init__(self, control: ControlLoop, grant: Grant, scope: str | None) -> None:
        self._control, self._grant, self._scope = control, grant, scope
        self._now: datetime = moment(control.cluster.time_of_day)
        self._states = {kind: Counter[State]() for kind in COUNTED}
        self._severities = Counter[tuple[Kind, Severity]]()
        self._causes = {Severity.FAILING: _Causes(), Severity.WAITING: _Causes()}
        self._shared_statuses: dict[tuple[PendingGroup, Kind], Status] = {}
        self._policies = {kind: policy_for(control.cluster, kind) for kind in COUNTED}
        self._totals = {kind: policy.population(control.cluster, scope) for kind, policy in self._policies.items()}

    async def count_in_memory(self) -> None:
        cluster = self._control.cluster
        keys = [node.key for node in cluster.nodes.values()]
        keys += (key for key in cluster.objects if key.kind in self._states and self._is_in_scope(key))
        for start in range(0, len(keys), OBJECTS_PER_BATCH):
            self._control.settle()
            cluster = self._control.cluster
            for key in keys[start : start + OBJECTS_PER_BATCH]:
                self._visit(cluster, key)
            await asyncio.sleep(0)

    async def count_failed(self) -> None:
        store = self._control.store
        for kind in (kind for kind in COUNTED if kind.dormant):
            if keys := await store.search(kind, self._scope, None, MAX_GROUPS, failed=True):
                count = len(keys) if len(keys) < MAX_GROUPS else await store.count_failed(kind, self._scope)
                self._states[kind][State.CRASHED if self._policies[kind].stateful else State.FAILED] = count
                self._severities[kind, Severity.FAILING] += count
                for key, shown in await get_objects(self._control, keys):
                    # It may have been resumed, or applied anew, since the store was asked.
                    if shown and shown.status.state in (State.FAILED, State.CRASHED, State.STOPPING):
                        self._causes[Severity.FAILING].add(key, shown.metadata.name, shown.status)

    def result(self, warnings: list[str]) -> Overview:
        for kind, states in self._states.items():
            states[State.SUSPENDED] += max(0, self._totals[kind] - states.total())
        tallies = [
            Tally(
                kind=kind,
                states=dict(+self._states[kind]),
                failing=self._severities[kind, Severity.FAILING],
                waiting=self._severities[kind, Severity.WAITING],
            )
            for kind in COUNTED
        ]
        failing, waiting = ([each for kind in COUNTED for each in found.of(kind)] for found in self._causes.values())
        return Overview(tallies=tallies, failing=failing, waiting=waiting, warnings=warnings)

    def _is_in_scope(self, key: Key) -> bool:
        return self._scope is None or key.namespace in ("", self._scope)

    def _visit(self, cluster: Cluster, key: Key) -> None:
        if key.kind.derived and (shown := views.view(cluster, key)):
            self._count(key, shown.metadata.name, self._grant.redact(shown).status)
        elif (record := cluster.objects.get(key)) and not _is_counted_in_store(record):
            self._count(key, record.manifest.metadata.name, self._status(cluster, record))

    def _status(self, cluster: Cluster, record: Stored) -> Status:
        """Work that has never run, and is in one pending group, waits for one reason. There may be thousands."""
        group = cluster.pending.of(record.key)
        if group is None or not isinstance(record, Workload) or record.slots or record.uid in cluster.attempts.by_owner:
            return views.view_record(cluster, record).status
        if (shared := (group, record.key.kind)) not in self._shared_statuses:
            self._shared_statuses[shared] = views.view_record(cluster, record).status
        return self._shared_statuses[shared]

    def _count(self, key: Key, name: str, status: Status) -> None:
        if key.kind.dormant and status.state is State.SUCCEEDED:
            return
        severity = severity_of(status, self._now, stateful=self._policies[key.kind].stateful)
        self._states[key.kind][status.state] += 1
        self._severities[key.kind, severity] += 1
        if severity is not Severity.OK:
            self._causes[severity].add(key, name, status)


def _is_counted_in_store(record: Stored) -> bool:
    return record.key.kind.dormant and isinstance(record, Workload) and record.failure is not None
