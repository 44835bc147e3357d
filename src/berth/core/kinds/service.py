"""Services: replicas that are kept running, and replaced when the spec changes.

An update replaces all replicas at once, or rolls: one slot at a time gets a new attempt beside its old one, which
goes when the new one is ready. Until then the last version that worked is the fallback, and is kept running, so a
version that never becomes ready takes no traffic and costs none.
"""

from collections import defaultdict

from msgspec.structs import replace

from berth.core.admission.references import resolve
from berth.core.kinds.base import Blueprint, Place, Plan, Policy, set_back
from berth.core.kinds.progress import complete, hindrance, unknown
from berth.core.lifecycle import Fault, fault_of
from berth.core.records import Attempt, Past, ServiceRecord, Version
from berth.core.state import Cluster
from berth.model.api.status import Reason, ServiceStatus, State
from berth.model.attempts import Ending, Phase, ServiceLaunch
from berth.model.spec.specs import Condition, Recovery, ServiceSpec, Update
from berth.model.spec.tasks import TaskSpec

MAX_VERSIONS = 10


class ServicePolicy(Policy[ServiceRecord]):
    def plan(self, cluster: Cluster, service: ServiceRecord, /) -> Plan:
        if service.fallback is not None:
            return _roll(cluster, service)
        blueprint = _blueprint(service, service.version)
        places = [Place(index, service.version) for index in _unfinished(service)]
        if any(attempt.generation != service.version for attempt in cluster.live(service)):
            return Plan(keep=frozenset(places))
        return Plan(run=dict.fromkeys(places, blueprint))

    def tasks(self, service: ServiceRecord, /) -> list[TaskSpec]:
        return [service.manifest.spec.task]

    def depends_on(self, service: ServiceRecord, /) -> dict[str, Condition]:
        return service.manifest.spec.depends_on

    def slot_count(self, service: ServiceRecord, /) -> int:
        return service.manifest.spec.replicas

    def standby(self, cluster: Cluster, service: ServiceRecord, /) -> list[Past]:
        if service.manifest.spec.node is None or service.deleting or service.failure or service.stalled:
            return []
        filled = {attempt.slot for attempt in cluster.attempts_of(service)}
        empty = (service.slots.get(index) for index in _unfinished(service) if index not in filled)
        last = (slot.history[-1] for slot in empty if slot and slot.history)
        return [past for past in last if past.generation == service.version]

    def applied(self, cluster: Cluster, service: ServiceRecord, /) -> None:
        spec = service.manifest.spec
        resolved = resolve(cluster, service.key.namespace, spec.task)
        # Going back to the fallback restarts none of the replicas that still run it.
        alike = (each for each in service.versions if each.resolved == resolved and runs_alike(each.spec, spec))
        version = next(alike, None) or Version(
            generation=service.generation, created_at=cluster.now, spec=spec, resolved=resolved
        )
        version.spec = spec
        if not service.versions or version is not service.versions[-1]:
            _switch_to(service, version)
        elif service.failure or service.stalled:
            # Whatever has changed, a longer start timeout perhaps, may be the mend.
            service.stalled = None
            service.start_over()
        if spec.update is Update.REPLACE:
            _keep_fallback(service, None)
        for index, slot in service.slots.items():
            if index >= spec.replicas:
                slot.start_over()
        _publish_port(cluster, service, spec.tcp_port)

    def catch_up(self, cluster: Cluster, service: ServiceRecord, /) -> None:
        if service.fallback is None or service.stalled:
            return
        taken_over = service.versions[-1].proven or not _unfinished(service)
        if taken_over and all(attempt.generation == service.version for attempt in cluster.live(service)):
            _keep_fallback(service, None)
            cluster.save(service)

    def started(self, cluster: Cluster, service: ServiceRecord, attempt: Attempt, /) -> None:
        if attempt.generation == service.version:
            service.versions[-1].proven = True
            cluster.save(service)

    def restarted(self, cluster: Cluster, service: ServiceRecord, ending: Ending, times: int, /) -> None:
        service.restarts, service.exit_code = service.restarts + times, ending.exit_code

    def settled(self, cluster: Cluster, service: ServiceRecord, attempt: Attempt, ending: Ending, /) -> None:
        fault = fault_of(ending.reason)
        if fault is Fault.PLATFORM:
            super().settled(cluster, service, attempt, ending)
        elif fault is Fault.WORKLOAD or ending.reason is Reason.COMPLETED:
            self._exited(cluster, service, attempt, ending, failed=fault is Fault.WORKLOAD)

    def _exited(self, cluster: Cluster, service: ServiceRecord, attempt: Attempt, ending: Ending, failed: bool) -> None:
        current = attempt.generation == service.version
        again = service.manifest.spec.restart.applies(failed=failed)
        on_trial = current and not service.versions[-1].proven
        service.exit_code = ending.exit_code
        if on_trial and (service.fallback is not None or (failed and again)):
            fault = ending if failed else Ending(Reason.START_FAILED, "It exited before it was ready.", 0)
            self.charge(cluster, service, attempt, fault, attempt.recovery.max_failures if again else 1)
        elif current and not again:
            service.slot(attempt.slot).done = True
        else:
            service.restarts += 1
            set_back(cluster, service, attempt)

    def fail(self, cluster: Cluster, service: ServiceRecord, failure: Ending) -> None:
        if service.fallback is None or failure.reason is Reason.INTERNAL_ERROR:
            super().fail(cluster, service, failure)
        elif service.stalled is None:
            words = f"Generation {service.generation} has failed, and the version before it keeps serving."
            service.stalled = replace(failure, message=f"{words} {failure.message}")
            cluster.save(service)
            self.failed(cluster, service, service.stalled)

    def removed(self, cluster: Cluster, service: ServiceRecord, /) -> None:
        _publish_port(cluster, service, None)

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
        return complete(status, cluster, service, cause)


