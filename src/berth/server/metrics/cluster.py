"""The cluster's gauges, which are read from the server's memory at each scrape. None of them touches the store."""

from collections import Counter
from collections.abc import Mapping

from berth.core.placement.room import pool_size
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.volumes.holders import unsaved_on
from berth.kinds.actor.record import ActorRecord
from berth.kinds.actor.saves import unsaved_since
from berth.kinds.queue.policy import queue_status
from berth.kinds.service.record import ServiceRecord
from berth.kinds.stream.readings import Readings
from berth.kinds.stream.record import StreamRecord
from berth.kinds.stream.status import stream_status
from berth.model.api.status import Reason
from berth.model.attempts import Phase
from berth.model.link.metrics import NodeMetrics
from berth.model.quantities import amount, is_cpu
from berth.model.spec.cluster_objects import WorkerPool
from berth.server.metrics.meters import WORKLOADS
from berth.server.metrics.scrape import LAG_BOUNDS_S, Labels, Scrape

NODE_STATES = ("ready", "cordoned", "set_aside", "disk_pressure", "left", "unknown")
OVERDUE_AFTER_S = 5.0


def cluster_gauges(cluster: Cluster, reported: Mapping[int, NodeMetrics]) -> Scrape:
    """`reported` are the latest on each open link."""
    scrape = Scrape()
    _collect_nodes(scrape, cluster)
    _collect_agents(
        scrape, {node.name: reported[at] for at, node in cluster.nodes.connections.items() if at in reported}
    )
    _collect_attempts(scrape, cluster)
    _collect_pools(scrape, cluster)
    _collect_saves(scrape, cluster)
    _collect_volumes(scrape, cluster)
    _collect_queues(scrape, cluster)
    _collect_services(scrape, cluster)
    _collect_streams(scrape, cluster)
    return scrape


def _in_units(resource: str, value: int) -> float:
    return value / 1000 if is_cpu(resource) else value


def _state_of(node: Node) -> str:
    if not node.takes_work:
        return "left" if node.record.absence and node.record.absence.reason is Reason.NODE_LEFT else "unknown"
    if node.record.cordoned:
        return "cordoned"
    return "disk_pressure" if node.full_disks else "set_aside" if node.quarantined else "ready"


def _collect_nodes(scrape: Scrape, cluster: Cluster) -> None:
    states = {(node.name, _state_of(node)): 1 for node in cluster.nodes.values()}
    capacity: dict[Labels, float] = {}
    used: dict[Labels, float] = {}
    for node in cluster.nodes.values():
        for resource, total in (node.record.info.capacity | node.cpus.now.capacity).items():
            capacity[node.name, resource] = _in_units(resource, total)
            used[node.name, resource] = _in_units(resource, node.used[resource])
    counts = Counter(state for _, state in states)
    scrape.gauge("berth_nodes{state}", "Nodes in each state.", {state: counts[state] for state in NODE_STATES})
    scrape.gauge("berth_node_state{node,state}", "1, for the state that a node is in.", states)
    scrape.gauge("berth_node_capacity{node,resource}", "What a node offers, in cores, bytes or units.", capacity)
    scrape.gauge("berth_node_used{node,resource}", "What attempts have claimed of that.", used)


