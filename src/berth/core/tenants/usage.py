"""What a namespace uses, as it is shown, and the recount that `berth check` holds that to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

from berth.core.lifecycle import SETTLED
from berth.core.placement.room import SINGULAR
from berth.core.records.attempts import Attempt
from berth.core.records.objects import KindRow
from berth.core.state.cluster import Cluster
from berth.core.tenants import quotas
from berth.model.api.status import Problem
from berth.model.api.usage import NamespaceUsage, StorageUsage
from berth.model.names import COUNTED
from berth.model.quantities import show_amounts

SORTS = ("snapshots", "volumes", "images", "uploads", "logs")

Grouping = Literal["namespace", "queue", "workload"]


def namespaces(cluster: Cluster) -> set[str]:
    """All that use anything, or have limits."""
    tenants, with_rows = cluster.tenants, (row.key.namespace for row in cluster.side_rows())
    return {*tenants.held, *tenants.tallies, *tenants.log_bytes, *tenants.queues, *cluster.quotas, *with_rows} - {""}


def of_namespaces(cluster: Cluster, uploaded_bytes: dict[str, int]) -> list[NamespaceUsage]:
    """For each namespace that is a key of `uploaded_bytes`."""
    running = defaultdict(list)
    for attempt in _live(cluster):
        running[attempt.namespace].append(attempt)
    return [_of_namespace(cluster, each, running[each], size) for each, size in sorted(uploaded_bytes.items())]


def _of_namespace(cluster: Cluster, namespace: str, running: list[Attempt], uploaded_bytes: int) -> NamespaceUsage:
    specs, default = quotas.specs_of(cluster, namespace), cluster.tenants.queues.get(namespace)
    parts = dict.fromkeys(SORTS, 0) | quotas.stored_in(cluster, namespace)
    parts |= {"uploads": uploaded_bytes, "logs": cluster.tenants.log_bytes[namespace]}
    usage = _row(cluster, namespace, default.name if default else None, None, running)
    usage.actors, usage.actors_limit = quotas.actors_in(cluster, namespace), quotas.actors_limit(specs)
    usage.storage = StorageUsage(used_bytes=sum(parts.values()), limit_bytes=quotas.storage_limit(specs), parts=parts)
    return usage


def of_running(cluster: Cluster, namespace: str | None, by: Grouping) -> list[NamespaceUsage]:
    groups = defaultdict(list)
    for attempt in _live(cluster):
        if namespace in (None, (key := attempt.launch.workload).namespace):
            workload = f"{key.kind.lower()}/{key.name}" if by == "workload" else ""
            groups[key.namespace, attempt.queue or "", workload].append(attempt)
    return [
        _row(cluster, its, queue or None, name or None, groups[its, queue, name]) for its, queue, name in sorted(groups)
    ]


def _row(
    cluster: Cluster, namespace: str, queue: str | None, workload: str | None, attempts: list[Attempt]
) -> NamespaceUsage:
    running, nominal = Counter[str](), Counter[str]()
    for attempt in attempts:
        running.update({each: count for each, count in attempt.charges.items() if not each.startswith(SINGULAR)})
    account = cluster.ledger.accounts.get(queue or "")
    for (_, resource), count in account.nominal.items() if account and not workload else ():
        nominal[resource] += count
    return NamespaceUsage(
        namespace=namespace,
        queue=queue,
        workload=workload,
        running=show_amounts(+running),
        nominal=show_amounts(nominal),
    )


def _live(cluster: Cluster) -> Iterator[Attempt]:
    return (attempt for attempt in cluster.attempts.values() if attempt.phase not in SETTLED)


class Recount:
    """It is given every object, dormant or not."""

    def __init__(self) -> None:
        self._actors, self._stored_bytes = Counter[str](), Counter[str]()

    def add(self, rows: Iterable[KindRow]) -> None:
        for row in rows:
            self._actors[row.key.namespace] += row.key.kind in COUNTED
            self._stored_bytes[row.key.namespace] += sum(row.stored_bytes.values())

    def problems(self, cluster: Cluster) -> Iterator[Problem]:
        self.add(cluster.side_rows())
        for namespace in sorted({*namespaces(cluster), *self._actors} - {""}):
            counts = {"actors": (quotas.actors_in(cluster, namespace), self._actors[namespace])}
            if cluster.identity.tallied:
                counts["stored bytes"] = (
                    sum(quotas.stored_in(cluster, namespace).values()),
                    self._stored_bytes[namespace],
                )
            for what, (counted, found) in counts.items():
                if counted != found:
                    message = f"It counts {counted} {what}, but has {found}."
                    yield Problem(promise="leaked", subject=f'Namespace "{namespace}"', message=message)
