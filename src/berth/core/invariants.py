"""What must be true of the server's memory between any two steps. `berth check` and the simulation both ask."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from berth.core.lifecycle import SETTLED
from berth.core.state.cluster import Cluster, DeadlineOf, LeaseOf
from berth.core.state.ledger import When, charges_of
from berth.core.state.nodes import Node
from berth.core.state.tenants import holdings_of
from berth.model.api.status import Problem
from berth.model.attempts import Phase
from berth.model.timeouts import stretched

LATENESS_S = stretched(2.0)
"""How far behind its alarms a busy server may be before a deadline counts as missed."""


def violations(cluster: Cluster) -> Iterator[Problem]:
    if not cluster.on_hold:
        yield from _deadlines(cluster)
    yield from _owners(cluster)
    yield from _recount_quota(cluster)
    yield from _recount_holdings(cluster)
    for name in cluster.nodes.working.keys() ^ {node.name for node in cluster.nodes.values() if node.takes_work}:
        yield Problem(promise="stale", subject=f'Node "{name}"', message="It is miscounted among the ready nodes.")
    for node in cluster.nodes.values():
        yield from _recount(node)
        yield from _recount_cores(node)


def _deadlines(cluster: Cluster) -> Iterator[Problem]:
    for attempt in cluster.attempts.values():
        if attempt.phase is Phase.LOST:
            continue
        alarm = LeaseOf(attempt.node) if attempt.phase is Phase.RUNNING else DeadlineOf(attempt.id)
        due = cluster.timers.get(alarm)
        if due is None or due + LATENESS_S < cluster.now:
            message = f"Attempt {attempt.id} is {attempt.phase} with no deadline ahead of it."
            yield Problem(promise="stuck", subject=str(attempt.launch.workload), message=message)


def _owners(cluster: Cluster) -> Iterator[Problem]:
    live = [attempt for attempt in cluster.attempts.values() if attempt.phase not in SETTLED]
    filled = Counter((attempt.owner, attempt.slot, attempt.generation) for attempt in live)
    for attempt in live:
        subject = str(attempt.launch.workload)
        if cluster.owner(attempt) is None:
            yield Problem(promise="leaked", subject=subject, message=f"Attempt {attempt.id} has no workload.")
        if filled[attempt.owner, attempt.slot, attempt.generation] > 1:
            yield Problem(promise="stale", subject=subject, message=f"Slot {attempt.slot} is filled twice.")
    for (disk, read_only), users in cluster.attempts.by_disk.items():
        if len(users) > 1 and not read_only:
            yield Problem(promise="stale", subject=f"Disk {disk}", message=f"It has two writers: {', '.join(users)}.")
    holders = {attempt.id for workers in cluster.pools.taken.values() for attempt in workers.values()}
    for attempt_id in holders ^ {attempt.id for attempt in live if attempt.held_pool}:
        yield Problem(promise="leaked", subject=attempt_id, message="Its worker and its phase disagree.")


def _recount(node: Node) -> Iterator[Problem]:
    claimed: Counter[str] = Counter()
    for attempt in node.attempts.values():
        claimed.update(attempt.claims)
    if claimed != node.used:
        message = f"It counts {dict(node.used)} as used, but its attempts claim {dict(claimed)}."
        yield Problem(promise="leaked", subject=str(node.key), message=message)


def _recount_quota(cluster: Cluster) -> Iterator[Problem]:
    held = defaultdict(list)
    for attempt in cluster.attempts.values():
        if attempt.phase not in SETTLED:
            held[attempt.queue].append(attempt)
    for name, account in cluster.ledger.accounts.items():
        from_below = (child.used[When.NOW] - Counter(child.kept) for child in account.children)
        if (claimed := sum(from_below, charges_of(held[name]))) != account.used[When.NOW]:
            message = f"It counts {dict(account.used[When.NOW])} as used, but its attempts claim {dict(claimed)}."
            yield Problem(promise="leaked", subject=f'Queue "{name}"', message=message)


def _recount_holdings(cluster: Cluster) -> Iterator[Problem]:
    held = defaultdict[str, Counter[str]](Counter)
    for attempt in cluster.attempts.values():
        if attempt.phase not in SETTLED:
            held[attempt.namespace].update(holdings_of(attempt))
    for namespace in held.keys() | cluster.tenants.held.keys():
        if (counted := Counter(cluster.tenants.held.get(namespace))) != held[namespace]:
            message = f"It counts {dict(counted)} as held, but its attempts hold {dict(held[namespace])}."
            yield Problem(promise="leaked", subject=f'Namespace "{namespace}"', message=message)


def _recount_cores(node: Node) -> Iterator[Problem]:
    held = Counter(cpu for each in node.attempts.values() if each.launch.pinning for cpu in each.launch.pinning.held)
    if held != Counter(node.cpus.holders.keys()):
        counted, really = sorted(node.cpus.holders), sorted(held.elements())
        message = f"It counts CPUs {counted} as held, but its attempts hold {really}."
        yield Problem(promise="leaked", subject=str(node.key), message=message)
