"""Taking a node out of service and putting it back, and what runs where."""

from datetime import datetime
from heapq import nsmallest

from berth.core.events import CordonAsked, DrainAsked
from berth.core.nodes.maintenance import left_to_drain
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.state.usage import worker_name
from berth.core.workloads.status import state_of
from berth.model.api.access import Role
from berth.model.api.status import Object, State, View
from berth.model.errors import TimedOut
from berth.model.names import DEFAULT_NAMESPACE, Key, Kind
from berth.model.quantities import show_amounts, show_seconds
from berth.model.spec.cluster_objects import WorkerPool
from berth.server.auth.grants import Grant
from berth.server.control.feed import wait_and_clear
from berth.server.operations.base import Context, Seconds, require_scope, requires, writes
from berth.server.operations.objects.reading import get_object, require_view
from berth.system.clock import uptime

MAX_POOLS = 50
MAX_WORKERS = 100
"""Of each pool."""
MAX_TASKS = 200


@writes(Kind.NODE)
async def cordon(context: Context, grant: Grant, key: Key) -> Object:
    """Place no new work on a node."""
    await context.control.submit(CordonAsked(key, True, by=grant.who))
    return await get_object(context, key)


@writes(Kind.NODE)
async def uncordon(context: Context, grant: Grant, key: Key) -> Object:
    """Let a node take work again."""
    await context.control.submit(CordonAsked(key, False, by=grant.who))
    return await get_object(context, key)


@writes(Kind.NODE)
async def drain(context: Context, grant: Grant, key: Key, *, timeout_s: Seconds = 600) -> Object:
    """Cordon a node and empty it. Replies once its tasks have left and its snapshots and volumes are copied."""
    control, deadline = context.control, uptime() + timeout_s
    with control.feed.subscribe(key) as changed:
        await control.submit(DrainAsked(key, by=grant.who))
        while left := await control.read([], lambda cluster: left_to_drain(cluster, key)):
            if not await wait_and_clear(changed, deadline - uptime()):
                raise TimedOut(f"After {show_seconds(timeout_s)}, {key} is still draining: {left}")
    return await get_object(context, key)


class PoolUse(View, kw_only=True):
    pool: Object
    busy: list[Object]
    """Its first workers that have an actor. Empty for a token of one namespace, which may not see workers."""


class Occupancy(View, kw_only=True):
    pools: list[PoolUse]
    total: int
    revision: int
    """From which a watch of workers goes on."""


class NodeTask(View, kw_only=True):
    kind: Kind
    namespace: str
    name: str
    stage: str | None
    index: int
    attempt: str
    state: State
    since: datetime
    claims: dict[str, str]


class NodeTasks(View, kw_only=True):
    items: list[NodeTask]
    total: int


@requires(Role.VIEWER)
async def occupancy(context: Context, grant: Grant) -> Occupancy:
    """Each worker pool, with its workers that are taken."""
    revision = context.control.feed.revision

    def use(cluster: Cluster, pool: Key) -> PoolUse:
        taken = () if grant.namespace else nsmallest(MAX_WORKERS, cluster.pools.taken.get(pool.name, ()))
        workers = (Key.of(Kind.WORKER, worker_name(pool.name, index)) for index in taken)
        return PoolUse(pool=require_view(cluster, pool), busy=[require_view(cluster, key) for key in workers])

    def read(cluster: Cluster) -> Occupancy:
        pools = sorted(pool.key for pool in cluster.settings(WorkerPool))
        return Occupancy(pools=[use(cluster, key) for key in pools[:MAX_POOLS]], total=len(pools), revision=revision)

    return await context.control.read([], read)


@requires(Role.VIEWER)
async def node_tasks(context: Context, grant: Grant, node: str, *, namespace: str = DEFAULT_NAMESPACE) -> NodeTasks:
    """The first of the attempts that hold room on a node, of the namespace given."""
    key, scope = Key.of(Kind.NODE, node), require_scope(grant, namespace)

    def read(cluster: Cluster) -> NodeTasks:
        require_view(cluster, key)
        held = cluster.nodes[key.name].attempts.values()
        own = [attempt for attempt in held if scope in (None, attempt.launch.workload.namespace)]
        first = nsmallest(MAX_TASKS, own, key=lambda attempt: (attempt.launch.workload, attempt.slot))
        return NodeTasks(items=[_task(cluster, attempt) for attempt in first], total=len(own))

    return await context.control.read([], read)


def _task(cluster: Cluster, attempt: Attempt) -> NodeTask:
    workload = attempt.launch.workload
    return NodeTask(
        kind=workload.kind,
        namespace=workload.namespace,
        name=workload.name,
        stage=attempt.stage,
        index=attempt.index,
        attempt=attempt.id,
        state=state_of(cluster, attempt),
        since=cluster.moment(attempt.shown_since),
        claims=show_amounts(attempt.claims),
    )
