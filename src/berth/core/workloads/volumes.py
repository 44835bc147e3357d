"""Narrows a plan by its data. A vacant slot waits while another may write there, and otherwise goes where that is."""

from collections import Counter
from functools import cached_property

from msgspec.structs import replace

from berth.core.placement.fitting import fits_now
from berth.core.placement.room import matches
from berth.core.policy.plan import AttemptTemplate, Plan, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import Stored, VolumeState, Workload, position
from berth.core.state.cluster import Cluster
from berth.core.state.pending import DiskDemand, Hold
from berth.core.volumes import copies, folders, holders, status
from berth.core.volumes.uses import Use, uses_of
from berth.core.workloads.launches import request_for
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase
from berth.model.names import Key, Kind

LOOK_AGAIN_S = 1.0

_SPARSE = DiskDemand()


def gate(cluster: Cluster, workload: Workload, plan: Plan) -> tuple[Plan, Hold | None]:
    """The plan as far as its data allows it, and what it waits for if that is not all the way."""
    templates = {id(each): each for each in plan.run.values()}
    if not (concerned := {at for at, each in templates.items() if _has_data(each)}):
        return plan, None
    filled = {SlotKey.of(each) if plan.overlap else each.slot for each in cluster.live(workload)}
    vacant = [key for key in plan.run if (key if plan.overlap else key.slot) not in filled]
    at_once = vacant if plan.together else [key for key in vacant if key in (plan.gang or ())]
    survey, run, holds = _Survey(cluster, workload), dict(plan.run), {}
    for key in (key for key in vacant if id(plan.run[key]) in concerned):
        tied = len(at_once) > 1 and bool(plan.min_count or plan.closeness or plan.run[key].closeness)
        if isinstance(found := survey.narrow(key, plan.run[key], tied=tied), Hold):
            holds[key] = found
        else:
            run[key] = found
    held = frozenset(holds).union(at_once if plan.together and holds else ())
    plan = replace(
        plan,
        run={key: template for key, template in run.items() if key not in held},
        keep=plan.keep | held,
        # Each may now have a node of its own, and must not wait behind one whose node is full.
        gang=frozenset() if plan.gang is None and not plan.together and len(vacant) > 1 else plan.gang,
        revisit_after=(*plan.revisit_after, *survey.watched),
    )
    if len(at_once) > 1 and held.isdisjoint(at_once):
        plan = _with_their_disks(cluster, workload, plan, at_once)
    return plan, min(holds.values(), key=lambda hold: hold.brief, default=None)


def _has_data(template: AttemptTemplate) -> bool:
    task = template.program.task
    return bool(uses_of(task)) or folders.binds(template.profile, task)


def _with_their_disks(cluster: Cluster, workload: Workload, plan: Plan, members: list[SlotKey]) -> Plan:
    """Members that are placed at once share one preference. If each fits where its disks are, it is sent there."""
    free = {key: each for key in members if (each := plan.run[key]).near and not each.only_node}
    if not free or plan.min_count or plan.closeness or any(each.closeness for each in free.values()):
        return plan
    run = plan.run | {key: replace(each, only_node=each.near[0]) for key, each in free.items()}
    at_home = replace(plan, run=run, revisit_at=min(filter(None, (plan.revisit_at, cluster.now + LOOK_AGAIN_S))))
    return at_home if fits_now(cluster, request_for(cluster, workload, at_home, members)[0]) else plan


