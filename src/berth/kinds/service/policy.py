"""A service's plan and its status."""

from collections import defaultdict

from berth.core.lifecycle import Fault, fault_of
from berth.core.placement.fitting import fits_now
from berth.core.policy.base import Notes, WorkloadPolicy
from berth.core.policy.plan import AttemptTemplate, Plan, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import AttemptSummary
from berth.core.state.cluster import Cluster
from berth.core.volumes.uses import has_one_writer, uses_of
from berth.core.workloads.status import fill_in, possibly_running, why_not_running
from berth.kinds import rollouts
from berth.kinds.rollouts import Rollout
from berth.kinds.service.handlers import ServiceHandlers
from berth.kinds.service.record import ServiceRecord
from berth.model.api.status import Action, Reason, State, Status
from berth.model.attempts import Ending, Phase, Profile, ServiceLaunch
from berth.model.directory import Member
from berth.model.names import Kind


class ServiceStatus(Status, kw_only=True):
    replicas: int = 0
    ready: int = 0
    """Replicas that take traffic, of any version."""
    updated: int = 0
    """Those of them that run the current spec."""
    restarts: int = 0
    exit_code: int | None = None
    """Of the replica that exited last."""


class ServicePolicy(WorkloadPolicy[ServiceRecord]):
    record, status_type, handlers = ServiceRecord, ServiceStatus, ServiceHandlers()
    actions = (Action.SCALE, Action.DELETE)
    volumes_outlive = True

    def plan(self, cluster: Cluster, service: ServiceRecord, /) -> Plan:
        if service.rollout is not Rollout.STEADY:
            return _roll(cluster, service)
        slots, standby = [SlotKey(index, service.version) for index in service.replicas], _standby(cluster, service)
        if any(attempt.generation != service.version for attempt in cluster.live(service)):
            return Plan(keep=frozenset(slots), standby=standby)
        return Plan(run=dict.fromkeys(slots, _template(service, service.version)), standby=standby)

    def may_drain(self, cluster: Cluster, service: ServiceRecord, attempt: Attempt, /) -> bool:
        """Replicas go one at a time, each when the last has been replaced if it can be."""
        moving = any(each.phase is not Phase.RUNNING for each in cluster.live(service))
        moving |= bool((hold := cluster.pending.on_volumes.get(service.key)) and hold.brief)
        waiting = cluster.pending.of(service.key)
        return not (attempt.ready and (moving or (waiting and fits_now(cluster, waiting.request))))

    def status(self, cluster: Cluster, service: ServiceRecord, /) -> ServiceStatus:
        ready = [attempt for attempt in cluster.live(service) if attempt.ready]
        state, cause = _state(cluster, service)
        status = ServiceStatus(
            state=state,
            replicas=service.manifest.spec.replicas,
            ready=len(ready),
            updated=sum(attempt.generation == service.version for attempt in ready),
            restarts=service.restarts,
            exit_code=service.exit_code,
        )
        return fill_in(status, cluster, service, cause)

    def explain(self, cluster: Cluster, service: ServiceRecord, status: Status, target: str, /) -> Notes:
        return rollouts.explain(service.rollout, target)


def _roll(cluster: Cluster, service: ServiceRecord) -> Plan:
    """Decide slot by slot. Of those that have an old replica, one at a time gets a new one.

    It starts beside the old one, or in its place if both would write to the slot's data.
    """
    assert service.fallback is not None
    new, old = _template(service, service.version), _template(service, service.fallback)
    trusted = service.revisions[-1].proven and not service.stalled
    in_place = has_one_writer(new.program.task) and has_one_writer(old.program.task)
    by_slot = defaultdict(list)
    for attempt in cluster.attempts_of(service):
        if attempt.ending is None or attempt.recoverable:
            by_slot[attempt.slot].append(attempt)

    # The old version comes first in the plan, so that a new one that fits nowhere does not stand in its way.
    refills: dict[SlotKey, AttemptTemplate] = {}
    updates: dict[SlotKey, AttemptTemplate] = {}
    keep: set[SlotKey] = set()
    turn_is_free = not service.stalled
    for index in service.replicas:
        present = by_slot[index]
        updated = any(each.generation == service.version and each.ready for each in present)
        serving = [] if updated else [each for each in present if _worth_keeping(service, each)]
        if in_place and turn_is_free and not updated:
            updates[SlotKey(index, service.version)], turn_is_free = new, False
            continue
        keep.update(map(SlotKey.of, serving))
        if updated or (trusted and not serving):
            updates[SlotKey(index, service.version)] = new
            continue
        if not trusted and all(each.recoverable for each in serving):
            refills[SlotKey(index, service.fallback)] = old
        if turn_is_free:
            updates[SlotKey(index, service.version)], turn_is_free = new, False
    return Plan(run=refills | updates, keep=frozenset(keep), overlap=True, standby=_standby(cluster, service))


