"""A fake host's disks, and an auditor who knows every write that any task has made.

A volume's files are the number of writes that they have had, and the serial number of the last. A task writes when it
starts cold, serves a request or is stopped. The auditor names a volume as its user would, and not by the server's ids.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from typing import NamedTuple

from berth.agent.host import HostError
from berth.core.records.attempts import Attempt
from berth.model.api.status import Reason
from berth.model.attempts import RestoreNeeds, Snapshot
from berth.model.link.volumes import CopyReport
from berth.model.names import Kind
from berth.model.runtimes import RuntimeName


class Files(NamedTuple):
    writes: int = 0
    last: int = 0


EMPTY = Files()


@dataclass
class Disk:
    files: Files = EMPTY
    seals: frozenset = frozenset()
    """The snapshots since which it has not changed."""
    size_bytes: int | None = None


class Disks(dict):
    """By id."""

    def __init__(self, host):
        self._host = host

    def attach(self, launch):
        for each in launch.volumes:
            self.make(each)
        if _resumes(launch) and not all(launch.restore.id in self[each.disk].seals for each in _writable(launch)):
            raise HostError("A volume has changed since the snapshot.", Reason.VOLUME_CHANGED)

    def make(self, attachment):
        if attachment.disk not in self:
            if attachment.required:
                raise HostError("its disk is gone", Reason.VOLUME_LOST)
            if attachment.origin and attachment.origin.id not in self._host.snapshots:
                raise HostError("its copy is gone", Reason.SNAPSHOT_UNAVAILABLE)
            self[attachment.disk] = Disk(*self._host.snapshots[attachment.origin.id][1:] if attachment.origin else ())
        self[attachment.disk].size_bytes = attachment.size_bytes
        return self[attachment.disk]

    def seal(self, launch, snapshot):
        for each in _writable(launch):
            self[each.disk].seals |= {snapshot}

    def copy(self, order, base):
        """`base` is what the order's base holds, if the node can get it."""
        report = {"disk": order.disk, "snapshot": order.snapshot, "taken_at": self._host.world.now}
        if order.snapshot in self._host.snapshots:
            return CopyReport(**report | {"taken_at": 0}, copy=self._host.snapshots[order.snapshot][0])
        if (disk := self.get(order.disk)) is None:
            return CopyReport(**report, error="there is no such disk.", missing=True)
        if (disk.files, disk.seals) == (base[1:] if base else None):
            return CopyReport(**report)
        made = Snapshot(id=order.snapshot, size_bytes=1, needs=RestoreNeeds(runtime=RuntimeName.PROCESS))
        self._host.snapshots[made.id] = (made, disk.files, disk.seals)
        return CopyReport(**report, copy=made, used_bytes=disk.files.writes)


def _resumes(launch):
    return launch.restores_memory and not (launch.salvages or (launch.actor and launch.actor.golden))


def _writable(launch):
    return [each for each in launch.volumes if not each.read_only]


def name_of(launch, attachment):
    key, index = launch.workload, launch.task.env.get("BERTH_INDEX", "0")
    if key.kind is Kind.ACTOR_TEMPLATE:
        return f"trial/{attachment.disk}"
    if attachment.name.startswith("volume/"):
        return attachment.name.removeprefix("volume/")
    if launch.replicated:
        return "-".join(filter(None, (key.name, launch.stage, index, attachment.name)))
    return f"{key.kind.lower()}/{key.name}/{index}/{attachment.name}"


def _folder_of(launch):
    bound = launch.replicated and any(not (each.read_only or each.shared) for each in launch.task.mounts)
    place = "/".join(filter(None, (launch.stage, launch.task.env.get("BERTH_INDEX"))))
    return (launch.workload, launch.owner, place) if bound else None


