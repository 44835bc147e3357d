"""Moves a service through its rollout, and counts its replicas' exits."""

from msgspec.structs import replace

from berth.core.events import KindRequest
from berth.core.lifecycle import Cause, Fault, fault_of
from berth.core.policy.handlers import WorkloadHandlers, back_off, count_failure
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.workloads.references import resolve
from berth.kinds.rollouts import MAX_REVISIONS, Rollout, stall
from berth.kinds.service.record import ServiceRecord, ServiceRevision
from berth.kinds.service.spec import Update, runs_alike
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.spec.manifests import Manifest


class ServiceHandlers(WorkloadHandlers[ServiceRecord]):
    def on_applied(self, cluster: Cluster, service: ServiceRecord, before: Manifest | None, /) -> None:
        spec = service.manifest.spec
        resolved = resolve(cluster, service.key.namespace, spec.task)
        # Going back to the fallback restarts none of the replicas that still run it.
        alike = (it for it in reversed(service.revisions) if it.resolved == resolved and runs_alike(it.spec, spec))
        revision = next(alike, None) or ServiceRevision(
            generation=service.generation, created_at=cluster.now, spec=spec, resolved=resolved
        )
        revision.spec = spec
        if not service.revisions or revision is not service.revisions[-1]:
            _switch_to(service, revision)
        elif service.rollout in (Rollout.STALLED, Rollout.OVER):
            # Whatever has changed, a longer start timeout perhaps, may be the fix.
            service.stalled = None
            service.start_over()
        if spec.update is Update.REPLACE:
            _keep_fallback(service, None)
        for index, slot in service.slots.items():
            if index >= spec.replicas:
                slot.start_over()

    def before_plan(self, cluster: Cluster, service: ServiceRecord, /) -> None:
        if service.rollout is not Rollout.ROLLING:
            return
        taken_over = service.revisions[-1].proven or not service.replicas
        if taken_over and all(attempt.generation == service.version for attempt in cluster.live(service)):
            _keep_fallback(service, None)
            cluster.save(service)

    def on_transition(self, cluster: Cluster, service: ServiceRecord, attempt: Attempt, cause: Cause, /) -> None:
        if cause is Cause.BECAME_READY and attempt.generation == service.version:
            service.revisions[-1].proven = True
            cluster.save(service)

    def on_restarted(self, cluster: Cluster, service: ServiceRecord, ending: Ending, times: int, /) -> None:
        service.restarts, service.exit_code = service.restarts + times, ending.exit_code

    def on_settled(self, cluster: Cluster, service: ServiceRecord, attempt: Attempt, ending: Ending, /) -> None:
        fault = fault_of(ending.reason)
        if fault is Fault.PLATFORM:
            super().on_settled(cluster, service, attempt, ending)
        elif fault is Fault.WORKLOAD or ending.reason is Reason.COMPLETED:
            self._exited(cluster, service, attempt, ending, failed=fault is Fault.WORKLOAD)

    def _exited(self, cluster: Cluster, service: ServiceRecord, attempt: Attempt, ending: Ending, failed: bool) -> None:
        current = attempt.generation == service.version
        again = service.manifest.spec.restart.applies(failed=failed)
        on_trial = current and not service.revisions[-1].proven
        service.exit_code = ending.exit_code
        if on_trial and (service.fallback is not None or (failed and again)):
            fault = ending if failed else Ending(Reason.START_FAILED, "It exited before it was ready.", 0)
            if count_failure(cluster, service, attempt, fault, attempt.recovery.max_failures if again else 1):
                self.on_failure(cluster, service, fault)
        elif current and not again:
            service.slot(attempt.slot).done = True
        else:
            service.restarts += 1
            back_off(cluster, service, attempt)

    def on_failure(self, cluster: Cluster, service: ServiceRecord, failure: Ending, /) -> None:
        if service.fallback is None or failure.reason is Reason.INTERNAL_ERROR:
            super().on_failure(cluster, service, failure)
        elif service.stalled is None:
            service.stalled = stall(service, failure)
            cluster.save(service)
            cluster.record_event(service.key, "Failed", service.stalled.message)


class ServiceRestartAsked(KindRequest, frozen=True):
    def execute(self, cluster: Cluster) -> None:
        service = cluster.require(ServiceRecord, self.key)
        service.generation += 1
        same = service.revisions[-1]
        _switch_to(service, replace(same, generation=service.generation, created_at=cluster.now, proven=False))
        cluster.save(service)
        cluster.record_event(self.key, "RestartAsked", f"Generation {service.generation}.", by=self.by)


def _switch_to(service: ServiceRecord, revision: ServiceRevision) -> None:
    outgoing = service.revisions[-1] if service.revisions else None
    fallback = outgoing.generation if outgoing and outgoing.proven and not service.failure else service.fallback
    if fallback == revision.generation:
        # An update that had not begun to take over is simply called off.
        fallback = outgoing.generation if outgoing and outgoing.proven else None
    service.revisions = [*(each for each in service.revisions if each is not revision), revision]
    service.version, service.stalled, service.exit_code = revision.generation, None, None
    service.start_over()
    _keep_fallback(service, fallback if revision.spec.update is Update.ROLLING else None)


def _keep_fallback(service: ServiceRecord, fallback: int | None) -> None:
    service.fallback = fallback
    recent = service.revisions[-MAX_REVISIONS:]
    service.revisions = [each for each in service.revisions if each in recent or each.generation == fallback]
    for revision in service.revisions:
        if revision.generation not in (service.version, fallback):
            revision.resolved = None
