"""The server's core: one event in, one outcome out. The clock and the ids are passed in.

Workloads at rest live only in the store. Before a step, the shell loads those that `needs` names; after a
commit, it lets go of those that are `dormant`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, assert_never

from berth.core import events
from berth.core.admission import apply
from berth.core.nodes import links, maintenance, restoring
from berth.core.policy.base import Policy, policy_for
from berth.core.reconcile import reconcile, replan
from berth.core.records.cluster import Identity
from berth.core.records.objects import Row, Stored, Workload
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster, CopiesOf, DeadlineOf, LeaseOf, QuarantineOf, SharesDue
from berth.core.state.outcome import DiscardStored, Outcome
from berth.core.workloads import attempts, quarantine, routing
from berth.model.errors import Conflict, Unavailable
from berth.model.link.messages import NodeFrame, Wake
from berth.model.names import Key, Kind


class Engine:
    def __init__(
        self,
        rows: Iterable[Row],
        policies: Mapping[Kind, Policy[Any]],
        *,
        lease_s: float,
        new_id: Callable[[], str],
        store_id: str,
        token_digest: Callable[[str], str] = lambda _: "",
    ) -> None:
        rows = list(rows)
        identity = next((row for row in rows if isinstance(row, Identity)), None)
        self.cluster = Cluster(
            identity=identity or Identity(cluster=new_id(), tallied=True),
            policies=policies,
            store_id=store_id,
            lease_s=lease_s,
            new_id=new_id,
            token_digest=token_digest,
        )
        self.cluster.restore(rows)
        self._era = new_id()

    @property
    def unsettled(self) -> bool:
        dirty = self.cluster.dirty
        return bool(dirty.workloads or dirty.holders) or dirty.schedule

    def step(self, event: events.Input, now: float, *, lazily: bool = False) -> Outcome:
        """A `BerthError` is a refusal: nothing has changed.

        A lazy step leaves scheduling, and planning after reports, for a step that is not. A busy server thus does
        them once for many events. It must take such a step before it commits or shows anything.
        """
        cluster = self.cluster
        cluster.now = now
        self._handle(event)
        if cluster.on_hold:
            cluster.dirty.workloads, cluster.dirty.holders, cluster.dirty.schedule = {}, {}, False
        elif not lazily:
            reconcile(cluster)
        elif not _is_routine(event):
            replan(cluster)
        if cluster.namespaces.changed and not cluster.on_hold:
            cluster.namespaces.changed = False
            for kind in cluster.policies:
                policy_for(cluster, kind).handlers.on_namespaces_changed(cluster)
        for key in cluster.outcome.changed:
            # Its last attempt may have ended without touching its row, which must still be marked dormant.
            if (record := cluster.objects.get(key)) and self.dormant(record):
                cluster.outcome.rows[key] = record
        if cluster.outcome.rows:
            cluster.tally_changes()
            cluster.identity.advance(self._era)
            cluster.save(cluster.identity)
        links.send_orders(cluster)
        outcome, cluster.outcome = cluster.outcome, Outcome()
        return outcome

    def _handle(self, event: events.Input) -> None:
        cluster = self.cluster
        match event:
            case events.ConfirmAsked():
                was_on_hold = cluster.on_hold
                restoring.confirm(cluster, event.strays, event.by)
                if was_on_hold:
                    self._start_periods_afresh()
                    links.expire_absent(cluster)
            case events.Asked() | events.ObjectsDue() if cluster.on_hold:
                raise (Conflict if isinstance(event, events.Asked) else Unavailable)(restoring.notice(cluster))
            case events.FrameArrived():
                links.receive(cluster, event.connection, event.frame)
            case events.FramesArrived():
                for each in event.frames:
                    links.receive(cluster, each.connection, each.frame)
            case events.LinkClosed():
                if hello := cluster.nodes.waiting.pop(event.connection, None):
                    restoring.note_heard(cluster, hello)
                if node := cluster.nodes.connections.get(event.connection):
                    links.disconnect(cluster, node)
            case events.ApplyAsked():
                apply.apply(cluster, event.manifests, event.by)
            case events.DeleteAsked() if event.key.kind is Kind.NODE:
                maintenance.remove(cluster, event.key, event.force, event.by)
            case events.DeleteAsked():
                apply.delete(cluster, event.key, event.by, volumes=event.volumes)
            case events.KindRequest():
                event.execute(cluster)
            case events.ObjectsDue():
                for key in event.keys:
                    cluster.mark_dirty(key)
            case events.CordonAsked():
                maintenance.cordon(cluster, event.node, event.cordoned, event.by)
            case events.DrainAsked():
                maintenance.drain(cluster, event.node, event.by)
            case events.SnapshotCopied():
                replication.copied(cluster, event.snapshot)
            case events.CacheReported():
                replication.note_cache(cluster.nodes[event.node], event.report)
            case events.StoreDiscarded():
                for tombstone in filter(None, (cluster.files.tombstones.pop(each, None) for each in event.artifacts)):
                    cluster.erase(tombstone)
            case events.TimePassed():
                self._fire_timers()
            case events.ClockSet():
                cluster.clock_offset_s = event.offset_s
                cluster.dirty.workloads |= dict.fromkeys(cluster.objects)
            case events.ServerResumed():
                self._start_periods_afresh()
            case _:
                assert_never(event)

    def _fire_timers(self) -> None:
        cluster = self.cluster
        for alarm in cluster.timers.expire(cluster.now):
            match alarm:
                case LeaseOf():
                    links.expire(cluster, cluster.nodes[alarm.node])
                case QuarantineOf():
                    quarantine.clear(cluster, cluster.nodes[alarm.node])
                case DeadlineOf():
                    attempts.expire(cluster, cluster.attempts[alarm.attempt])
                case CopiesOf():
                    cluster.dirty.holders[alarm.holder] = None
                case SharesDue():
                    cluster.dirty.schedule = True
                case Key():
                    cluster.mark_dirty(alarm)

    def _start_periods_afresh(self) -> None:
        cluster = self.cluster
        cluster.resumed_at = cluster.now
        if cluster.on_hold:
            return
        for kind in cluster.policies:
            policy_for(cluster, kind).handlers.on_resumed(cluster)
        for node in cluster.nodes.values():
            if node.record.absence is None or node.attempts:
                links.renew(cluster, node)
        for attempt in cluster.attempts.values():
            attempts.arm(cluster, attempt)
        if garbage := cluster.files.sendable(cluster.files.tombstones):
            cluster.emit(DiscardStored(garbage))
        cluster.dirty.workloads |= dict.fromkeys(cluster.objects)

    def next_alarm(self) -> float | None:
        return self.cluster.timers.earliest()

    @staticmethod
    def needs(event: events.Input) -> list[Key]:
        """The objects that must be in memory for this event, if they exist."""
        match event:
            case events.ApplyAsked():
                return [key for manifest in event.manifests for key in apply.concerned(manifest)]
            case events.DeleteAsked() if not event.key.kind.derived:
                return [event.key]
            case events.KindRequest():
                return event.needs
            case events.ObjectsDue():
                return event.keys
            case events.FrameArrived(frame=NodeFrame(message=Wake() as wake)):
                return [key for key in routing.keys_of(wake.host) if key.kind.dormant]
            case _:
                return []

    def dormant(self, record: Stored) -> bool:
        return (
            isinstance(record, Workload)
            and not record.deleting
            and record.uid not in self.cluster.attempts.by_owner
            and record.at_rest
            and all(volume.current for volume in record.volumes)
            and not self.cluster.dependents.referring_to(record.key)
        )

    def load(self, record: Stored) -> None:
        self.cluster.objects.setdefault(record.key, record)

    def unload(self, key: Key) -> None:
        """Let go of an object if it is dormant. The store must hold it as it stands."""
        if (record := self.cluster.objects.get(key)) and self.dormant(record):
            del self.cluster.objects[key]
            self.cluster.timers.set(key, None)  # The store knows when it is due.


def _is_routine(event: events.Input) -> bool:
    if isinstance(event, events.FrameArrived):
        return isinstance(event.frame.message, events.ROUTINE)
    return isinstance(event, events.FramesArrived)