def _collect_agents(scrape: Scrape, reported: Mapping[str, NodeMetrics]) -> None:
    lag = {node: each.loop_lag for node, each in reported.items()}
    scrape.histogram("berth_node_loop_lag_seconds{node}", "How late an agent's event loop ran.", LAG_BOUNDS_S, lag)
    memory = {node: each.memory_bytes for node, each in reported.items()}
    scrape.gauge("berth_node_agent_memory_bytes{node}", "An agent's own resident memory.", memory)
    room = {node: each.disk_free_bytes for node, each in reported.items()}
    scrape.gauge("berth_node_disk_free_bytes{node}", "Room on the disk of a node's data folder.", room)
    disks = {(node, disk.path): disk for node, each in reported.items() for disk in each.disks}
    pressure = {labels: disk.pressure for labels, disk in disks.items()}
    scrape.gauge("berth_node_disk_pressure{node,path}", "Whether a disk of a node's is nearly full.", pressure)
    needed = {labels: disk.needed_bytes for labels, disk in disks.items()}
    scrape.gauge("berth_node_disk_needed_bytes{node,path}", "The room that it must have, not to be.", needed)
    pools = {node: each.pools for node, each in reported.items() if each.pools}
    instances = {node: each.instances for node, each in pools.items()}
    scrape.gauge("berth_node_warm_instances{node}", "Started sandboxes that are ready for new actors.", instances)
    held = {node: each.memory_bytes for node, each in pools.items()}
    scrape.gauge("berth_node_warm_memory_bytes{node}", "What warm instances and spare sandboxes hold.", held)
    starts = {(node, "warm"): each.hits for node, each in pools.items()}
    starts |= {(node, "cold"): each.misses for node, each in pools.items()}
    scrape.counter("berth_node_new_actors_total{node,start}", "New actors of templates that are kept warm.", starts)


def _collect_attempts(scrape: Scrape, cluster: Cluster) -> None:
    attempts = cluster.attempts.values()
    counts = Counter((attempt.launch.workload.kind, attempt.phase) for attempt in attempts)
    phases = [phase for phase in Phase if phase is not Phase.ENDED]
    rows = {(kind, phase): counts[kind, phase] for kind in WORKLOADS for phase in phases}
    scrape.gauge("berth_attempts{kind,phase}", "Attempts in each phase.", rows)
    # Deadlines stand still while a restore waits to be confirmed.
    late_from = 0 if cluster.on_hold else cluster.now - OVERDUE_AFTER_S
    overdue = sum(attempt.deadline is not None and attempt.deadline < late_from for attempt in attempts)
    scrape.gauge("berth_attempts_overdue", "Attempts past their deadline, which should never be.", overdue)
    scrape.gauge("berth_actors_frozen", "Those of the running actors that are frozen.", len(cluster.attempts.frozen))
    unreplicated = len(cluster.files.unreplicated)
    scrape.gauge("berth_snapshots_uncopied", "Snapshots that exist on one node alone.", unreplicated)
    garbage = len(cluster.files.tombstones) + sum(len(node.tombstones) for node in cluster.nodes.values())
    scrape.gauge("berth_files_to_delete", "Snapshots, disks and logs whose deletion is not yet confirmed.", garbage)


def _collect_pools(scrape: Scrape, cluster: Cluster) -> None:
    pools = [pool.key.name for pool in cluster.settings(WorkerPool)]
    scrape.gauge("berth_pool_workers{pool}", "A pool's size.", {pool: pool_size(cluster, pool) for pool in pools})
    busy = {pool: len(cluster.pools.taken.get(pool, ())) for pool in pools}
    scrape.gauge("berth_pool_busy_workers{pool}", "Those of its workers that hold an actor.", busy)
    waiting = {pool: cluster.pending.waiting_for(pool) for pool in pools}
    scrape.gauge("berth_pool_waiting{pool}", "Actors that wait for one of its workers.", waiting)


def _collect_saves(scrape: Scrape, cluster: Cluster) -> None:
    oldest = {pool.key.name: 0.0 for pool in cluster.settings(WorkerPool)}
    failing = dict.fromkeys(oldest, 0)
    for pool, workers in cluster.pools.taken.items():
        for attempt in workers.values():
            actor = cluster.get(ActorRecord, attempt.launch.workload)
            if actor and (since := unsaved_since(actor, attempt)) is not None:
                oldest[pool] = max(oldest.get(pool, 0), cluster.now - since)
                failing[pool] = failing.get(pool, 0) + bool(attempt.save_problem and attempt.save_problem.failed)
    scrape.gauge("berth_pool_unsaved_seconds{pool}", "The most work that a crash would cost one of its actors.", oldest)
    scrape.gauge("berth_pool_saves_failing{pool}", "Those of its actors whose last automatic save failed.", failing)


