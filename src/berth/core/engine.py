"""The server's core: one event in, one outcome out. The clock and the ids are passed in.

Workloads at rest live only in the store. Before a step, the shell loads those that `needs` names; after a
commit, it lets go of those that are `dormant`.
"""

from collections.abc import Callable, Iterable
from typing import assert_never

from berth.core import attempts, branches, wakes, workers
from berth.core.admission import apply
from berth.core.events import (
    ApplyAsked,
    Asked,
    CacheReported,
    ClockSet,
    ConfirmAsked,
    CordonAsked,
    DeleteAsked,
    DiscardStored,
    DrainAsked,
    ForkAsked,
    FrameArrived,
    Input,
    KeepAwakeAsked,
    Lapsed,
    LinkClosed,
    NameAsked,
    Outcome,
    ResubmitAsked,
    ResumeAsked,
    RollBackAsked,
    ServerResumed,
    SnapshotCopied,
    StoreDiscarded,
    SuspendAsked,
    TimePassed,
    UnnameAsked,
)
from berth.core.kinds.catalog import policy_of
from berth.core.kinds.revisions import drop_unused_goldens
from berth.core.nodes import cpu_pools, links, maintenance, quarantine, restoring
from berth.core.reconcile import reconcile, replan
from berth.core.records import Identity, JobRecord, Row, Stored, Workload
from berth.core.snapshots import replication
from berth.core.state import AsideOf, Cluster, DeadlineOf, LeaseOf
from berth.model.errors import Conflict, Unavailable
from berth.model.link.messages import Heartbeat, NodeFrame, Reports, Wake
from berth.model.names import Key, Kind