class Auditor:
    def __init__(self, berth):
        self._berth, self._serial = berth, count(1)
        self.latest = defaultdict(Files)
        """By name, the files as the last write left them."""
        self._written_at = defaultdict(list)
        self._at_least = {}
        """By name, where the user has let go of the latest: the fewest writes that it may go on from."""
        self._disks = defaultdict(set)
        self._given_up = set()
        """Disks, and attempts with host folders, whose further writes the user knows to be lost."""
        self._files_at = {}
        self._launches = {}
        self._homes = {}

    def committed(self, outcome):
        for event in outcome.events:
            whose = f"{event.kind.lower()}/{event.name}/"
            if event.reason == "VolumeRecovered":
                self._recovered(event)
            elif event.reason == "Deleted" and event.kind is Kind.VOLUME:
                self._forget(event.name)
            elif event.reason == "Deleted" and event.kind is Kind.NODE:
                self._given_up |= {name for name, (_, node) in self._launches.items() if node == event.name}
            elif event.reason == "Deleted" or (event.reason == "WentBack" and "its snapshot" in event.message):
                for name in [name for name in self._disks if name.startswith(whose)]:
                    self._forget(name)
            elif event.reason == "Started" and event.attempt in self._launches:
                launch, node = self._launches[event.attempt]
                self._homes[_folder_of(launch)] = node
        for attempt in (row for row in outcome.rows.values() if isinstance(row, Attempt)):
            if attempt.id not in self._launches:
                self._placed(attempt)

    def _placed(self, attempt):
        launch = attempt.launch
        self._launches[attempt.id] = launch, attempt.node
        for each in _writable(launch):
            name = name_of(launch, each)
            if name not in self._disks and each.origin and launch.actor:
                self._at_least[name] = 0  # It is a fork.
            self._disks[name].add(each.disk)
        if (folder := _folder_of(launch)) and not launch.fixed_to_node:
            home = self._homes.get(folder, attempt.node)
            assert home == attempt.node, f"{folder} has left its host folder on {home}"

    def _recovered(self, event):
        if replica := re.match(r"Replica (\S+) of", event.message):
            for attempt, (launch, _) in self._launches.items():
                if (folder := _folder_of(launch)) and (folder[0].name, folder[2]) == (event.name, replica[1]):
                    self._given_up.add(attempt)
                    self._homes.pop(folder, None)
            return
        name, moment = re.match(r'Volume "(.*?)" goes on .* (\S+ \S+) UTC', event.message).groups()
        name = re.sub(r"^(\w+/[^/]+)/([^/]+)$", r"\1/0/\2", name)
        kept_until = datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp()
        self._written_at[name] = [each for each in self._written_at[name] if each[0] < kept_until]
        self._at_least[name] = max((writes for _, writes in self._written_at[name]), default=0)
        self._given_up |= self._disks[name]

    def _forget(self, name):
        self._given_up |= self._disks.pop(name, set())
        for table in (self.latest, self._written_at, self._at_least):
            table.pop(name, None)

    def _claims(self, launch):
        folder = [_folder_of(launch)] if launch.attempt not in self._given_up else []
        names = [name_of(launch, each) for each in _writable(launch) if each.disk not in self._given_up]
        return {*names, *folder} - {None}

    def started(self, host, launch):
        if claims := self._claims(launch):
            running = (each for node in self._berth.nodes.values() for each in node.host.processes.values())
            for other in (each.launch for each in running if each.alive):
                shared = claims & self._claims(other)
                assert not shared, f"{shared} has two writers: {other.attempt} and {launch.attempt}"
        if _resumes(launch):
            then, now = self._files_at.get(launch.restore.id, {}), _files_of(host, launch)
            assert then == now, f"{launch.workload} has memory that goes with {then}, and finds {now}"
        else:
            self.write(host, launch)

    def saved(self, host, launch, snapshot):
        self._files_at[snapshot] = _files_of(host, launch)

    def write(self, host, launch):
        for each in _writable(launch):
            self.write_to(name_of(launch, each), each.disk, host.disks[each.disk])

    def write_to(self, name, disk_id, disk):
        found, disk.files, disk.seals = disk.files, Files(disk.files.writes + 1, next(self._serial)), frozenset()
        if disk_id in self._given_up:
            return
        if name in self._at_least:
            least = self._at_least.pop(name)
            assert found.writes >= least, f"{name} has gone back to {found}, past the {least} writes that were promised"
        else:
            assert found == self.latest[name], f"{name} has lost writes: it is {found}, and was {self.latest[name]}"
        self.latest[name] = disk.files
        self._written_at[name].append((self._berth.world.now, disk.files.writes))

    def stale_readers(self):
        """The workloads that read other files than were last written."""
        return [
            process.launch.workload
            for node in self._berth.nodes.values()
            for process in node.host.processes.values()
            for each in process.launch.volumes
            if process.alive and each.read_only and (name := name_of(process.launch, each)) not in self._at_least
            if node.host.disks[each.disk].files != self.latest[name]
        ]


def _files_of(host, launch):
    return {each.name: host.disks[each.disk].files for each in _writable(launch)}