class _Survey:
    """Looks up the data of one workload's vacant slots."""

    def __init__(self, cluster: Cluster, workload: Workload) -> None:
        self._cluster, self._workload = cluster, workload
        self.watched: dict[Key, None] = {}
        """The Volumes and nodes on which the answers depend."""

    @cached_property
    def _folder_writers(self) -> dict[str, Attempt]:
        return folders.writers(self._cluster, self._workload)

    @cached_property
    def _folder_homes(self) -> dict[str, str]:
        return folders.homes(self._cluster, self._workload)

    def narrow(self, key: SlotKey, template: AttemptTemplate, *, tied: bool) -> AttemptTemplate | Hold:
        """`tied` members must ask alike, since one topology or one `minCount` holds for them all."""
        only_node = template.only_node
        if folders.binds(template.profile, template.program.task):
            if isinstance(home := self._folder_home(position(key.slot, template.profile.stage), template), Hold):
                return home
            only_node = home
        uses, size_bytes, near = uses_of(template.program.task), 0, []
        present: Counter[str] = Counter()
        for use in (each for each in uses if not (template.throwaway_volumes and each.writes)):
            holder, volume = self._find(key, template, use)
            if use.volume and holder is None:
                return _hold(f'It waits for Volume "{use.volume}", which does not exist. Apply it.')
            is_sparse = use.sparse or holders.is_sparse(holder)
            reserved_bytes = 0 if is_sparse else holders.size_for(holder, volume, use.size_bytes) or 0
            size_bytes += reserved_bytes
            if holder is None or volume is None:
                continue
            if not volume.current:
                if hold := self._obstacle(holder, volume, use, only_node, must_be_free=tied and use.writes):
                    return hold
                only_node = volume.node
            for name in self._nodes_with(volume):
                near.append(name)
                present[name] += min(reserved_bytes, volume.size_bytes or 0)
        disks = DiskDemand(size_bytes, () if tied else tuple(sorted(present.items()))) if size_bytes else _SPARSE
        return replace(template, only_node=only_node, near=tuple(near) or template.near, disks=disks if uses else None)

    def _find(self, key: SlotKey, template: AttemptTemplate, use: Use) -> tuple[Stored | None, VolumeState | None]:
        holder, volume = holders.find(self._cluster, self._workload, key.slot, template.profile.stage, use)
        if use.volume:
            self.watched[Key(Kind.VOLUME, self._workload.key.namespace, use.volume)] = None
        elif holder and holder is not self._workload:
            self.watched[holder.key] = None
        return holder, volume

    def _nodes_with(self, volume: VolumeState) -> list[str]:
        fresh = [each.node for each in volume.replicas if each.copy == volume.copy_id]
        return list(dict.fromkeys([home.name, *fresh])) if (home := holders.home(self._cluster, volume)) else fresh

    def _obstacle(
        self, holder: Stored, volume: VolumeState, use: Use, only_node: str | None, *, must_be_free: bool
    ) -> Hold | None:
        """For a volume that is not current."""
        cluster, node = self._cluster, self._cluster.nodes[volume.node or ""]
        if cause := status.out_of_reach(cluster, holder, volume):
            return Hold(cause)
        written = copies.may_be_written(cluster, volume)
        if written and use.writes and (hold := self._other_writer(holder, volume)):
            return hold
        can_stay = not (node.record.cordoned or node.leaving) and only_node in (None, node.name)
        if can_stay and not must_be_free:
            return None
        name = holders.title(holder, volume)
        if volume.stuck:
            choice = f"Mend that, or run {holders.recover_command(holder.key)}."
            return _hold(
                f'{name} cannot leave node "{node.name}", as it could not be copied: {volume.problem} {choice}'
            )
        if written:
            return _hold(f'{name} stays on node "{node.name}" while it may be written there, and this cannot join it.')
        return _hold(f'It waits for {name} to be copied from node "{node.name}".', brief=True)

    def _other_writer(self, holder: Stored, volume: VolumeState) -> Hold | None:
        cluster, name = self._cluster, holders.title(holder, volume)
        if volume.id in cluster.volumes.lent:
            return _hold(f"It waits while files are copied into {name}.", brief=True)
        for writer in cluster.attempts.writing(volume.disk):
            whose = f'{writer.launch.workload} (attempt {writer.id} on node "{writer.node}", which is {writer.phase})'
            return _hold(f"{name} has one writer at a time, and that is {whose}.", brief=writer.phase is Phase.STOPPING)
        if any(each.attempt == volume.writer for each in cluster.nodes.standby.get(self._workload.key, ())):
            return None  # It is that writer's successor, and their node runs one or the other.
        return _hold(f'{name} has one writer at a time, and node "{volume.node}" may restart the last.')

    def _folder_home(self, place: str, template: AttemptTemplate) -> str | Hold | None:
        choice = f"run {holders.recover_command(self._workload.key)} to start it elsewhere, without those files"
        if writer := self._folder_writers.get(place):
            if writer.phase is not Phase.LOST:
                return _hold(f"Replica {place} writes to a host folder, so the last must stop first.", brief=True)
            cause = f'Replica {place} may still be writing to its folder on node "{writer.node}", which is silent'
            return _hold(f"{cause}. Bring that back, or {choice}.")
        if template.only_node:
            return template.only_node
        home = self._workload.homes.get(place)
        if not (home := self._folder_homes.get(place) if home is None else home):
            return None
        self.watched[Key(Kind.NODE, "", home)] = None
        if (node := self._cluster.nodes.get(home)) is None:
            problem = "is not in the cluster"
        elif node.record.absence or node.record.cordoned:
            problem = "is away" if node.record.absence else "is cordoned"
        elif not matches(node, template.selector.items()):
            problem = "does not match its selector"
        else:
            return home
        return _hold(
            f'Replica {place} has written to a folder of node "{home}", which {problem}. Mend that, or {choice}.'
        )


def _hold(words: str, *, brief: bool = False) -> Hold:
    return Hold(Ending(Reason.WAITING_FOR_VOLUME, words), brief)
