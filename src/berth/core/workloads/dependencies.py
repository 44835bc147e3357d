"""Start order and stop order.

A condition gates starts only: a dependency that dies or is updated stops none of its dependents, and waits for
none. Stop order holds among workloads that are deleted together, so it always has the stop deadlines as its bound.
"""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from berth.core.policy.base import policy_of
from berth.core.policy.plan import Plan, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.model.api.status import Reason, State
from berth.model.attempts import Ending
from berth.model.errors import Invalid
from berth.model.names import DEPENDABLE, Key
from berth.model.spec.manifests import Manifest
from berth.model.spec.workloads import Condition


def candidates(dependent: Key, name: str) -> list[Key]:
    """What a name in `dependsOn` may mean, in order."""
    return [Key.of(kind, name, dependent.namespace) for kind in DEPENDABLE]


def find(cluster: Cluster, dependent: Key, name: str) -> Workload | None:
    return next(filter(None, map(cluster.workload, candidates(dependent, name))), None)


def keys_after(cluster: Cluster, workload: Workload) -> tuple[Key, ...]:
    found = (find(cluster, workload.key, name) for name in workload.depends_on)
    return tuple(dependency.key for dependency in found if dependency)


def index(cluster: Cluster, workload: Workload, *, gone: bool = False) -> None:
    """A workload at rest stays in memory for as long as anything depends on it, and its row says so."""
    for key in cluster.dependents.set(workload.key, () if gone else _watched(workload)):
        if key.kind.dormant and (dependency := cluster.workload(key)):
            cluster.save(dependency)


def _watched(workload: Workload) -> tuple[Key, ...]:
    return tuple(key for name in workload.depends_on for key in candidates(workload.key, name))


def gate(cluster: Cluster, workload: Workload, plan: Plan) -> tuple[Plan, Ending | None]:
    """The plan as far as dependencies allow it, and what it waits for if that is not all the way."""
    conditions = workload.depends_on
    if not conditions:
        return plan, None
    plan = replace(plan, revisit_after=plan.revisit_after + _watched(workload))
    live, planned = cluster.live(workload), plan.keep.union(plan.run)
    if _has_begun(workload, live):
        # That a job once succeeded stays true, even if it has since been deleted.
        conditions = {name: wanted for name, wanted in conditions.items() if wanted is Condition.RUNNING}
    unmet = [cause for name, wanted in conditions.items() if (cause := _unmet(cluster, workload.key, name, wanted))]
    if not unmet or planned <= set(map(SlotKey.of, live)):
        return plan, None
    # Nothing that serves is stopped for a version that cannot start.
    serving = (SlotKey.of(each) for each in live if each.launch.routed and each.generation != workload.version)
    hopeless = any(cause.reason is Reason.DEPENDENCY_FAILED for cause in unmet)
    reason = Reason.DEPENDENCY_FAILED if hopeless else Reason.WAITING_FOR_DEPENDENCY
    return replace(plan, run={}, keep=planned.union(serving)), Ending(reason, " ".join(each.message for each in unmet))


def _has_begun(workload: Workload, live: list[Attempt]) -> bool:
    summary = (each.generation for slot in workload.slots.values() for each in slot.history)
    return workload.version in {*summary, *(attempt.generation for attempt in live)}


def _unmet(cluster: Cluster, dependent: Key, name: str, wanted: Condition) -> Ending | None:
    if (dependency := find(cluster, dependent, name)) is None:
        return Ending(Reason.WAITING_FOR_DEPENDENCY, f'It waits for "{name}", which does not exist.')
    state = policy_of(cluster, dependency).status(cluster, dependency).state
    if wanted is Condition.RUNNING:
        met = not dependency.deleting and any(attempt.ready for attempt in cluster.live(dependency))
    else:
        met = state is (State.SUCCEEDED if wanted is Condition.SUCCEEDED else State.FAILED)
    goal = "be running" if wanted is Condition.RUNNING else f"have {wanted}"
    reason = Reason.DEPENDENCY_FAILED if state is State.FAILED else Reason.WAITING_FOR_DEPENDENCY
    return None if met else Ending(reason, f"It waits for {dependency.key} to {goal}; that is {state}.")


def deletion_plan(cluster: Cluster, workload: Workload) -> Plan:
    """A deleted workload's plan: to stop, once those of its dependents that are being deleted too have."""
    dependents = filter(None, map(cluster.workload, cluster.dependents.referring_to(workload.key)))
    deleted = (each.key for each in dependents if each.deleting)
    ahead = tuple(key for key in deleted if find(cluster, key, workload.key.name) is workload)
    return Plan(keep=frozenset(map(SlotKey.of, cluster.live(workload))), revisit_after=ahead) if ahead else Plan()


def refuse_cycles(cluster: Cluster, manifests: Sequence[Manifest]) -> None:
    coming = {each.key: each.depends_on for each in manifests if each.kind in DEPENDABLE}

    def needs(key: Key) -> Iterator[Key]:
        stored = cluster.workload(key)
        for name in coming.get(key, stored.depends_on if stored else ()):
            # Both meanings count, since deleting a service turns its name over to a job.
            yield from (each for each in candidates(key, name) if each in coming or each in cluster.objects)

    cleared: set[Key] = set()
    for index, manifest in enumerate(manifests):
        if manifest.key in coming and (cycle := _find_cycle(manifest.key, needs, cleared)):
            names = " -> ".join(key.name for key in cycle)
            message = f"{manifest.key}: spec.dependsOn: these form a cycle: {names}. Remove one of the dependencies."
            raise Invalid(message, document=index, path=("spec", "dependsOn"))


def _find_cycle(start: Key, needs: Callable[[Key], Iterator[Key]], cleared: set[Key]) -> list[Key] | None:
    """Depth first, with a stack of its own, since a chain may be longer than Python's."""
    path = {start: needs(start)}
    while path:
        key = next(reversed(path))
        if (needed := next(path[key], None)) is None:
            cleared.add(path.popitem()[0])
        elif needed in path:
            return [*list(path)[list(path).index(needed) :], needed]
        elif needed not in cleared:
            path[needed] = needs(needed)
    return None
