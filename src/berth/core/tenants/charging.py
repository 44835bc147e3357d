"""Which queue a namespace's work is charged to, and for how much.

A Queue that lists a namespace is its default. A Quota's queue is **imposed**: work leaves it only for a queue that
lists the namespace, and is charged for all that it could use, whatever it reserves.
"""

from berth.core.lifecycle import SETTLED
from berth.core.placement.room import SINGULAR, matches
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.state.ledger import Account
from berth.core.state.tenants import DefaultQueue
from berth.model.attempts import Launch, Profile
from berth.model.names import Key, Kind
from berth.model.quantities import CPU, CPU_POOL, MEMORY, Amounts, amount, amounts
from berth.model.spec.cluster_objects import Flavor, Queue, QueueAlias
from berth.model.spec.tasks import Task
from berth.model.spec.workloads import Queued

CEILINGS = {CPU: 1000, MEMORY: 512 * 2**20}
"""What a task that states none of a resource is charged and held to, if its imposed queue limits that."""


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
    if not (limited := _limited(cluster, namespace, queue)):
        return {}
    found = _ceilings(limited, task, profile)
    if MEMORY in limited and task.limits.memory:
        found[MEMORY] = amount(MEMORY, task.limits.memory)
    pools = amounts({CPU_POOL + pool: text for pool, text in task.cpu_pools.items()})
    if CPU in limited and (unlimited := sum(millis for pool, millis in pools.items() if pool not in limited)):
        found[CPU] = unlimited
    return found


def confined(cluster: Cluster, queue: str | None, launch: Launch) -> Launch:
    """Held to what it is charged. Warm instances would run its program uncharged, so it has none."""
    if not (limited := _limited(cluster, launch.workload.namespace, queue)):
        return launch
    return launch.confined(_ceilings(limited, launch.task, launch))


def _limited(cluster: Cluster, namespace: str, queue: str | None) -> set[str]:
    """The resources that the queue limits, if a Quota has imposed any on the namespace."""
    default = cluster.tenants.queues.get(namespace)
    account = cluster.ledger.accounts.get(queue or "") if default and default.imposed else None
    return account.tree.limited if account else set()


def _ceilings(limited: set[str], task: Task, profile: Profile) -> Amounts:
    found = {}
    if CPU in limited and not (task.cpu_pools or amount(CPU, task.resources.get(CPU, "0"))):
        found[CPU] = CEILINGS[CPU]
    if MEMORY in limited and not amount(MEMORY, task.memory_limit or "0"):
        # Memory that was saved under no limit must still fit.
        needed_bytes = 2 * profile.restore.size_bytes if profile.restore else 0
        found[MEMORY] = (needed_bytes // CEILINGS[MEMORY] + 1) * CEILINGS[MEMORY]
    return found


def review(cluster: Cluster) -> None:
    """Queues or Quotas have changed. Work that waits moves, and work that runs is counted where it now belongs."""
    before, cluster.tenants.queues = cluster.tenants.queues, _default_queues(cluster)
    concerned = before.keys() | cluster.tenants.queues.keys()
    for attempt in cluster.attempts.values() if concerned else ():
        if attempt.namespace in concerned:
            _recharge(cluster, attempt)
    for group in cluster.pending.all():
        if group.request.namespace in concerned:
            for waiter in group.waiters:
                cluster.mark_dirty(waiter.key)
    cluster.rebuild_ledger()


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


def _flavors(cluster: Cluster, account: Account, attempt: Attempt) -> dict[str, str]:
    """For each resource, the first flavor that lists it: one that has the attempt's node, if any has."""

    def is_elsewhere(name: str) -> bool:
        flavor = cluster.setting(Flavor, name)
        return flavor is not None and not matches(cluster.nodes[attempt.node], flavor.spec.node_labels.items())

    names = sorted(account.listed, key=is_elsewhere)
    wanted = (resource for resource, count in attempt.charges.items() if count and not resource.startswith(SINGULAR))
    return {each: next((name for name in names if each in account.listed[name]), "") for each in wanted}
