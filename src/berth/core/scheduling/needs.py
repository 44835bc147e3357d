"""The waiting work that more nodes could start: that which has its quota, its workers and an open queue."""

from collections import Counter

from msgspec.structs import replace

from berth.core.nodes import restoring
from berth.core.placement.fitting import closed
from berth.core.placement.flavors import options
from berth.core.placement.room import Room, node_share
from berth.core.state.cluster import Cluster
from berth.core.state.ledger import Account, Charges, When
from berth.core.state.nodes import Node
from berth.core.state.pending import SchedulingRequest
from berth.model.api.needs import WORKER, Choice, Need, Needs, NodeRoom, Part
from berth.model.api.status import Reason
from berth.model.errors import Unavailable


def needs(cluster: Cluster) -> Needs:
    if notice := restoring.notice(cluster):
        # Its nodes may hold work that it does not know of, and so must not be taken for idle.
        raise Unavailable(notice)
    room = Room.later(cluster)
    allowance, waiting, held_up = _Allowance(cluster, room), list[Need](), set[str]()
    try:
        for group in sorted(cluster.pending.all(), key=lambda group: group.order):
            account = cluster.ledger.accounts.get(group.request.queue or "")
            for _ in () if group.request.queue in held_up else group.waiters:
                if (need := allowance.take(group.request)) is None:
                    if account and account.spec.order == "strict" and group.blocked is Reason.WAITING_FOR_QUOTA:
                        held_up.add(account.name)
                    break
                if waiting and (waiting[-1].parts, waiting[-1].within) == (need.parts, need.within):
                    waiting[-1].copies += 1
                else:
                    waiting.append(need)
    finally:
        allowance.give_back(0)
    claimed = {resource for need in waiting for part in need.parts for resource in part.claims}
    return Needs(waiting=waiting, nodes=[_room_on(node, room, claimed) for node in cluster.nodes.values()])


class _Allowance:
    """Hands quota and pools' workers to waiting work in turn. Quota is charged to the ledger until given back."""

    def __init__(self, cluster: Cluster, room: Room) -> None:
        self._cluster, self._room = cluster, room
        self._charged: list[tuple[Account, Charges]] = []
        self._workers: Counter[str] = Counter()

    def give_back(self, keep: int) -> None:
        while len(self._charged) > keep:
            account, charges = self._charged.pop()
            account.charge(charges, -1, When.LATER)

    def take(self, request: SchedulingRequest) -> Need | None:
        account = self._cluster.ledger.accounts.get(request.queue or "")
        if request.queue and closed(self._cluster, request, account):
            return None
        before, parts, workers = len(self._charged), [], Counter[str]()
        for demand in [replace(request.demands[0], count=request.min_count)] if request.min_count else request.demands:
            claims, has_workers = dict(demand.claims), True
            if demand.pool and (free := self._room.free_workers(demand.pool)) is not None:
                workers[demand.pool] += demand.count
                has_workers = self._workers[demand.pool] + workers[demand.pool] <= free
            elif demand.pool:
                claims[WORKER + demand.pool] = 1
            usable = [
                option
                for option in options(self._cluster, account, demand)[0]
                if not (account and account.lacks(option.charges(demand.count), When.LATER))
            ]
            if demand.only_node or not (usable and has_workers):
                self.give_back(before)
                return None
            if account:
                account.charge(charges := usable[0].charges(demand.count), +1, When.LATER)
                self._charged.append((account, charges))
            choices = [Choice(selector=dict(o.demand.selector), tolerations=o.demand.tolerations) for o in usable]
            within = demand.closeness.required if demand.closeness else None
            part = Part(count=demand.count, claims=claims, runtime=demand.runtime, choices=choices, within=within)
            parts.append(part)
        self._workers += workers
        return Need(parts=parts, within=request.closeness.required if request.closeness else None)


def _room_on(node: Node, room: Room, resources: set[str]) -> NodeRoom:
    record = node.record

    def free(resource: str) -> int:
        if not resource.startswith(WORKER):
            return room.free(node, resource)
        pool = resource.removeprefix(WORKER)
        vacating = room.cluster.attempts.vacating
        leaving = sum(each.held_pool == pool and each.id in vacating for each in node.attempts.values())
        return node_share(node) - node.workers[pool] + leaving

    return NodeRoom(
        name=node.name,
        labels=record.info.labels,
        taints=record.info.taints,
        runtimes=frozenset(record.info.runtimes),
        free={resource: free(resource) for resource in sorted(resources)},
        busy=bool(node.attempts),
        open=not (record.absence or record.cordoned or node.quarantined),
        connected=node.link is not None,
        absent=record.absence is not None,
    )