def _collect_volumes(scrape: Scrape, cluster: Cluster) -> None:
    unsaved = {name: [volume for _, volume in unsaved_on(cluster, node)] for name, node in cluster.nodes.items()}
    ages = {
        node: max((cluster.now - (each.unsaved_since or 0) for each in its), default=0) for node, its in unsaved.items()
    }
    scrape.gauge("berth_volume_unsaved_seconds{node}", "The most that a volume would lose with its node.", ages)
    failing = {node: sum(each.problem is not None for each in its) for node, its in unsaved.items()}
    scrape.gauge("berth_volume_copies_failing{node}", "Volumes whose last copy failed.", failing)


def _collect_queues(scrape: Scrape, cluster: Cluster) -> None:
    accounts = [account for account in cluster.ledger.accounts.values() if account.exists]
    groups = {name or "": cluster.pending.in_queue(name) for name in (None, *(account.name for account in accounts))}
    waiting = {name: sum(len(group.waiters) for group in its) for name, its in groups.items()}
    scrape.gauge("berth_queue_waiting{queue}", "Workloads that wait in a queue, or with none.", waiting)
    ages = {name: max((cluster.now - group.waiters[0].at for group in its), default=0) for name, its in groups.items()}
    scrape.gauge("berth_queue_oldest_seconds{queue}", "The age of the oldest of them.", ages)
    uses = [(account.name, use) for account in accounts for use in queue_status(cluster, account, 0).usage]
    for column, text in (
        ("nominal", "The quota of a queue and all below it, in cores, bytes or units."),
        ("used", "What they use."),
        ("borrowed", "What of that is borrowed."),
    ):
        amounts = ((queue, use, amount(use.resource, getattr(use, column))) for queue, use in uses)
        rows = {(queue, use.flavor or "", use.resource): _in_units(use.resource, n) for queue, use, n in amounts}
        scrape.gauge(f"berth_quota_{column}{{queue,flavor,resource}}", text, rows)


def _collect_services(scrape: Scrape, cluster: Cluster) -> None:
    services = {(each.key.namespace, each.key.name): each for each in cluster.each(ServiceRecord) if not each.deleting}
    wanted = {labels: len(service.replicas) for labels, service in services.items()}
    ready = {labels: sum(attempt.ready for attempt in cluster.live(service)) for labels, service in services.items()}
    scrape.gauge("berth_service_replicas{namespace,name}", "The replicas that a service should have.", wanted)
    scrape.gauge("berth_service_ready_replicas{namespace,name}", "Those that are ready.", ready)


def _collect_streams(scrape: Scrape, cluster: Cluster) -> None:
    wanted: dict[Labels, float] = {}
    ready: dict[Labels, float] = {}
    events: dict[Labels, float] = {}
    for stream in (each for each in cluster.each(StreamRecord) if each.runs):
        key, readings = stream.key, Readings.of(cluster, stream)
        # A total that lacks a worker would dip, and Prometheus would take its return for a burst.
        unreported = {each.stage for each in cluster.live(stream) if each.ready and not readings.last(each)}
        for stage in stream_status(cluster, stream).stages:
            labels = key.namespace, key.name, stage.name
            wanted[labels], ready[labels] = stage.workers, stage.running
            if stage.name not in unreported:
                events |= {(*labels, outcome): count for outcome, count in stage.counters.items()}
    scrape.gauge("berth_stream_workers{namespace,name,stage}", "The workers that a stage should have.", wanted)
    scrape.gauge("berth_stream_ready_workers{namespace,name,stage}", "Those that are ready.", ready)
    scrape.counter(
        "berth_stream_events_total{namespace,name,stage,outcome}",
        "A stage's events, over all workers of the version that serves.",
        events,
    )
