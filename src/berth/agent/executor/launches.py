"""The launches that exist on this host: the runtime of each, and what of its output may be shown."""

from berth.agent.host import HostError, NodeHome
from berth.agent.linux.cgroup_tree import CgroupTree
from berth.agent.linux.cgroups import Cgroup
from berth.agent.runtimes.base import Runtime
from berth.agent.storage import logs
from berth.agent.volumes.disks import Disks
from berth.model.api.streams import KEY_VARIABLE
from berth.model.attempts import Launch
from berth.model.names import Key, Kind
from berth.model.runtimes import RuntimeName

_ISSUED_BY_BERTH = {"BERTH_TOKEN", KEY_VARIABLE}


class Launches(dict[str, Launch]):
    """By attempt, from its start or adoption until it has been destroyed."""

    def __init__(
        self, home: NodeHome, runtimes: dict[RuntimeName, Runtime], disks: Disks, cgroups: CgroupTree | None = None
    ) -> None:
        self.home, self.runtimes, self.disks, self.cgroups = home, runtimes, disks, cgroups
        self.saves: dict[str, str] = {}
        """By attempt, the save that is being taken, or else its last, which may yet become its suspend."""
        self.pools = next(filter(None, (runtime.pools for runtime in runtimes.values())), None)

    def runtime_of(self, launch: Launch) -> Runtime:
        if launch.runtime not in self.runtimes:
            raise HostError(f"This node has no {launch.runtime} runtime.")
        return self.runtimes[launch.runtime]

    def cgroup_of(self, launch: Launch) -> Cgroup | None:
        return runtime.cgroup_of(launch.attempt) if (runtime := self.runtimes.get(launch.runtime)) else None

    def snapshots_in_use(self) -> set[str]:
        """A sandbox may read its snapshot long after its start. One that is being taken has its attempt's id."""
        restored = (launch.restore.id for launch in self.values() if launch.restore)
        origins = (each.origin.id for launch in self.values() for each in launch.volumes if each.origin)
        return {*self, *self.saves.values(), *restored, *origins, *(self.pools.snapshots() if self.pools else ())}

    def owners(self) -> dict[str, str]:
        """By id, whose each attempt is, and each disk that one has."""
        found = {attempt: str(launch.workload) for attempt, launch in self.items()}
        for launch in self.values():
            named = {mount.key: mount.volume for mount in launch.task.volumes}
            for each in launch.volumes:
                volume = named.get(each.name)
                own = f'the volume "{each.name}" of {launch.workload}'
                found[each.disk] = str(Key.of(Kind.VOLUME, volume, launch.workload.namespace)) if volume else own
        return found

    def last_output(self, attempt: str) -> str:
        return self.safe_output(attempt, logs.last_output(self.home.log(attempt)))

    def safe_output(self, attempt: str, output: str) -> str:
        """A program may print a user's secret in any form, so then no output goes into a status or an event."""
        secrets = self[attempt].secrets if attempt in self else None
        if secrets and (secrets.env.keys() - _ISSUED_BY_BERTH or secrets.files or secrets.companions):
            return "(It has secrets, so its output is only in `berth logs`.)"
        return self.redact(attempt, output)

    def redact(self, attempt: str, text: str) -> str:
        for value in sorted(self[attempt].secrets.texts if attempt in self else (), key=len, reverse=True):
            text = text.replace(value, "(secret)") if value else text
        return text
