"""One sandbox's life: built, started or restored, perhaps adopted by a later agent, and destroyed.

It is built before it has an attempt, so it is named by its network's number. Its folder tells a later agent
how far it got: `record.json` comes before anything else exists, the link `attempt` before it is started, and
`started.json` once it has been. runsc is never asked to delete it: emptying the cgroup is quicker, and also catches
what a failed restore leaves behind.
"""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Sequence, Set
from functools import partial
from pathlib import Path

from msgspec import Struct

from berth.agent.host import HostError, NodeHome, TaskFault
from berth.agent.linux import seccomp
from berth.agent.linux.cgroup_tree import CgroupTree
from berth.agent.linux.cgroups import Cgroup
from berth.agent.linux.disk import read_link, read_record, remove_tree, write_record
from berth.agent.linux.groups import identity_in
from berth.agent.linux.processes import Identity, Process, cpu_seconds, set_mask
from berth.agent.linux.spawn import EXEC, Child, Outcome, run, spawn
from berth.agent.names.cluster_names import ClusterNames
from berth.agent.names.gateway import Gateway
from berth.agent.runtimes.base import Exit
from berth.agent.runtimes.common import reservations
from berth.agent.runtimes.common.cpu_assignment import CpuAssigner
from berth.agent.runtimes.common.forbidden import ForbiddenHosts
from berth.agent.runtimes.gvisor.bundle.mounts import NESTED
from berth.agent.runtimes.gvisor.bundle.spec import LAYERS, MAIN_KEY, SandboxSpec
from berth.agent.runtimes.gvisor.bundle.writer import write_bundle, write_identity
from berth.agent.runtimes.gvisor.images.store import Image
from berth.agent.runtimes.gvisor.network.egress import Egress
from berth.agent.runtimes.gvisor.network.namespace import INSIDE, Network
from berth.agent.runtimes.gvisor.releases.runsc import Releases
from berth.agent.runtimes.gvisor.sandbox import durable
from berth.agent.runtimes.gvisor.sandbox.containers import Pod, SingleContainer
from berth.agent.runtimes.gvisor.sandbox.control import Control, Kernel
from berth.agent.runtimes.gvisor.sandbox.guest import SandboxGuest
from berth.agent.runtimes.gvisor.sandbox.limit_monitor import LimitMonitor
from berth.agent.runtimes.gvisor.sandbox.resources import Resources
from berth.agent.runtimes.gvisor.sandbox.volumes import Volumes
from berth.agent.volumes.disk import Disk
from berth.agent.volumes.disks import Disks
from berth.model.attempts import Launch
from berth.model.link.calls import TaskUsage
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import Outbound
from berth.system.cancellation import in_thread

_BOOTSTRAP = Path(__file__).with_name("bootstrap.sh")
_UNSHARE = ("unshare", "--net", "--mount", "--propagation=slave")
_HOST_NETWORK_FD = 9


class Record(Struct, frozen=True, kw_only=True):
    cgroup: Cgroup
    runsc_version: str = ""
    image_digest: str = ""
    other_images: dict[str, str] = {}
    """The digests for its init programs and companions, by their keys."""
    layers: dict[str, str] = {}
    """The folders of its built images' layers, by the key of each container."""
    pinned: bool = False
    layer_in_memory: bool = True
    address: str = INSIDE
    has_gateway: bool = False


class Shared(Struct, frozen=True):
    """What all the sandboxes of a node use."""

    home: NodeHome
    cgroups: CgroupTree
    assigner: CpuAssigner
    forbidden: ForbiddenHosts
    releases: Releases
    disks: Disks
    names: ClusterNames
    image_of: Callable[[Launch, str], Awaitable[Image]]


def sandboxes_folder(home: NodeHome) -> Path:
    return home.folder / RuntimeName.GVISOR / "sandboxes"


def _restore_order(*, background: bool) -> str:
    return "restore --background" if background else "restore"