def _worth_keeping(service: ServiceRecord, attempt: Attempt) -> bool:
    """An old replica that has been ready, or is of the version that is known to become so."""
    known_good = attempt.started_at is not None or attempt.generation == service.fallback
    return attempt.generation != service.version and known_good


def _template(service: ServiceRecord, generation: int) -> AttemptTemplate:
    revision = next(each for each in service.revisions if each.generation == generation)
    assert revision.resolved
    spec = revision.spec
    return AttemptTemplate(
        program=revision.resolved,
        recovery=spec.recovery,
        selector=spec.node_selector,
        tolerations=spec.tolerations,
        only_node=spec.node and spec.node.lower(),
        spread_by=spec.spread_by,
        queueing=spec,
        member=Member(workload=service.key, subdomain=spec.subdomain.lower()) if spec.subdomain else None,
        profile=Profile(routed=True, service=ServiceLaunch(restart=spec.restart, pinned=spec.node is not None)),
    )


def _standby(cluster: Cluster, service: ServiceRecord) -> tuple[AttemptSummary, ...]:
    if service.manifest.spec.node is None or service.stalled:
        return ()
    node, resolved = cluster.nodes.get(service.manifest.spec.node.lower()), service.revisions[-1].resolved
    if node and node.record.cordoned and resolved and uses_of(resolved.task):
        return ()  # Its volumes could never be known to have their last copy, and so a drain would not end.
    filled = {attempt.slot for attempt in cluster.attempts_of(service)}
    empty = (service.slots.get(index) for index in service.replicas if index not in filled)
    last = (slot.history[-1] for slot in empty if slot and slot.history)
    return tuple(summary for summary in last if summary.generation == service.version)


def _state(cluster: Cluster, service: ServiceRecord) -> tuple[State, Ending | None]:
    """Running means that all is as the spec says: every replica ready, and no other attempt left."""
    live, unfinished = cluster.live(service), service.replicas
    current = cluster.current(service)
    if service.rollout is Rollout.STALLED:
        return State.FAILED, service.stalled
    if service.rollout is Rollout.OVER:
        return State.STOPPING if live else State.FAILED, service.failure
    endings = (slot.history[-1].ending for slot in service.slots.values() if slot.done)
    failure = next((ending for ending in endings if fault_of(ending.reason) is Fault.WORKLOAD), None)
    cause = why_not_running(cluster, service)
    if possibly_running(cluster, service):
        return State.UNKNOWN, cause
    if service.manifest.spec.replicas and not unfinished and not live:
        return State.FAILED if failure else State.SUCCEEDED, failure
    if len(live) == len(unfinished) and sorted(each.slot for each in current if each.ready) == unfinished:
        return State.RUNNING, failure or _blocked_port(cluster, service)
    if len(current) < len(live):
        on_room = "A rolling update needs room for one more replica; `update: replace` stops the old ones first."
        return State.STARTING, rollouts.updating(service, cause, on_room)
    if any(attempt.phase is Phase.RUNNING and attempt.unready for attempt in current):
        return State.STARTING, cause or Ending(Reason.NOT_READY, "A replica is running, but is not ready.")
    if any(attempt.phase in (Phase.ASSIGNED, Phase.STARTING) for attempt in current):
        return State.STARTING, cause
    return State.STOPPING if any(attempt.ending for attempt in current) else State.PENDING, cause


def _blocked_port(cluster: Cluster, service: ServiceRecord) -> Ending | None:
    for node in cluster.nodes.values() if service.manifest.spec.tcp_port else ():
        for trouble in node.troubles:
            if trouble.subject == service.key.host:
                return Ending(Reason.HOST_ERROR, f'On node "{node.name}": {trouble.message}')
    return None


POLICIES = {Kind.SERVICE: ServicePolicy()}
