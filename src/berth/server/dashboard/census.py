"""Counting a cluster's objects by their standing, at a cost that follows what is awake and not what exists.

What is in memory is looked at one by one. Of what lives only in the store, the failed are found by an index, and
suspended actors are what remains of the count that their templates keep.
"""

import asyncio
from collections import Counter
from datetime import datetime

from berth.core.policy.base import policy_for
from berth.core.records.objects import Stored, Workload
from berth.core.state.cluster import Cluster
from berth.core.state.pending import PendingGroup
from berth.core.status import views
from berth.kinds import REGISTRY
from berth.model.api.status import Object, State, Status, View, moment
from berth.model.names import Key, Kind
from berth.server.control import Control
from berth.server.dashboard.concerns import MAX_GROUPS, Concern, Concerns, Standing, standing_of

OBJECTS_PER_TURN = 100
"""Between turns the event loop gets on with wakes and heartbeats."""

_RANKS = {kind: its.listed for kind, its in REGISTRY.items() if its.listed is not None}
COUNTED = sorted(_RANKS, key=_RANKS.__getitem__)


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


async def take_census(control: Control, scope: str | None) -> Overview:
    census = _Census(control, scope)
    await census.count_awake()
    await control.committed()
    await census.count_failed()
    return census.result()


class _Census:
    def __init__(self, control: Control, scope: str | None) -> None:
        self._control, self._scope = control, scope
        self._now: datetime = moment(control.cluster.time_of_day)
        self._states = {kind: Counter[State]() for kind in COUNTED}
        self._standings = Counter[tuple[Kind, Standing]]()
        self._concerns = {Standing.FAILING: Concerns(), Standing.WAITING: Concerns()}
        self._of_group: dict[tuple[PendingGroup, Kind], Status] = {}
        self._policies = {kind: policy_for(control.cluster, kind) for kind in COUNTED}
        self._totals = {kind: policy.population(control.cluster, scope) for kind, policy in self._policies.items()}

    async def count_awake(self) -> None:
        cluster = self._control.cluster
        keys = [node.key for node in cluster.nodes.values()]
        keys += (key for key in cluster.objects if key.kind in self._states and self._is_in_scope(key))
        for start in range(0, len(keys), OBJECTS_PER_TURN):
            self._control.settle()
            cluster = self._control.cluster
            for key in keys[start : start + OBJECTS_PER_TURN]:
                self._look_at(cluster, key)
            await asyncio.sleep(0)

    async def count_failed(self) -> None:
        store = self._control.store
        for kind in (kind for kind in COUNTED if kind.dormant):
            if keys := await store.search(kind, self._scope, None, MAX_GROUPS, failed=True):
                count = len(keys) if len(keys) < MAX_GROUPS else await store.count_failed(kind, self._scope)
                self._states[kind][State.CRASHED if self._policies[kind].stateful else State.FAILED] = count
                self._standings[kind, Standing.FAILING] += count
                for key, shown in await self._view(keys):
                    if shown and _is_failure(shown.status):
                        self._concerns[Standing.FAILING].add(key, shown.metadata.name, shown.status)

    def result(self) -> Overview:
        for kind, states in self._states.items():
            states[State.SUSPENDED] += max(0, self._totals[kind] - states.total())
        tallies = [
            Tally(
                kind=kind,
                states=dict(+self._states[kind]),
                failing=self._standings[kind, Standing.FAILING],
                waiting=self._standings[kind, Standing.WAITING],
            )
            for kind in COUNTED
        ]
        failing, waiting = ([each for kind in COUNTED for each in found.of(kind)] for found in self._concerns.values())
        return Overview(tallies=tallies, failing=failing, waiting=waiting)

    def _is_in_scope(self, key: Key) -> bool:
        return self._scope is None or key.namespace in ("", self._scope)

    async def _view(self, keys: list[Key]) -> list[tuple[Key, Object | None]]:
        return await self._control.preview(keys, lambda cluster: [(key, views.view(cluster, key)) for key in keys])

    def _look_at(self, cluster: Cluster, key: Key) -> None:
        if key.kind.derived and (shown := views.view(cluster, key)):
            self._count(key, shown.metadata.name, shown.status)
        elif (record := cluster.objects.get(key)) and not _is_left_to_the_store(record):
            self._count(key, record.manifest.metadata.name, self._status(cluster, record))

    def _status(self, cluster: Cluster, record: Stored) -> Status:
        """Work that has never run, and is in one pending group, waits for one reason. There may be thousands."""
        group = cluster.pending.of(record.key)
        if group is None or not isinstance(record, Workload) or record.slots or record.uid in cluster.attempts.by_owner:
            return views.view_record(cluster, record).status
        if (shared := (group, record.key.kind)) not in self._of_group:
            self._of_group[shared] = views.view_record(cluster, record).status
        return self._of_group[shared]

    def _count(self, key: Key, name: str, status: Status) -> None:
        if key.kind.dormant and status.state is State.SUCCEEDED:
            return
        standing = standing_of(status, self._now, stateful=self._policies[key.kind].stateful)
        self._states[key.kind][status.state] += 1
        self._standings[key.kind, standing] += 1
        if standing is not Standing.WELL:
            self._concerns[standing].add(key, name, status)


def _is_left_to_the_store(record: Stored) -> bool:
    return record.key.kind.dormant and isinstance(record, Workload) and record.failure is not None


def _is_failure(status: Status) -> bool:
    """It may have been resumed, or applied anew, since the store was asked."""
    return status.state in (State.FAILED, State.CRASHED, State.STOPPING)
