"""What users ask of a volume, whichever object holds it."""

from typing import NamedTuple, Self

from berth.core.events import KindRequest
from berth.core.nodes.maintenance import require_node
from berth.core.placement.room import Room
from berth.core.records.objects import Stored, VolumeRecord, VolumeState, Workload
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.volumes import attaching, backups, copies, eviction, holders, recovery, status
from berth.model.errors import Conflict, Invalid, NotFound, Unavailable
from berth.model.link.messages import PREDATES_VOLUMES
from berth.model.names import Key, Kind, check_name

MAX_NAMED = 10


class VolumeName(NamedTuple):
    """`NAME` for a Volume, or `KIND/NAME[/INDEX][/KEY]` for a workload's own."""

    key: Key
    rest: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str, namespace: str) -> Self:
        word, *parts = text.split("/")
        if not parts:
            return cls(Key.of(Kind.VOLUME, check_name(word), check_name(namespace)))
        key = Key.of(Kind.parse(word), check_name(parts[0]), check_name(namespace))
        return cls(key, tuple(part.lower() for part in parts[1:]))


def candidates(cluster: Cluster, name: VolumeName) -> list[tuple[Stored, VolumeState]]:
    """The volumes that a name may mean. Its key's object must be in memory."""
    if name.key.kind is Kind.NODE:
        return holders.unsaved_on(cluster, require_node(cluster, name.key))
    record = cluster.require(Stored, name.key)
    if not isinstance(record, Workload):
        return [(record, volume) for volume in record.volumes]
    places = {its.id: f"{slot}/{key}" for slot, each in record.own_volumes.items() for key, its in each.items()}
    wanted = "/" + "".join(f"{part}/" for part in name.rest)

    def matches(holder: Stored, volume: VolumeState) -> bool:
        place = f"/{holder.claim if isinstance(holder, VolumeRecord) else places[volume.id]}/"
        return place.startswith(wanted) or place.endswith(wanted)

    return [each for each in holders.own(cluster, record) if matches(*each)]


def locate(cluster: Cluster, name: VolumeName) -> tuple[Stored, VolumeState | None]:
    """One volume and its holder. The state is None for a Volume that has never been used."""
    if name.key.kind is Kind.VOLUME and not name.rest:
        record = cluster.require(VolumeRecord, name.key)
        return record, record.state
    if (workload := cluster.workload(name.key)) is None:
        if not name.key.kind.derived:
            cluster.require(Stored, name.key)
        raise Invalid(f"{name.key} has no volumes of its own. Name a Volume, or write actor/NAME or job/NAME.")
    found = candidates(cluster, name)
    if len(found) == 1:
        return found[0]
    names = [
        holders.names(holder)[volume.id] for holder, volume in (found or holders.own(cluster, workload))[:MAX_NAMED]
    ]
    if found:
        raise Invalid(f"{name.key} has {len(found)} volumes. Name one, such as {', '.join(names)}.")
    if names:
        raise NotFound(f'{name.key} has no volume "{"/".join(name.rest)[:80]}". Use one of: {", ".join(names)}.')
    raise NotFound(f"{name.key} has no volumes. It gets those of its task when it first runs.")


class VolumeRequest(KindRequest, frozen=True):
    rest: tuple[str, ...] = ()

    @property
    def name(self) -> VolumeName:
        return VolumeName(self.key, self.rest)

    @property
    def needs(self) -> list[Key]:
        return [] if self.key.kind.derived else [self.key]


class RecoverAsked(VolumeRequest, frozen=True):
    """Go on without what is out of reach: from the last copies of volumes, and without host folders."""

    def losses(self, cluster: Cluster) -> list[str]:
        """A sentence for each thing that it would give up."""
        volumes, folders = self._stranded(cluster)
        lines = [recovery.outlook(cluster, holder, volume) for holder, volume in volumes]
        return lines + [recovery.folder_outlook(self.key, place, node) for place, node in folders.items()]

    def execute(self, cluster: Cluster) -> None:
        volumes, folders = self._stranded(cluster)
        for holder, volume in volumes:
            recovery.recover(cluster, holder, volume, self.by)
        for place, node in folders.items():
            recovery.give_up_folder(cluster, cluster.require(Workload, self.key), place, node, self.by)

    def _stranded(self, cluster: Cluster) -> tuple[list[tuple[Stored, VolumeState]], dict[str, str]]:
        verdicts = [(*each, recovery.objection(cluster, *each)) for each in candidates(cluster, self.name)]
        volumes = [(holder, volume) for holder, volume, objection in verdicts if objection is None]
        workload = cluster.workload(self.key)
        folders = recovery.stranded_folders(cluster, workload) if workload else {}
        if self.rest:
            folders = {place: node for place, node in folders.items() if place == "/".join(self.rest)}
        if not (volumes or folders):
            objections = (objection for _, _, objection in sorted(verdicts, key=lambda each: each[1].current))
            raise Conflict(next(objections, None) or f"{self.key} has no volume or host folder that is out of reach.")
        return volumes, folders


