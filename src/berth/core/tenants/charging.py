"""Which queue a namespace's work is charged to, and for how much.

A Queue that lists a namespace is its default. A Quota's queue is **imposed**: work leaves it only for a queue that
lists the namespace, and is charged for all that it could use, whatever it reserves. That queue is then closed to the
namespaces that neither it nor their own Quotas tie to it.
"""

from collections.abc import Iterable

from berth.core.lifecycle import SETTLED
from berth.core.placement.room import SINGULAR, matches
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.state.ledger import Account, When
from berth.core.state.tenants import DefaultQueue, admits
from berth.model.attempts import Launch, Profile
from berth.model.names import Key, Kind
from berth.model.quantities import CPU, CPU_POOL, MEMORY, Amounts, amount, amounts
from berth.model.spec.cluster_objects import Flavor, Queue, QueueAlias, Quota
from berth.model.spec.tasks import Task
from berth.model.spec.workloads import Queued

CEILINGS = {CPU: 1000, MEMORY: 512 * 2**20}
"""What a task that states none of a resource is charged and held to, if its imposed queue limits that."""
LEAST_CEILINGS = {CPU: 100, MEMORY: 128 * 2**20}
"""Under a queue that is smaller than those, they come down this far."""
BUILT_INS_PER_QUEUE = 4
"""A limit of Berth's own choosing takes no more than this part of a queue's memory."""


def named_queue(cluster: Cluster, namespace: str, spec: Queued | None) -> str | None:
    if spec is None or spec.queue is None:
        return None
    alias = cluster.setting(QueueAlias, spec.queue, namespace)
    return (alias.spec.queue if alias else spec.queue).lower()


def queue_of(cluster: Cluster, namespace: str, spec: Queued | None) -> str | None:
    return _queue_for(cluster, namespace, named_queue(cluster, namespace, spec))


def _queue_for(cluster: Cluster, namespace: str, named: str | None) -> str | None:
    if (default := cluster.tenants.queues.get(namespace)) is None:
        return named
    if named and default.imposed:
        account = cluster.ledger.accounts.get(named)
        return named if account and namespace in (account.spec.namespaces or ()) else default.name
    return named or default.name


def charged(cluster: Cluster, namespace: str, queue: str | None, task: Task, profile: Profile) -> Amounts:
    """What it is charged in place of its claims."""
    if not (account := _under_quota(cluster, namespace, queue)):
        return {}
    limited = account.tree.limited
    held_to = {resource: ceiling for resource, ceiling in task.ceilings.items() if resource in limited}
    found = _ceilings(account, task, profile) | held_to
    if MEMORY in limited and task.limits.memory:
        found.setdefault(MEMORY, amount(MEMORY, task.limits.memory))
    pools = amounts({CPU_POOL + pool: text for pool, text in task.cpu_pools.items()})
    if CPU in limited and (unlimited := sum(millis for pool, millis in pools.items() if pool not in limited)):
        found[CPU] = unlimited
    return found


def confined(cluster: Cluster, queue: str | None, launch: Launch) -> Launch:
    """Held to what it is charged. Warm instances would run its program uncharged, so it has none."""
    if not (account := _under_quota(cluster, launch.workload.namespace, queue)):
        return launch
    return launch.confined(_ceilings(account, launch.task, launch))


def _under_quota(cluster: Cluster, namespace: str, queue: str | None) -> Account | None:
    """The queue's account, if it limits anything and a Quota has imposed any queue on the namespace."""
    default = cluster.tenants.queues.get(namespace)
    account = cluster.ledger.accounts.get(queue or "") if default and default.imposed else None
    return account if account and account.tree.limited else None


def _ceilings(account: Account, task: Task, profile: Profile) -> Amounts:
    """For what its user has left unsaid. Berth's own choice is never the reason that it cannot fit."""
    found, limited = {}, account.tree.limited
    if CPU in limited and not (task.cpu_pools or amount(CPU, task.resources.get(CPU, "0"))):
        found[CPU] = min(CEILINGS[CPU], _most(account, CPU))
    if MEMORY in limited:
        stated_bytes = amount(MEMORY, task.memory_limit or "0")
        if not stated_bytes:
            found[MEMORY] = _memory_ceiling(account, profile, 0)
        elif profile.has_built_in_limit:
            part_bytes = _most(account, MEMORY) // BUILT_INS_PER_QUEUE >> 20 << 20
            least_bytes = max(part_bytes, amount(MEMORY, task.resources.get(MEMORY, "0")))
            if (ceiling_bytes := _memory_ceiling(account, profile, least_bytes)) < stated_bytes:
                found[MEMORY] = ceiling_bytes
    return found


