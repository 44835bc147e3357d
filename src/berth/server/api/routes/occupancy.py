"""Who is where: the actors on each pool's workers, and the tasks on a node."""

from datetime import datetime
from heapq import nsmallest

from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.state.usage import worker_name
from berth.core.workloads.status import state_of
from berth.model.api.status import Object, State, View
from berth.model.names import Key, Kind
from berth.model.quantities import show_amounts
from berth.model.spec.settings import WorkerPool
from berth.server.api.routes.objects import require_view
from berth.server.api.table import Query, Request, route

MAX_POOLS = 50
MAX_WORKERS = 100
"""Of each pool."""
MAX_TASKS = 200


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


@route("GET", "/v1/occupancy")
async def occupancy(request: Request) -> Occupancy:
    """Each worker pool, with its workers that are taken."""
    revision = request.control.feed.revision

    def use(cluster: Cluster, pool: Key) -> PoolUse:
        taken = () if request.grant.namespace else nsmallest(MAX_WORKERS, cluster.pools.taken.get(pool.name, ()))
        workers = (Key.of(Kind.WORKER, worker_name(pool.name, index)) for index in taken)
        return PoolUse(pool=require_view(cluster, pool), busy=[require_view(cluster, key) for key in workers])

    def look(cluster: Cluster) -> Occupancy:
        pools = sorted(pool.key for pool in cluster.settings(WorkerPool))
        return Occupancy(pools=[use(cluster, key) for key in pools[:MAX_POOLS]], total=len(pools), revision=revision)

    return await request.control.preview([], look)


@route("GET", "/v1/nodes/{name}/tasks")
async def node_tasks(request: Request, query: Query) -> NodeTasks:
    """The first of the attempts that hold room on a node, of the namespace given."""
    key, scope = Key.of(Kind.NODE, request.http.match_info["name"]), query.scope
    request.grant.require_namespace(scope)

    def look(cluster: Cluster) -> NodeTasks:
        require_view(cluster, key)
        held = cluster.nodes[key.name].attempts.values()
        own = [attempt for attempt in held if scope in (None, attempt.launch.workload.namespace)]
        first = nsmallest(MAX_TASKS, own, key=lambda attempt: (attempt.launch.workload, attempt.slot))
        return NodeTasks(items=[_task(cluster, attempt) for attempt in first], total=len(own))

    return await request.control.preview([], look)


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
        since=cluster.moment(attempt.since),
        claims=show_amounts(attempt.claims),
    )