class LendAsked(VolumeRequest, frozen=True, kw_only=True):
    """Make the server the volume's one writer, until `ReturnAsked`. It then has a disk, or is to be given one."""

    loan: str

    def execute(self, cluster: Cluster) -> None:
        holder, volume = locate(cluster, self.name)
        if isinstance(holder, Workload) and holder.deleting:
            raise Conflict(f"{holder.key} is being deleted.")
        if volume and (cause := status.out_of_reach(cluster, holder, volume)):
            raise Unavailable(cause.message)
        if volume and copies.may_be_written(cluster, volume):
            user = next((str(each.launch.workload) for each in cluster.attempts.writing(volume.disk)), "something else")
            hint = "Suspend it, scale it to 0 or wait for it to end, and try again."
            raise Conflict(f"{holders.title(holder, volume)} has one writer at a time, and {user} has it. {hint}")
        node = _node_for(cluster, holder, volume)
        if volume is None:
            assert isinstance(holder, VolumeRecord)
            volume = holder.state = VolumeState(id=cluster.new_id())
        attaching.grow(cluster, holder, volume, None)
        attaching.let_in(cluster, holder, volume, node)
        cluster.volumes.lent[volume.id] = self.loan
        cluster.save(holder)


def _node_for(cluster: Cluster, holder: Stored, volume: VolumeState | None) -> Node:
    home = holders.home(cluster, volume) if volume else None
    if home and volume and not volume.current:
        if not home.takes_work:
            raise Unavailable(f"{home.key}, which has the volume's latest data, is not connected. Try again.")
        return home
    if home and home.takes_work and not home.record.cordoned:
        return home
    room, size_bytes = Room(cluster), 0 if holders.is_sparse(holder) else holders.size_for(holder, volume, None) or 0
    able = {
        node.name: free_bytes
        for node in cluster.nodes.working.values()
        if not (node.record.cordoned or node.record.info.no_volumes == PREDATES_VOLUMES)
        and not (size_bytes and node.record.info.no_volumes and isinstance(holder, VolumeRecord))
        and ((free_bytes := room.free_disk_bytes(node)) is None or free_bytes >= size_bytes)
    }
    if not able:
        raise Unavailable("No node that takes work can make the volume's disk. See `berth get nodes -o wide`.")
    return cluster.nodes[max(able, key=lambda name: able[name] or 0)]


class ReturnAsked(VolumeRequest, frozen=True, kw_only=True):
    loan: str
    written: bool = True
    """The node has confirmed a write, so it has the disk."""

    def execute(self, cluster: Cluster) -> None:
        for holder, volume in candidates(cluster, self.name) if self.key in cluster.objects else ():
            if cluster.volumes.lent.get(volume.id) == self.loan:
                del cluster.volumes.lent[volume.id]
                volume.required |= self.written
                copies.ask(cluster, holder)


class DiskOffered(KindRequest, frozen=True, kw_only=True):
    """By its node. The key is that of its holder, which may be gone."""

    node: str
    disk: str

    def execute(self, cluster: Cluster) -> None:
        if holder := cluster.workload(self.key):
            eviction.evict(cluster, holder, self.node, self.disk)


class AllCopiesAsked(KindRequest, frozen=True):
    """Have every volume copied that is not current. `copies.awaited` says which are still to come."""

    key: Key = Key(Kind.NODE, "", "")

    @property
    def needs(self) -> list[Key]:
        return []

    def execute(self, cluster: Cluster) -> None:
        for node in cluster.nodes.values():
            copies.ask_on(cluster, node)


class KeepCopiesAsked(KindRequest, frozen=True, kw_only=True):
    """See `backups.keep`."""

    key: Key = Key(Kind.NODE, "", "")
    backup: str
    before: str | None

    @property
    def needs(self) -> list[Key]:
        return []

    def execute(self, cluster: Cluster) -> None:
        backups.keep(cluster, self.backup, self.before)
