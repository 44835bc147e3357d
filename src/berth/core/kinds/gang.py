"""A job's members: which there are, what each asks for, where they were seated, and what they are told."""

import zlib
from dataclasses import replace
from itertools import accumulate

from berth.core.admission.references import resolve
from berth.core.kinds.base import Blueprint, Place, Plan, Seat
from berth.core.records import Admission, Attempt, JobRecord
from berth.core.state import Cluster, Node
from berth.model.attempts import Resumable
from berth.model.spec.specs import Group

LEADER_PORTS = range(30_000, 32_768)
"""Above the addresses of services, and below the ports that Linux hands out by itself."""


def width(job: JobRecord) -> int:
    """How many members run at a time."""
    return job.size or sum(group.count for group in job.manifest.spec.all_groups)


def total(job: JobRecord) -> int:
    return job.manifest.spec.completions or width(job)


def is_gang(job: JobRecord) -> bool:
    """Members that work through indexes start together, but do not need one another."""
    return job.manifest.spec.completions is None and width(job) > 1


def _may_resize(job: JobRecord) -> bool:
    """With `minCount`, each admission settles the size anew, unless some members' work is already done or saved."""
    spec = job.manifest.spec
    begun = spec.completions is None and any(slot.done or slot.saved for slot in job.slots.values())
    return spec.min_count is not None and not begun


def indexes_to_run(job: JobRecord, live: list[Attempt]) -> list[int]:
    spec = job.manifest.spec
    at_once = spec.count if _may_resize(job) and not live else width(job)
    unfinished = job.unfinished(spec.completions or at_once)
    running = {attempt.slot for attempt in live}
    return sorted(unfinished, key=lambda index: index not in running)[:at_once] if spec.completions else unfinished


def _group_of(job: JobRecord, index: int) -> tuple[Group, int]:
    """A member's group, and its index within it."""
    groups = job.manifest.spec.all_groups
    ends = accumulate(group.count for group in groups)
    return next(
        ((group, index - end + group.count) for group, end in zip(groups, ends, strict=True) if index < end),
        (groups[0], index),
    )


def plan(cluster: Cluster, job: JobRecord, indexes: list[int], *, running: bool, revisit_at: float | None) -> Plan:
    spec = job.manifest.spec
    shared = {group.name: _blueprint(cluster, job, group) for group in spec.all_groups}
    rejoining: dict[object, Blueprint] = {}
    filled = {attempt.slot for attempt in cluster.live(job) if attempt.generation == job.version}
    run = {}
    for index in indexes:
        blueprint = shared[_group_of(job, index)[0].name] if spec.groups else shared["main"]
        slot = job.slots.get(index)
        if running and job.admission and index not in filled:
            flavor, domain = job.admission.seats[index if is_gang(job) else 0]
            if (blueprint.group, flavor, domain) not in rejoining:
                rejoining[blueprint.group, flavor, domain] = replace(
                    blueprint, selector=blueprint.selector | dict(domain), flavor=flavor, closeness=None
                )
            blueprint = rejoining[blueprint.group, flavor, domain]
            if index == 0:
                blueprint = replace(blueprint, near=(job.admission.leader_node,))
        if slot and slot.saved:
            origin = slot.saved
            blueprint = replace(
                blueprint,
                resumable=Resumable(restore=origin.snapshot),
                only_node=None if origin.stored else origin.nodes[0],
            )
        run[Place(index, job.version)] = blueprint
    resizing = not running and _may_resize(job) and spec.min_count and spec.min_count < len(indexes)
    return Plan(
        run=run,
        together=not (running and spec.completions),
        urgent=running and is_gang(job),
        min_count=spec.min_count if resizing else None,
        closeness=spec.topology if spec.groups and not running else None,
        revisit_at=revisit_at,
    )


def _blueprint(cluster: Cluster, job: JobRecord, group: Group) -> Blueprint:
    spec = job.manifest.spec
    return Blueprint(
        program=resolve(cluster, job.key.namespace, group.task),
        recovery=spec.recovery,
        selector=spec.node_selector | group.node_selector,
        tolerations=spec.tolerations + group.tolerations,
        queue=spec.queue,
        priority=spec.priority,
        priority_class=spec.priority_class,
        group=group.name,
        closeness=group.topology if spec.groups else spec.topology,
        resumable=Resumable() if spec.on_preemption == "checkpoint" else None,
    )


def seat(cluster: Cluster, job: JobRecord, seats: dict[Place, Seat]) -> None:
    """Remember what a gang's replacements and its members' environments will need."""
    first = min(seats)
    leader = seats[first].node
    if job.admission and cluster.live(job):
        if first.slot == 0:
            job.admission.leader_node, job.admission.leader_host = leader.name, leader.host
        return
    if _may_resize(job):
        job.size = len(seats)
    by_slot = {place.slot if is_gang(job) else 0: (seat.option.flavor, seat.domain) for place, seat in seats.items()}
    job.admission = Admission(
        at=cluster.now,
        seats=by_slot,
        leader_node=leader.name,
        leader_host=leader.host,
        leader_port=_leader_port(job, leader),
    )


def _leader_port(job: JobRecord, node: Node) -> int:
    """From a hash, since several nodes may share a machine, and then clear of those in use on this node."""
    taken = {attempt.launch.task.env.get("MASTER_PORT") for attempt in node.attempts.values()} if is_gang(job) else ()
    start = zlib.crc32(job.uid.encode())
    ports = (LEADER_PORTS[(start + step) % len(LEADER_PORTS)] for step in range(len(LEADER_PORTS)))
    return next((port for port in ports if str(port) not in taken), LEADER_PORTS[0])


def environment(job: JobRecord, index: int) -> dict[str, str]:
    assert job.admission
    (group, within), host, port = _group_of(job, index), job.admission.leader_host, job.admission.leader_port
    return {
        "BERTH_COUNT": str(total(job)),
        "BERTH_GROUP": group.name,
        "BERTH_GROUP_INDEX": str(within),
        "BERTH_LEADER": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        "RANK": str(index),
        "WORLD_SIZE": str(total(job)),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
    }