class Sandbox:
    def __init__(self, number: str, name: str, record: Record, shared: Shared) -> None:
        self.number, self.name, self.record, self.cgroup, self._shared = number, name, record, record.cgroup, shared
        self.folder = sandboxes_folder(shared.home) / number
        self.network = Network(shared.home.installation, number, record.address, record.has_gateway)
        self.resources = Resources(number, self.cgroup, shared.assigner, pinned=record.pinned)
        join = self.resources.commands_join
        self.control = Control(name, self.folder, self.cgroup, join, shared.releases, record.runsc_version)
        self.kernel = Kernel(self.control)
        self.containers: SingleContainer | Pod = SingleContainer(self.control, self.kernel)
        self.monitor = LimitMonitor(self.control, self.kernel)
        self.egress = Egress(self.folder, self.network, shared.forbidden, join)
        self.guest: SandboxGuest | None = None
        self.spec: SandboxSpec | None = None
        """Known only to the agent that built it."""
        self.blanks: dict[str, Disk] = {}
        """A warm instance's disks, by key. They go with it, unless an attempt has made them its own."""
        self.frozen = False
        """As last asked. Its cgroup takes a moment to follow."""
        self._bootstrap: Child | None = None
        self._wiring, self._is_wired = asyncio.Lock(), False

    @property
    def attempt(self) -> str | None:
        return read_link(self.folder / "attempt")

    # Building.

    async def build(self, spec: SandboxSpec, launch: Launch | None) -> None:
        """Start bootstrap.sh, which goes on by itself until `created`. With no launch, it is for a later `claim`."""
        self.spec = spec
        self.resources.size_for(spec.task, spec.is_pod + len(spec.at_restore.others))
        await in_thread(lambda: self._lay_out(spec, launch))
        self.resources.assign_to(launch)
        self._bootstrap = spawn(
            (*_UNSHARE, "sh", _BOOTSTRAP, self.network.link, self.name, *spec.runsc_command),
            script=f"{EXEC} {_HOST_NETWORK_FD}</proc/self/ns/net",
            folder=self.folder,
            join=self.resources.sandbox_join,
            through=seccomp.without_notifications,
        )
        if launch and launch.pinning:
            # gVisor counts its CPUs as it boots.
            set_mask(self._bootstrap.pid, self._shared.assigner.cpus_of(launch.pinning.whole))
        oom_score = reservations.oom_score(spec.task, self._shared.cgroups.offered_bytes)
        reservations.set_oom_score(self._bootstrap.pid, oom_score)
        self._bootstrap.release()

    def _lay_out(self, spec: SandboxSpec, launch: Launch | None) -> None:
        self.folder.mkdir(mode=0o700)
        write_record(self.folder / "record.json", self.record)
        write_bundle(
            self.folder, spec, private=self._shared.home.folder, name=self.name, usage=self.resources.usage_file
        )
        callable_ports = list(filter(None, (*spec.forwarded_ports, spec.alarm_port)))
        self.network.write_scripts(self.folder, spec.port, callable_ports, f"/proc/self/fd/{_HOST_NETWORK_FD}")
        if launch:
            (self.folder / "log").symlink_to(self._shared.home.log(launch.attempt))
        (self.folder / "log").touch(0o600)
        # A wrapper script expects to be run when the restore is, and a pinned task's commands get their CPUs later.
        if not (launch or spec.task.durable or spec.task.cpu_pools or spec.runsc.is_script):
            (self.folder / "expected").write_text(f"{_restore_order(background=spec.may_restore_in_background)}\n")
        self.resources.create(background=not launch)
        if launch:
            self._name_after(launch)

    async def created(self, volumes: Volumes) -> None:
        """Wait until it can be started or restored, with these volumes."""
        assert self._bootstrap
        await self._wired()
        nested = (self.folder / NESTED).exists()
        await self._expect("unshared" if nested else "created")
        if volumes:
            await in_thread(partial(volumes.mount, self.folder, self._bootstrap.pid))
        if nested:
            self._bootstrap.send_line("")
            await self._expect("created")
        self.kernel.find(identity_in(self.cgroup, int((self.folder / "pid").read_bytes())))
        if not (self._bootstrap.alive and self.kernel.pid):
            raise HostError("Could not create a sandbox: it died before it was started.")

    def prepare_network(self, rule: Outbound) -> None:
        """Of a spare, so that a wake under this rule has nothing to wait for."""
        self.egress.want(rule)
        self.egress.prepare(self._wired)

    async def _wired(self) -> Process:
        """Wait until its namespace has its links and its filter. Returns a process that is in it."""
        assert self._bootstrap
        async with self._wiring:
            if not self._is_wired:
                await self._expect("wired")
                self._is_wired = True
        return self._bootstrap

    async def _expect(self, word: str) -> None:
        assert self._bootstrap
        if not await self._bootstrap.expect(word):
            raise HostError(f"Could not create a sandbox: {(await self._bootstrap.outcome()).summary}")

    def claim(self, launch: Launch) -> None:
        """Give a spare or a warm instance to an attempt. If this fails, it is still nobody's."""
        log = self._shared.home.log(launch.attempt)  # It opened its log before it knew whose that would be.
        log.unlink(missing_ok=True)
        log.hardlink_to(self.folder / "log")
        (self.folder / "log").unlink()
        self.resources.assign_to(launch)
        self._name_after(launch)

    def _name_after(self, launch: Launch) -> None:
        if launch.actor:
            write_identity(self.folder, launch)
        (self.folder / "attempt").symlink_to(launch.attempt)

    # Starting.

    def configure(self, launch: Launch) -> None:
        """Take the parts of a launch that are applied from outside, and so are not in the spec."""
        task = launch.task
        if launch.caller and self.record.has_gateway:
            self.egress.gateway = Gateway(self._shared.names, launch.caller, self.folder, self.record.address)
        if task.others:
            self.containers = Pod(self.control, launch)
        self.monitor.configure(task, list(self.containers.ids.values()), layer_in_memory=self.record.layer_in_memory)
        if launch.actor:
            if task.passive:
                self.resources.allow_overshoot()
            image = None if task.passive else partial(self._shared.image_of, launch, self.record.image_digest)
            main = self.containers.ids[MAIN_KEY]
            self.guest = SandboxGuest(self.control, self.kernel, self.network.guest_address, main, task, image)

    async def boot(self) -> None:
        assert self._bootstrap
        self.egress.open(self.kernel.sentry, then=partial(self._bootstrap.send_line, "start"))
        await self.egress.opened()
        self.resources.throttle(True)
        if (outcome := await self._bootstrap.outcome()).code != 0:
            if isinstance(self.containers, Pod):
                self.containers.explain_failure(self.monitor.exceeded(None))
            raise TaskFault(f"The task could not be started. runsc says: {outcome.summary}")

    def begin_restore(self, snapshot_folder: Path, *, background: bool) -> None:
        assert self._bootstrap
        (self.folder / "snapshot").symlink_to(snapshot_folder)
        order = _restore_order(background=background)
        self.egress.read_answers(snapshot_folder)
        self.egress.open(self.kernel.sentry, then=partial(self._bootstrap.send_line, order))

    async def restored(self) -> Outcome:
        assert self._bootstrap
        await self.egress.opened()
        outcome = await self._bootstrap.outcome()
        self.resources.throttle(True)
        return outcome

    def mark_started(self) -> None:
        assert self.kernel.sentry
        write_record(self.folder / "started.json", Identity.of(self.kernel.sentry.pid) or Identity(0, 0, ""))
        self.monitor.resume()

    def adopt(self, launch: Launch) -> bool:
        if not (sentry := read_record(self.folder / "started.json", Identity)):
            return False
        self.resources.size_for(launch.task, bool(launch.task.others) + len(launch.task.companions))
        self.resources.assign_to(launch)
        self._shared.assigner.resync(self.number)
        self.kernel.find(sentry if sentry.pid else None)
        self.configure(launch)
        self.egress.want(launch.task.outbound)
        self.egress.adopt(self.kernel.sentry)
        if self.monitor.killed_for:  # The last agent may have died just short of the kill.
            self.kernel.kill()
        self.resources.throttle(True)
        self.thaw()
        return True

    # Running.

    def pids(self) -> set[int]:
        return self.cgroup.pids()

    def saved_bytes(self) -> int | None:
        """What a snapshot would hold: its memory and its writable layers."""
        if (memory_bytes := self.cgroup.shared_memory_bytes()) is None:
            return None
        return memory_bytes + self._layer_bytes()

    def usage(self) -> TaskUsage | None:
        """Its memory is what counts against its limit. None if the host does not count that."""
        if not self.kernel.pid or (memory_bytes := self.cgroup.shared_memory_bytes()) is None:
            return None
        return TaskUsage(cpu_seconds(self.pids()), memory_bytes, self.cgroup.file_cache_bytes(), self._layer_bytes())

    def _layer_bytes(self) -> int:
        layers = (each for each in self.kernel.open_files() if each.path.startswith(f"{self.folder / LAYERS}/"))
        return sum({each.status.st_ino: each.status.st_blocks * 512 for each in layers}.values())

    def freeze(self) -> None:
        self.monitor.pause()
        self.frozen = True
        self.cgroup.freeze()

    def thaw(self) -> None:
        self.frozen = False
        self.cgroup.thaw()
        self.monitor.resume()

    async def probe(self, secrets: Set[str], command: Sequence[str]) -> bool:
        return (await self.control.execute(self.containers.ids[MAIN_KEY], command, secrets)).code == 0

    async def wait(self) -> Exit:
        if (code := await self.containers.wait()) is None:
            code = await self.kernel.reap()
            self._stop_helpers()
            if code is None and isinstance(self.containers, SingleContainer):
                code = await self.containers.late_exit_code()
        return Exit(code, self.monitor.exceeded(code))

    async def terminate(self) -> None:
        """Returns when the task has exited."""
        await asyncio.gather(*(self.control.run("kill", each, "TERM") for each in self.containers.ids.values()))
        await self.containers.all_exited()

    # Ending.

    async def halt(self) -> None:
        """End its processes, and with them its network."""
        self._shared.assigner.release(self.number)
        self._stop_helpers()
        for process in self._processes():
            process.signal(signal.SIGKILL)  # One that was just spawned may not be in the cgroup yet.
        self.resources.throttle(False)
        await self.cgroup.destroy()
        for process in self._processes():
            await process.wait()
        await self.egress.stopped()
        await self.monitor.watches.wait()

    async def destroy(self) -> None:
        if self.guest:
            await self.guest.close()
        await self.halt()
        self._shared.cgroups.release(self.name, self.cgroup)
        for blank in self.blanks.values():
            await self._shared.disks.store.discard_blank(blank)
        if (self.folder / durable.FOLDER).exists():  # It may be deeper than Python can recurse.
            await run("rm", "-rf", "--one-file-system", durable.FOLDER, folder=self.folder)
        await remove_tree(self.folder)

    async def close(self) -> None:
        """Leave it to the next agent."""
        if self.guest:
            await self.guest.close()
        self.monitor.pause()
        await self.egress.close()
        for process in self._processes():
            process.close()

    def _stop_helpers(self) -> None:
        self.monitor.pause()
        self.egress.stop()

    def _processes(self) -> list[Process]:
        own = (self._bootstrap, self.kernel.sentry, self.kernel.gofer)
        return list(filter(None, (*own, *self.containers.recorders.values(), *self.containers.gofers.values())))
