"""A job's members: which there are, what each asks for, where they were placed, and what they are told."""

import zlib
from itertools import accumulate

from msgspec.structs import replace

from berth.core.policy.plan import AttemptTemplate, Placement, Plan, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.workloads.references import resolve
from berth.kinds.job.record import Admission, JobRecord
from berth.kinds.job.spec import Group
from berth.model.attempts import Profile, Resumable
from berth.model.directory import Member
from berth.model.quantities import seconds
from berth.model.timeouts import stretched

LEADER_PORTS = range(30_000, 32_768)
"""Above the addresses of services, and below the ports that Linux hands out by itself."""
REPAIR_TIMEOUT_S = 3.0
READY_MARGIN_S = 10.0
"""Its members' own timeouts come first, since those say more."""


def _may_resize(job: JobRecord) -> bool:
    """With `minCount`, each admission settles the size anew, unless some members' work is already done or saved."""
    spec = job.manifest.spec
    begun = spec.completions is None and any(slot.done or slot.checkpoint for slot in job.slots.values())
    return spec.min_count is not None and not begun


def indexes_to_run(job: JobRecord, live: list[Attempt]) -> list[int]:
    spec = job.manifest.spec
    at_once = spec.count if _may_resize(job) and not live else job.width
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


def plan(cluster: Cluster, job: JobRecord, members: list[Attempt], revisit_at: float | None = None) -> Plan:
    spec, running, indexes = job.manifest.spec, bool(members), indexes_to_run(job, members)
    shared = {group.name: _template(cluster, job, group) for group in spec.all_groups}
    rejoining: dict[object, AttemptTemplate] = {}
    filled, run = {attempt.slot for attempt in members}, {}
    for index in indexes:
        template = shared[_group_of(job, index)[0].name] if spec.groups else shared["main"]
        if running and job.admission and index not in filled:
            flavor, domain = job.admission.domains[index if job.is_gang else 0]
            if (template.group, flavor, domain) not in rejoining:
                rejoining[template.group, flavor, domain] = replace(
                    template, selector=template.selector | dict(domain), flavor=flavor, closeness=None
                )
            template = rejoining[template.group, flavor, domain]
            if index == 0:
                template = replace(template, near=(job.admission.leader_node,))
        if (slot := job.slots.get(index)) and (origin := slot.checkpoint):
            profile = Profile(resumable=Resumable(restore=origin.snapshot))
            template = replace(template, profile=profile, only_node=None if origin.stored else origin.nodes[0])
        run[SlotKey(index, job.version)] = template
    resizing = not running and _may_resize(job) and spec.min_count and spec.min_count < len(indexes)
    return Plan(
        run=run,
        together=not (running and spec.completions),
        urgent=running and job.is_gang,
        min_count=spec.min_count if resizing else None,
        closeness=spec.topology if spec.groups and not running else None,
        revisit_at=revisit_at,
    )


def _template(cluster: Cluster, job: JobRecord, group: Group) -> AttemptTemplate:
    spec = job.manifest.spec
    return AttemptTemplate(
        program=resolve(cluster, job.key.namespace, group.task, job.image_pins),
        recovery=spec.recovery,
        selector=spec.node_selector | group.node_selector,
        tolerations=spec.tolerations + group.tolerations,
        queueing=spec,
        variables=lambda index, _: _environment(job, index),
        member=_first_member(job),
        group=group.name,
        closeness=group.topology if spec.groups else spec.topology,
        profile=Profile(resumable=Resumable() if spec.on_preemption == "checkpoint" else None),
    )


def _first_member(job: JobRecord) -> Member | None:
    """None if they have no names: they are no gang, or are all plain processes, which could not look one up."""
    spec = job.manifest.spec
    size = sum(group.count for group in spec.all_groups)
    has_names = spec.completions is None and size > 1 and any(each.runtime_can.own_root for each in spec.tasks.values())
    return Member(workload=job.key, gang_size=size) if has_names else None


def admit(cluster: Cluster, job: JobRecord, placements: dict[SlotKey, Placement]) -> None:
    """Remember what a gang's replacements and its members' environments will need."""
    first = min(placements)
    leader = placements[first].node
    if job.admission and cluster.live(job):
        if first.slot == 0:
            job.admission.leader_node, job.admission.leader_host = leader.name, leader.host
        return
    if _may_resize(job):
        job.size = len(placements)
    job.admission = Admission(
        at=cluster.now,
        domains={key.slot if job.is_gang else 0: (at.option.flavor, at.domain) for key, at in placements.items()},
        leader_node=leader.name,
        leader_host=leader.host,
        leader_port=_leader_port(job, leader),
    )


def _leader_port(job: JobRecord, node: Node) -> int:
    """From a hash, since several nodes may share a machine, and then clear of those in use on this node."""
    taken = {attempt.launch.task.env.get("MASTER_PORT") for attempt in node.attempts.values()} if job.is_gang else ()
    start = zlib.crc32(job.uid.encode())
    ports = (LEADER_PORTS[(start + step) % len(LEADER_PORTS)] for step in range(len(LEADER_PORTS)))
    return next((port for port in ports if str(port) not in taken), LEADER_PORTS[0])


def _environment(job: JobRecord, index: int) -> dict[str, str]:
    assert job.admission
    (group, within), host, port = _group_of(job, index), job.admission.leader_host, job.admission.leader_port
    named = {}
    if group.task.runtime_can.own_root and (leader := _first_member(job)):
        named = {"BERTH_MEMBER": replace(leader, index=index).name}
        if group.task.is_off_host_network or _group_of(job, 0)[0].task.is_off_host_network:
            host = leader.name
    return named | {
        "BERTH_COUNT": str(job.slot_count),
        "BERTH_GROUP": group.name,
        "BERTH_GROUP_INDEX": str(within),
        "BERTH_LEADER": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        "RANK": str(index),
        "WORLD_SIZE": str(job.slot_count),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
    }


def deadlines(cluster: Cluster, job: JobRecord) -> list[float]:
    """A server that has just started gives each a fresh period, as its nodes have yet to tell it anything."""
    admission, recovery = job.admission, job.manifest.spec.recovery
    if admission is None or not job.is_gang:
        return []
    due = []
    if not admission.ready:
        period_s = stretched(seconds(recovery.accept_timeout) + seconds(recovery.start_timeout) + READY_MARGIN_S)
        progress = (attempt.progressed_at for attempt in cluster.live(job))
        due.append(max(admission.at, cluster.resumed_at, *progress) + period_s)
    if admission.broken_at:
        due.append(max(admission.broken_at, cluster.resumed_at) + REPAIR_TIMEOUT_S)
    return due