class Engine:
    def __init__(
        self,
        rows: Iterable[Row],
        *,
        lease_s: float,
        new_id: Callable[[], str],
        store_id: str,
        token_digest: Callable[[str], str] = lambda _: "",
    ) -> None:
        rows = list(rows)
        identity = next((row for row in rows if isinstance(row, Identity)), None)
        self.cluster = Cluster(identity or Identity(cluster=new_id()), lease_s, new_id, store_id, token_digest)
        self.cluster.restore(rows)
        self._era = new_id()

    @property
    def unsettled(self) -> bool:
        return bool(self.cluster.to_plan) or self.cluster.to_schedule

    def step(self, event: Input, now: float, *, lazily: bool = False) -> Outcome:
        """A `BerthError` is a refusal: nothing has changed.

        A lazy step leaves scheduling, and planning after reports, for a step that is not. A busy server thus does
        them once for many events. It must take such a step before it commits or shows anything.
        """
        cluster = self.cluster
        cluster.now = now
        self._handle(event)
        if cluster.on_hold:
            cluster.to_plan, cluster.to_schedule = {}, False
        elif not lazily:
            reconcile(cluster)
        elif not (isinstance(event, FrameArrived) and isinstance(event.frame.message, Reports | Heartbeat)):
            replan(cluster)
        for key in cluster.outcome.changed:
            # Its last attempt may have ended without touching its row, which must still be marked dormant.
            if (record := cluster.objects.get(key)) and self.dormant(record):
                cluster.outcome.rows[key] = record
        if cluster.outcome.rows:
            cluster.identity.advance(self._era)
            cluster.save(cluster.identity)
        links.send_orders(cluster)
        outcome, cluster.outcome = cluster.outcome, Outcome()
        return outcome

    def _handle(self, event: Input) -> None:
        cluster = self.cluster
        match event:
            case ConfirmAsked():
                was_on_hold = cluster.on_hold
                restoring.confirm(cluster, event.strays, event.by)
                if was_on_hold:
                    self._start_periods_afresh()
            case Asked() | Lapsed() if cluster.on_hold:
                raise (Conflict if isinstance(event, Asked) else Unavailable)(restoring.notice(cluster))
            case FrameArrived():
                links.receive(cluster, event.connection, event.frame)
            case LinkClosed():
                cluster.waiting.pop(event.connection, None)
                if node := cluster.connections.get(event.connection):
                    links.disconnect(cluster, node)
            case ApplyAsked():
                apply.apply(cluster, event.manifests, event.by)
            case DeleteAsked() if event.key.kind is Kind.NODE:
                maintenance.remove(cluster, event.key, event.force, event.by)
            case DeleteAsked():
                apply.delete(cluster, event.key, event.by)
            case ForkAsked():
                branches.fork(cluster, event.key, event.name, event.snapshot, event.by)
            case NameAsked():
                branches.name(cluster, event.key, event.name, event.by)
            case UnnameAsked():
                branches.unname(cluster, event.key, event.name, event.by)
            case RollBackAsked():
                branches.roll_back(cluster, event.key, event.snapshot, event.by)
            case KeepAwakeAsked():
                wakes.keep_awake(cluster, event.key, event.seconds)
            case Lapsed():
                for key in event.keys:
                    cluster.stir(key)
            case SuspendAsked():
                wakes.suspend(cluster, event.key, briefly=event.briefly)
                cluster.announce(event.key, "SuspendAsked", "It is to be suspended.", by=event.by)
            case ResumeAsked():
                wakes.resume(cluster, event.key, event.source)
                cluster.announce(event.key, "ResumeAsked", f"It is to be resumed ({event.source}).", by=event.by)
            case ResubmitAsked():
                workers.resubmit(cluster, event.key, event.stage, event.index, event.by)
            case CordonAsked():
                maintenance.cordon(cluster, event.node, event.cordoned, event.by)
            case DrainAsked():
                maintenance.drain(cluster, event.node, event.by)
            case SnapshotCopied():
                replication.copied(cluster, event.snapshot)
            case CacheReported():
                replication.note_cache(cluster.nodes[event.node], event.report)
            case StoreDiscarded():
                for garbage in filter(None, (cluster.store_garbage.pop(each, None) for each in event.leftovers)):
                    cluster.erase(garbage)
            case TimePassed():
                self._sound_alarms()
            case ClockSet():
                cluster.clock_offset_s = event.offset_s
                cluster.to_plan |= dict.fromkeys(cluster.objects)
            case ServerResumed():
                self._start_periods_afresh()
            case _:
                assert_never(event)

    def _sound_alarms(self) -> None:
        cluster = self.cluster
        for alarm in cluster.timers.expire(cluster.now):
            match alarm:
                case LeaseOf():
                    links.expire(cluster, cluster.nodes[alarm.node])
                case AsideOf():
                    quarantine.clear(cluster, cluster.nodes[alarm.node])
                case DeadlineOf():
                    attempts.expire(cluster, cluster.attempts[alarm.attempt])
                case Key():
                    cluster.stir(alarm)

    def _start_periods_afresh(self) -> None:
        cluster = self.cluster
        cluster.resumed_at = cluster.now
        if cluster.on_hold:
            return
        apply.ensure_default_pool(cluster)
        cpu_pools.redivide(cluster, cluster.nodes.values())
        drop_unused_goldens(cluster)
        for record in cluster.objects.values():
            if isinstance(record, JobRecord) and record.snapshots:
                replication.note_needs(cluster, record)
        for node in cluster.nodes.values():
            if node.record.absence is None or node.attempts:
                links.renew(cluster, node)
        for attempt in cluster.attempts.values():
            attempts.arm(cluster, attempt)
        if cluster.store_garbage:
            cluster.emit(DiscardStored(list(cluster.store_garbage)))
        cluster.to_plan |= dict.fromkeys(cluster.objects)

    def next_alarm(self) -> float | None:
        return self.cluster.timers.earliest()

    @staticmethod
    def needs(event: Input) -> list[Key]:
        """The objects that must be in memory for this event, if they exist."""
        match event:
            case ApplyAsked():
                return [key for manifest in event.manifests for key in apply.concerned(manifest)]
            case DeleteAsked() | SuspendAsked() | ResumeAsked() if event.key.kind is not Kind.NODE:
                return [event.key]
            case NameAsked() | UnnameAsked() | KeepAwakeAsked():
                return [event.key]
            case ForkAsked():
                return [event.key, event.key._replace(name=event.name.lower())]
            case Lapsed():
                return event.keys
            case FrameArrived(frame=NodeFrame(message=Wake() as wake)):
                return [wakes.keys_of(wake.host)[0]]
            case _:
                return []

    def dormant(self, record: Stored) -> bool:
        return (
            isinstance(record, Workload)
            and not record.deleting
            and record.uid not in self.cluster.by_owner
            and policy_of(record).at_rest(record)
            and not self.cluster.dependents.interested_in(record.key)
        )

    def load(self, record: Stored) -> None:
        self.cluster.objects.setdefault(record.key, record)

    def unload(self, key: Key) -> None:
        """Let go of an object if it is dormant. The store must hold it as it stands."""
        if (record := self.cluster.objects.get(key)) and self.dormant(record):
            del self.cluster.objects[key]
            self.cluster.timers.set(key, None)  # The store knows when it is due.