def runs_alike(one: ServiceSpec, other: ServiceSpec) -> bool:
    """Whether a replica of one is as good as a replica of the other, given the same Configs and Secrets."""

    def essence(spec: ServiceSpec) -> ServiceSpec:
        return replace(spec, replicas=0, update=Update.REPLACE, spread_by=None, tcp_port=None, recovery=Recovery())

    return essence(one) == essence(other)


def _switch_to(service: ServiceRecord, version: Version) -> None:
    outgoing = service.versions[-1] if service.versions else None
    fallback = outgoing.generation if outgoing and outgoing.proven and not service.failure else service.fallback
    if fallback == version.generation:
        # An update that had not begun to take over is simply called off.
        fallback = outgoing.generation if outgoing and outgoing.proven else None
    service.versions = [*(each for each in service.versions if each is not version), version]
    service.version, service.stalled, service.exit_code = version.generation, None, None
    service.start_over()
    _keep_fallback(service, fallback if version.spec.update is Update.ROLLING else None)


def _keep_fallback(service: ServiceRecord, fallback: int | None) -> None:
    service.fallback = fallback
    recent = service.versions[-MAX_VERSIONS:]
    service.versions = [each for each in service.versions if each in recent or each.generation == fallback]
    for version in service.versions:
        if version.generation not in (service.version, fallback):
            version.resolved = None


def _roll(cluster: Cluster, service: ServiceRecord) -> Plan:
    """Decide slot by slot. Of those that have an old replica, one at a time gets a new one beside it."""
    assert service.fallback is not None
    new, old = _blueprint(service, service.version), _blueprint(service, service.fallback)
    trusted = service.versions[-1].proven and not service.stalled
    by_slot = defaultdict(list)
    for attempt in cluster.attempts_of(service):
        if attempt.ending is None or attempt.recoverable:
            by_slot[attempt.slot].append(attempt)

    # The old version comes first in the plan, so that a new one that fits nowhere does not stand in its way.
    refills: dict[Place, Blueprint] = {}
    updates: dict[Place, Blueprint] = {}
    keep: set[Place] = set()
    turn_is_free = not service.stalled
    for index in _unfinished(service):
        present = by_slot[index]
        updated = any(each.generation == service.version and each.ready for each in present)
        serving = [] if updated else [each for each in present if _worth_keeping(service, each)]
        keep.update(map(Place.of, serving))
        if updated or (trusted and not serving):
            updates[Place(index, service.version)] = new
            continue
        if not trusted and all(each.recoverable for each in serving):
            refills[Place(index, service.fallback)] = old
        if turn_is_free:
            updates[Place(index, service.version)], turn_is_free = new, False
    return Plan(run=refills | updates, keep=frozenset(keep), overlap=True)


def _worth_keeping(service: ServiceRecord, attempt: Attempt) -> bool:
    """An old replica that has been ready, or is of the version that is known to become so."""
    known_good = attempt.started_at is not None or attempt.generation == service.fallback
    return attempt.generation != service.version and known_good


def _blueprint(service: ServiceRecord, generation: int) -> Blueprint:
    version = next(each for each in service.versions if each.generation == generation)
    assert version.resolved
    spec = version.spec
    return Blueprint(
        program=version.resolved,
        recovery=spec.recovery,
        selector=spec.node_selector,
        tolerations=spec.tolerations,
        only_node=spec.node and spec.node.lower(),
        spread_by=spec.spread_by,
        queue=spec.queue,
        priority=spec.priority,
        priority_class=spec.priority_class,
        routed=True,
        service=ServiceLaunch(restart=spec.restart, pinned=spec.node is not None),
    )


def _unfinished(service: ServiceRecord) -> list[int]:
    return service.unfinished(service.manifest.spec.replicas)


def _state(cluster: Cluster, service: ServiceRecord) -> tuple[State, Ending | None]:
    """Running means that all is as the spec says: every replica ready, and no other attempt left."""
    live, unfinished = cluster.live(service), _unfinished(service)
    current = [attempt for attempt in live if attempt.generation == service.version]
    if service.stalled:
        return State.FAILED, service.stalled
    if service.failure:
        return State.STOPPING if live else State.FAILED, service.failure
    last_words = (slot.history[-1].ending for slot in service.slots.values() if slot.done)
    failure = next((ending for ending in last_words if fault_of(ending.reason) is Fault.WORKLOAD), None)
    cause = hindrance(cluster, service)
    if unknown(cluster, service):
        return State.UNKNOWN, cause
    if service.manifest.spec.replicas and not unfinished and not live:
        return State.FAILED if failure else State.SUCCEEDED, failure
    if len(live) == len(unfinished) and sorted(each.slot for each in current if each.ready) == unfinished:
        return State.RUNNING, failure or _blocked_port(cluster, service)
    if len(current) < len(live):
        if cause and cause.reason in (Reason.NO_CAPACITY, Reason.WAITING_FOR_QUOTA):
            mend = "A rolling update needs room for one more replica; `update: replace` stops the old ones first."
            cause = replace(cause, message=f"{cause.message} {mend}")
        return State.STARTING, cause or Ending(Reason.UPDATING, f"It is moving to generation {service.generation}.")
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


def _publish_port(cluster: Cluster, service: ServiceRecord, port: int | None) -> None:
    host = service.key.host
    ports = {each: its_host for each, its_host in cluster.tcp_ports.items() if its_host != host}
    if port:
        ports[port] = host
    cluster.tcp_ports_changed |= ports != cluster.tcp_ports
    cluster.tcp_ports = ports
