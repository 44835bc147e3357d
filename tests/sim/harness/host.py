"""A fake host: the truth that the records are checked against. It outlives the agents that run on it.

A task's command is its script: `serve` runs for ever, `exit CODE SECONDS` ends, `hang` never becomes ready and
`missing` cannot start. An actor's memory is the number of requests that it has served, and its `Condition`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from berth.agent.host import HostError
from berth.agent.machine.effects import AwaitReady, Checkpoint, CheckReady, CheckWork, Destroy, Start, Stop, TakeSave
from berth.agent.machine.events import PutOff
from berth.model.api.status import Reason
from berth.model.attempts import Address, Launch, RestoreNeeds, Snapshot
from berth.model.cpus import CpuLayout
from berth.model.link.messages import DISK, LOG, OLDER, SNAPSHOT, Artifact
from berth.model.link.volumes import CopyReport
from berth.model.releases import release_of
from tests.sim.harness.disks import Disks

ADDRESS = Address("sim", 80)


class Condition(NamedTuple):
    """What is wrong with a program. A snapshot keeps it."""

    stuck_until: float = 0
    """It answers nothing until then."""
    exits_after_s: float | None = None
    """Each time that it is restored."""
    works_until: float = 0
    """A command runs in it until then."""


WELL = Condition()


class Pull(NamedTuple):
    """A slow step in each start on a host."""

    takes_s: float
    stalls: bool = False


@dataclass
class Process:
    launch: Launch
    launched: bool = False
    alive: bool = False
    frozen: bool = False
    ready: bool = True
    code: int | None = None
    exited_unasked: bool = False
    memory: int = 0
    version: str = ""
    condition: Condition = WELL
    paused: bool = False
    still_since: str | None = None
    """The save since which it has had no CPU."""
    calls_out: bool = False


class Host:
    def __init__(self, world, auditor):
        self.world, self._auditor = world, auditor
        self.disks = Disks(self)
        self.processes = {}
        self.snapshots = {}
        self.logs = set()
        self.starts = []
        self.launches = 0
        self.probes = 0
        self.saves = []
        """The id of each that was written."""
        self.cuts_connections = False
        """As the 2024 release of gVisor would, to save."""
        self.save_takes_s = 0.05
        self.pull = None
        self.layout = CpuLayout()
        self.versions = [""]
        """Of its runtime. It starts tasks on the first."""
        self.on_exit = lambda attempt: None
        self._failures = []

    def fail_next(self, action, reason=Reason.HOST_ERROR, message="planted failure", times=1):
        """Make the next such action fail; with no reason, hang."""
        self._failures += [(action, HostError(message, reason) if reason else None)] * times

    def files(self):
        sorts = {SNAPSHOT: self.snapshots, LOG: self.logs, DISK: self.disks}
        return {Artifact(sort, each) for sort, ids in sorts.items() for each in ids}

    def write(self, process):
        """It writes to each of its volumes, if it can run."""
        if process.alive and not (process.frozen or process.paused):
            self._auditor.write(self, process.launch)

    def copy(self, order, base):
        try:
            self._maybe_fail("copy")
        except HostError as error:
            return CopyReport(disk=order.disk, snapshot=order.snapshot, taken_at=self.world.now, error=str(error))
        return self.disks.copy(order, base)

    def snapshot(self, attempt):
        return self.snapshots[attempt][0] if attempt in self.snapshots else None

    def kill(self, attempt, code=137):
        if (process := self.processes.get(attempt)) and process.alive:
            process.alive, process.code = False, code
            self.on_exit(attempt)

    def answers(self, process):
        return (
            process.alive and not (process.frozen or process.paused) and process.condition.stuck_until <= self.world.now
        )

    def reboot(self):
        for process in self.processes.values():
            process.alive = False

    def begin(self, attempt, action):
        """Do what an action does at once. False if it will hang."""
        if isinstance(action, Start):
            assert attempt not in self.processes, "an attempt is started over its own remains"
            assert action.launch.service or attempt not in self.starts, "only a replica may be started twice"
            self.starts.append(attempt)
            self.processes[attempt] = Process(action.launch)
            self.logs.add(attempt)
        if isinstance(action, TakeSave):
            assert not self.processes[attempt].frozen, "a frozen sandbox cannot answer a save"
        if (type(action), None) in self._failures:
            self._failures.remove((type(action), None))
            return False
        never_ready = isinstance(action, AwaitReady) and action.launch.task.command[:1] == ("hang",)
        return not (never_ready or self.world.chance(self.world.odds.hang))

    def finish(self, attempt, action):
        """The action's result. Raises `HostError` if it fails."""
        if not isinstance(action, AwaitReady | CheckReady | CheckWork):
            self._maybe_fail(type(action))
        match action:
            case Start():
                return self._start(self.processes[attempt])
            case CheckReady():
                self.probes += 1
                return self.answers(self.processes[attempt])
            case CheckWork():
                self.probes += 1
                return "make (pid 7)" if self.processes[attempt].condition.works_until > self.world.now else ""
            case Checkpoint():
                self.snapshots[attempt] = image = self._image(self.processes[attempt], attempt)
                self.processes[attempt].paused = bool(action.launch.volumes)  # It writes no more.
                return image[0]
            case Stop():
                if process := self.processes.get(attempt):
                    self.write(process)
                self.kill(attempt, 143)
            case Destroy():
                self.processes.pop(attempt, None)
        return None

    def write_save(self, action, *, serving):
        """The first half of a save: its image, or why it is put off."""
        process = self.processes[action.launch.attempt]
        if self.cuts_connections and (serving or process.calls_out):
            return PutOff("a connection is open.")
        self._maybe_fail(TakeSave)
        image = self._image(process, action.snapshot)
        process.still_since = action.snapshot
        self.saves.append(action.snapshot)
        return image

    def sync_save(self, image):
        self._maybe_fail("sync")
        self.snapshots[image[0].id] = image
        return image[0]

    def set_frozen(self, attempt, frozen):
        process = self.processes[attempt]
        process.frozen, process.still_since = frozen, process.still_since if frozen else None

    def discard(self, artifact):
        self._maybe_fail("discard")
        older = [each for each in self.files() if each.sort == OLDER.get(artifact.sort) and each.id < artifact.id]
        for sort, name in ((each.sort, each.id) for each in (older if artifact.sort in OLDER else [artifact])):
            if sort == SNAPSHOT:
                self.snapshots.pop(name, None)
            elif sort == DISK:
                users = [each.launch for each in self.processes.values() if each.alive]
                assert not any(its.disk == name for each in users for its in each.volumes), "a disk in use is deleted"
                self.disks.pop(name, None)
            else:
                self.logs.discard(name)

    def _maybe_fail(self, action):
        for planted in self._failures:
            if planted[0] is action and planted[1]:
                self._failures.remove(planted)
                raise planted[1]
        if self.world.chance(self.world.odds.fail):
            raise HostError("chance failure")

    def _start(self, process):
        launch = process.launch
        script, *arguments = launch.task.command or ["serve"]
        if script == "missing":
            raise HostError("no such program", Reason.START_FAILED)
        process.version = launch.restore.needs.runtime_version if launch.restore else self.versions[0]
        assert release_of(process.version) in map(release_of, self.versions), "it lacks the snapshot's release"
        self.disks.attach(launch)
        if restore := launch.restore:
            if restore.id not in self.snapshots or self.world.chance(self.world.odds.fail):
                raise HostError("the snapshot does not restore", Reason.RESTORE_FAILED)
            _, process.memory, process.condition = self.snapshots[restore.id]
            if process.condition.exits_after_s is not None:
                self.world.later(process.condition.exits_after_s, self._end, process, 1)
        if script == "exit":
            self.world.later(float(arguments[1]), self._end, process, int(arguments[0]))
        self._auditor.started(self, launch)
        process.launched = process.alive = True
        self.launches += 1
        return ADDRESS

    def _end(self, process, code):
        if self.processes.get(process.launch.attempt) is process:
            process.exited_unasked = process.alive
            self.kill(process.launch.attempt, code)

    def _image(self, process, name):
        assert not process.frozen, "a frozen sandbox cannot answer a checkpoint"
        if not process.alive:
            raise HostError("the sandbox has died")
        launch = process.launch
        self.disks.seal(launch, name)
        self._auditor.saved(self, launch, name)
        needs = RestoreNeeds(runtime=launch.runtime, runtime_version=process.version, image="image")
        return Snapshot(id=name, size_bytes=1, needs=needs), process.memory, process.condition