def _memory_ceiling(account: Account, profile: Profile, least_bytes: int) -> int:
    """Memory that was saved under a higher limit must still fit, even if the task must wait for a larger queue."""
    saved_bytes = profile.restore.size_bytes if profile.restore else 0
    ample_bytes = (2 * saved_bytes // CEILINGS[MEMORY] + 1) * CEILINGS[MEMORY]
    return max(min(ample_bytes, _most(account, MEMORY)), saved_bytes, least_bytes)


def _most(account: Account, resource: str) -> int:
    """That one task could ever have."""
    return max([LEAST_CEILINGS[resource], *(account.free((each, resource), When.EMPTY) for each in account.listed)])


def review(cluster: Cluster) -> None:
    """Queues or Quotas have changed. Work that waits moves, and work that runs is counted where it now belongs."""
    tenants = cluster.tenants
    before, tenants.queues = tenants.queues, _default_queues(cluster)
    tenants.owners = owners_of(quota.manifest for its in cluster.quotas.values() for quota in its.values())
    concerned = before.keys() | tenants.queues.keys()
    for attempt in cluster.attempts.values() if concerned else ():
        if attempt.namespace in concerned or attempt.queue in tenants.owners or attempt.queue_named:
            _recharge(cluster, attempt)
    for group in cluster.pending.all():
        if group.request.namespace in concerned:
            for waiter in group.waiters:
                cluster.mark_dirty(waiter.key)
    cluster.rebuild_ledger()


def owners_of(quotas: Iterable[Quota]) -> dict[str, set[str]]:
    owners: dict[str, set[str]] = {}
    for quota in quotas:
        if quota.spec.queue:
            owners.setdefault(quota.spec.queue.lower(), set()).add(quota.key.namespace)
    return owners


def _default_queues(cluster: Cluster) -> dict[str, DefaultQueue]:
    """Of several queues that list a namespace, the one that lists the fewest, and then the first by name."""
    found: dict[str, DefaultQueue] = {}
    for queue in sorted(cluster.settings(Queue), key=lambda each: (len(each.spec.namespaces or ()), each.key.name)):
        for namespace in queue.spec.namespaces or ():
            found.setdefault(namespace, DefaultQueue(queue.key.name, imposed=False))
    for namespace, quotas in cluster.quotas.items():
        for name in filter(None, (quota.manifest.spec.queue for quota in quotas.values())):
            found[namespace] = DefaultQueue(name.lower(), imposed=True)
    return found


def _recharge(cluster: Cluster, attempt: Attempt) -> None:
    """The ledger must then be rebuilt."""
    named = attempt.queue if attempt.queue_named is None else attempt.queue_named or None
    queue = _queue_for(cluster, attempt.namespace, named)
    if _is_anothers(cluster, attempt.namespace, queue):
        queue = _queue_for(cluster, attempt.namespace, None)  # It goes on, but not at the owners' cost.
    its = charged(cluster, attempt.namespace, queue, attempt.launch.task, attempt.launch)
    account = cluster.ledger.accounts.get(queue or "")
    if (queue, its) == (attempt.queue, attempt.charged) and (attempt.flavors or not account):
        return
    for name in filter(None, (attempt.queue, queue)):
        cluster.mark_changed(Key.of(Kind.QUEUE, name))
    attempt.queue, attempt.queue_named, attempt.charged = queue, None if queue == named else named or "", its
    attempt.flavors = _flavors(cluster, account, attempt) if account else {}
    cluster.save(attempt)
    if attempt.phase not in SETTLED:
        cluster.mark_changed(attempt.launch.workload)


def _is_anothers(cluster: Cluster, namespace: str, queue: str | None) -> bool:
    account, owners = cluster.ledger.accounts.get(queue or ""), cluster.tenants.owners.get(queue or "")
    return bool(account and owners and not admits(namespace, account.spec.namespaces, owners))


def _flavors(cluster: Cluster, account: Account, attempt: Attempt) -> dict[str, str]:
    """For each resource, the first flavor that lists it: one that has the attempt's node, if any has."""

    def is_elsewhere(name: str) -> bool:
        flavor = cluster.setting(Flavor, name)
        return flavor is not None and not matches(cluster.nodes[attempt.node], flavor.spec.node_labels.items())

    names = sorted(account.listed, key=is_elsewhere)
    wanted = (resource for resource, count in attempt.charges.items() if count and not resource.startswith(SINGULAR))
    return {each: next((name for name in names if each in account.listed[name]), "") for each in wanted}
