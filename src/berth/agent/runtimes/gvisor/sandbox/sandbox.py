"""One sandbox: a folder, a cgroup, a network, and the processes that runsc leaves in them.

It is built before it has an attempt, so it is named by its network's number. Its folder tells a later agent
how far it got: `record.json` comes before anything else exists, the link `attempt` before it is started, and
`started.json` once it has been. The link `held` comes before its task is paused. runsc is never asked to delete it:
to empty the cgroup is quicker, and also catches what a failed restore leaves behind.
"""

import asyncio
import os
import signal
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from berth.agent.linux.affinity import set_mask
from berth.agent.linux.cgroups import Limits
from berth.agent.linux.disk import read_record, remove_tree, write_record
from berth.agent.linux.groups import soon
from berth.agent.linux.network import Network
from berth.agent.linux.processes import Identity, Process, first_exit
from berth.agent.linux.spawn import BECOME, Child, Outcome, run, spawn
from berth.agent.runtimes.base import Exit, HostError, Site
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.common.cpu_assignment import UNPINNED, Pen, Pinner
from berth.agent.runtimes.gvisor.checkpoint import connections
from berth.agent.runtimes.gvisor.egress.forbidden import ForbiddenHosts
from berth.agent.runtimes.gvisor.egress.relay import Outlet
from berth.agent.runtimes.gvisor.releases.runsc import OLDEST_RELEASE, Runsc
from berth.agent.runtimes.gvisor.rootfs.bundle import DURABLE, OWN_KEY, Recipe, tell_identity, write_bundle
from berth.agent.runtimes.gvisor.sandbox.containers import WIND_DOWN_TIMEOUT_S, Crew, container_id
from berth.agent.runtimes.gvisor.sandbox.control import Control
from berth.agent.runtimes.gvisor.sandbox.enforcement import Restraints
from berth.agent.runtimes.gvisor.sandbox.limit_monitor import Subject, Warden, thread_bound
from berth.agent.runtimes.gvisor.sandbox.probes import Probes
from berth.agent.runtimes.gvisor.sandbox.records import (
    Record,
    name_prefix,
    process_in,
    sandboxes_folder,
    state_of,
    waited_code,
)
from berth.model.attempts import Launch
from berth.model.spec.tasks import Task
from berth.model.timeouts import stretched
from berth.system.cancellation import in_thread

OVERHEAD_BYTES = 64 << 20
"""Added to a task's memory limit for gVisor's kernel, its file server and the runsc commands beside them."""
CONTAINER_OVERHEAD_BYTES = 32 << 20
"""And for each of several containers, which has a file server and a witness of its own."""

_KEEPER = Path(__file__).with_name("keeper.sh")
_UNSHARE = ("unshare", "--net", "--mount", "--propagation=slave")
_HOST_NETWORK_FD = 9
_SANDBOX, _COMMANDS = "0", "berth"
_WITNESS_TIMEOUT_S = stretched(5)
_RESUME_TIMEOUT_S = stretched(30)


class OpenFile(NamedTuple):
    path: str
    status: os.stat_result
    descriptor: Path
    """In /proc, where it can be read even if it has been deleted."""


class Sandbox:
    def __init__(self, site: Site, number: str, record: Record, pinner: Pinner, forbidden: ForbiddenHosts) -> None:
        self.number = number
        self.record = record
        self.cgroup = record.cgroup
        self.folder = sandboxes_folder(site) / number
        self.network = Network(site.installation, number)
        self.recipe: Recipe | None = None
        """Known only to the agent that built it."""
        self._site = site
        self.name = name_prefix(site) + number
        self._limits = Limits()
        self._pinner = pinner
        self._pen: Pen | None = None
        self._doors = self.cgroup.doors_to(_COMMANDS) if record.pinned else self.cgroup.doors
        self._keeper: Child | None = None
        self._kernel: Process | None = None
        self._file_server: Process | None = None
        self._witness: Child | None = None
        self._control = Control(self.folder, self._doors)
        self.crew: Crew | None = None
        self._probes = Probes(self.name, self._control, self.cgroup)
        self._forbidden = forbidden
        self._restraints = Restraints(self.folder, self.cgroup)

    @property
    def attempt(self) -> str | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return str((self.folder / "attempt").readlink())
        return None

    @property
    def held_for(self) -> str | None:
        """The snapshot for which its task is, or may be, paused."""
        with suppress(FileNotFoundError):
            return str((self.folder / "held").readlink())
        return None

    @property
    def pid(self) -> int | None:
        """That of gVisor's kernel, while it and its file server live. Alone it is as good as dead."""
        kernel, file_server = self._kernel, self._file_server
        return kernel.pid if kernel and kernel.alive and file_server and file_server.alive else None

    async def build(self, recipe: Recipe, launch: Launch | None) -> None:
        """Set the keeper to work, for a launch or else as a spare. It goes on by itself until `created`."""
        self.recipe, self._limits = recipe, _limits_of(recipe.task, recipe.crewed + len(recipe.at_restore.others))
        await in_thread(lambda: self._lay_out(recipe, launch))
        self._enclose(launch)
        self._keeper = spawn(
            (*_UNSHARE, "sh", _KEEPER, self.network.link, self.name, *recipe.runsc_command),
            script=f"{BECOME} {_HOST_NETWORK_FD}</proc/self/ns/net",
            folder=self.folder,
            join=self.cgroup.doors_to(_SANDBOX) if self.record.pinned else self._doors,
        )
        if launch and launch.pinning:
            # gVisor counts its CPUs as it boots.
            set_mask(self._keeper.pid, self._pinner.cpus_of(launch.pinning.whole))
        self._keeper.release()

    def _lay_out(self, recipe: Recipe, launch: Launch | None) -> None:
        self.folder.mkdir(mode=0o700)
        write_record(self.folder / "record.json", self.record)
        write_bundle(self.folder, recipe, private=self._site.folder, name=self.name)
        self.network.write_plans(self.folder, recipe.port, recipe.doors, f"/proc/self/fd/{_HOST_NETWORK_FD}")
        if launch:
            (self.folder / "log").symlink_to(self._site.log(launch.attempt))
        (self.folder / "log").touch(0o600)
        self.cgroup.create()
        self.cgroup.limit(replace(self._limits, cpu_millis=None, background=not launch))
        if self.record.pinned:
            self.cgroup.allow_parts()
            for part in (_SANDBOX, _COMMANDS):
                self.cgroup.part(part).create()
        if launch:
            self._name_after(launch)

    def claim(self, launch: Launch) -> None:
        """Make a spare or a warm instance an attempt's. If this fails, it is still nobody's."""
        log = self._site.log(launch.attempt)  # It opened its log before it knew whose that would be.
        log.unlink(missing_ok=True)
        log.hardlink_to(self.folder / "log")
        (self.folder / "log").unlink()
        self._enclose(launch)
        self._name_after(launch)

    def take_rules(self, launch: Launch, runsc: Runsc | None) -> None:
        task = launch.task
        if task.others:
            self.crew = Crew(self.name, launch, self._control, self.cgroup)
            self._probes = Probes(container_id(OWN_KEY, self.name), self._control, self.cgroup)
        if task.outbound.allow:
            self._restraints.outlet = Outlet(self.folder, self.network, task.outbound, self._forbidden, self._doors)
        if runsc and (task.limits.processes or task.limits.disk):
            subject = Subject(
                cgroup=self.cgroup,
                ask=partial(self._control.run, runsc),
                sandbox=self.name,
                containers=self.crew.ids if self.crew else [self.name],
                run=lambda *command: run(*command, join=self._doors),
                open_files=lambda: [each.status for each in self.open_files()],
                durable=self.folder / DURABLE if task.durable else None,
            )
            self._restraints.warden = Warden(subject, task.limits, self._restraints.stop_for)

    def _name_after(self, launch: Launch) -> None:
        if launch.actor:
            tell_identity(self.folder, launch)
        (self.folder / "attempt").symlink_to(launch.attempt)

    def _enclose(self, launch: Launch | None) -> None:
        """A spare waits on the default pool."""
        attempt, pinning = (launch.attempt, launch.pinning) if launch else (None, None)
        own = self.cgroup
        if self._pen and not self.record.pinned:
            self._pen.attempt = attempt
            return
        self._pinner.release(self.number)
        if self.record.pinned:
            commands, own = own.part(_COMMANDS), own.part(_SANDBOX)
            self._pinner.enclose(self.number, None, UNPINNED, commands.pids, commands)
        self._pen = self._pinner.enclose(self.number, attempt, pinning.whole if pinning else UNPINNED, own.pids, own)
        if pinning:
            self._limits = replace(self._limits, cpu_millis=pinning.whole.quota_millis)

    def take_cpus(self) -> None:
        """Once it is created, and before it is started."""
        if self._pen and self.record.pinned:
            self._pinner.admit(self._pen)
        else:
            self._pinner.settle(self.number)

    async def created(self) -> None:
        assert self._keeper
        if not await self._keeper.says("created"):
            raise HostError(f"Could not create a sandbox: {(await self._keeper.outcome()).words}")
        self._kernel = process_in(self.cgroup, int((self.folder / "pid").read_bytes()))
        self._file_server = process_in(self.cgroup, state_of(self.folder, self.name).gofer_pid)
        if not (self._keeper.alive and self.pid):
            raise HostError("Could not create a sandbox: it died before it was started.")

    async def start(self) -> Outcome:
        assert self._keeper
        self._restraints.begin(self._kernel, partial(self._keeper.tell, "start"))
        await self._restraints.begun()
        self.throttle(True)
        return await self._keeper.outcome()

    def begin_restore(self, snapshot_folder: Path, *, background: bool) -> None:
        assert self._keeper
        (self.folder / "snapshot").symlink_to(snapshot_folder)
        order = "restore --background" if background else "restore"
        self._restraints.begin(self._kernel, partial(self._keeper.tell, order))

    async def restored(self) -> Outcome:
        assert self._keeper
        await self._restraints.begun()
        outcome = await self._keeper.outcome()
        self.throttle(True)
        return outcome

    def mark_started(self) -> None:
        assert self._kernel
        write_record(self.folder / "started.json", Identity.of(self._kernel.pid) or Identity(0, 0, ""))
        self._restraints.watch(True)

    def adopt(self, launch: Launch, runsc: Runsc | None) -> bool:
        if not (identity := read_record(self.folder / "started.json", Identity)):
            return False
        self._limits = _limits_of(launch.task, bool(launch.task.others) + len(launch.task.companions))
        self._enclose(launch)
        self._pinner.settle(self.number)
        self._kernel = Process.find(identity) if identity.pid else None
        self._file_server = process_in(self.cgroup, state_of(self.folder, self.name).gofer_pid)
        self.take_rules(launch, runsc)
        self._restraints.adopt(self._kernel)
        self.throttle(True)
        self.thaw()
        return True

    def freeze(self) -> None:
        self._restraints.watch(False)
        self.cgroup.freeze()

    def thaw(self) -> None:
        self.cgroup.thaw()
        self._restraints.watch(True)

    def throttle(self, on: bool) -> None:
        """The CPU limit is for the task. It would only drag out what runsc does to save and restore it."""
        self.cgroup.limit(Limits(cpu_millis=self._limits.cpu_millis, background=not self.attempt) if on else Limits())

    def post_witness(self, runsc: Runsc) -> None:
        """Have the exit code written down. Otherwise only the agent that started the sandbox learns it."""
        if self.pid and self.crew:
            self.crew.post_witnesses(runsc)
        elif self.pid and not (self.folder / "exit").exists():
            self._witness = self._control.witness(runsc, self.name, self.folder / "exit")
            self._witness.release()

    def explain_failure(self) -> None:
        if self.crew:
            self.crew.explain_failure(self._restraints.exceeded(None))

    async def wait(self) -> Exit:
        if self.crew and (code := await self.crew.wait()) is not None:
            return Exit(code, self._restraints.exceeded(code))
        code = await self._end_of(self._kernel) if self._kernel else None
        self._restraints.stand_down()
        if code is None and not self.crew:
            code = await self._witnessed_code()
        return Exit(code, self._restraints.exceeded(code))

    async def death(self) -> None:
        """Unlike `wait`, this changes nothing."""
        await first_exit(*filter(None, (self._kernel, self._file_server)))

    async def _end_of(self, kernel: Process) -> int | None:
        """The first exit of the kernel or its file server is the end of both."""
        if self._file_server and not self.crew:
            await first_exit(kernel, self._file_server)
        # The file server also goes first when a task ends by itself, and then the kernel has its exit code to tell.
        with suppress(TimeoutError):
            async with asyncio.timeout(WIND_DOWN_TIMEOUT_S):
                return await kernel.wait()
        kernel.signal(signal.SIGKILL)
        with suppress(OSError):
            self.cgroup.thaw()  # Under cgroup v1 a frozen process cannot die.
        return await kernel.wait()

    async def execute(self, runsc: Runsc, command: Sequence[str], secrets: Set[str]) -> Outcome:
        return await self._probes.execute(runsc, command, secrets)

    async def forget_listings(self, runsc: Runsc, key: str, folders: Sequence[str]) -> None:
        """gVisor remembers what is in an open folder, even through a restore, until the sandbox itself changes that."""
        container = self.crew.ids_by_key[key] if self.crew else self.name
        as_root = ("exec", "--user=0:0", "--cap=CAP_DAC_OVERRIDE", "--env=PATH=/usr/bin:/bin", "--cwd=/", container)
        marks = (f"{folder}/.{self.name}" for folder in folders)
        await self._control.run(runsc, *as_root, "/bin/sh", "-c", 'mkdir "$@"; rmdir "$@"', "sh", *marks)

    def holds_probe_output(self) -> bool:
        """Whether something that a probe started lives on. A snapshot of that could not be restored."""
        probe = self.folder / "probe"
        return probe.exists() and any(os.path.samestat(probe.stat(), each.status) for each in self.open_files())

    async def checkpoint(self, runsc: Runsc, into: Path) -> None:
        options = ("--leave-running", "--compression=none", f"--image-path={into}")
        self._restraints.watch(False)
        try:
            if not runsc.saves_open_connections:
                await connections.reset_connections(self.folder, self.name)
            if runsc.date == OLDEST_RELEASE:  # The request is known to be all that this release needs.
                await connections.save(self.folder, self.name, into)
            elif (outcome := await self._control.see_through(runsc, "checkpoint", *options, self.name)).code != 0:
                raise HostError(f"Could not write the snapshot. runsc says: {outcome.words}")
        finally:
            self._restraints.watch(True)

    async def hold(self, runsc: Runsc, snapshot: str) -> None:
        """Pause the task, so that it does nothing that its snapshot would not know of.

        Without `--leave-running` it would stop too, but then a checkpoint that failed would end it.
        """
        (self.folder / "held").symlink_to(snapshot)
        if (outcome := await self._control.see_through(runsc, "pause", self.name)).code != 0:
            raise HostError(f"Could not pause the task for its snapshot. runsc says: {outcome.words}")

    async def let_go(self, runsc: Runsc) -> None:
        """Undo `hold`, however far that got. A task that cannot go on is killed, or it would never end."""
        with suppress(TimeoutError, OSError):
            await asyncio.wait_for(self._control.run(runsc, "resume", self.name), _RESUME_TIMEOUT_S)
        if self._kernel and state_of(self.folder, self.name).status == "paused":
            self._kernel.signal(signal.SIGKILL)
        (self.folder / "held").unlink()

    async def terminate(self, runsc: Runsc) -> None:
        """Returns when the task has exited."""
        if self.crew:
            await self.crew.terminate(runsc)
        else:
            await self._control.run(runsc, "kill", self.name, "TERM")
            await self.wait()

    def open_files(self) -> list[OpenFile]:
        """The host's files that gVisor's kernel has open. Several containers may each have one at a path."""
        files = []
        for descriptor in Path(f"/proc/{self.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                path = str(descriptor.readlink()).removesuffix(" (deleted)").removesuffix("//deleted")
                files.append(OpenFile(path, descriptor.stat(), descriptor))
        return files

    def file_servers_on_host_image(self) -> dict[str, int]:
        """Their pids, by the keys of their containers."""
        containers = self.crew.ids_by_key if self.crew else {OWN_KEY: self.name}
        digests = {OWN_KEY: self.record.image_digest} | self.record.other_images
        return {key: state_of(self.folder, each).gofer_pid for key, each in containers.items() if not digests.get(key)}

    def holdings(self, has_link: bool) -> list[str]:
        things = [f"folder {self.folder}"] if self.folder.exists() else []
        things += [f"cgroup {self.name}"] if self.cgroup.exists() else []
        things += [f"link {self.network.link}"] if has_link else []
        return things + [f"process {pid}" for pid in sorted(self.cgroup.pids())]

    async def halt(self) -> None:
        """End its processes, and with them its network."""
        self._pinner.release(self.number)
        self._restraints.stand_down()
        for process in self._processes():
            process.signal(signal.SIGKILL)  # One that was just spawned may not be in the cgroup yet.
        self.throttle(False)
        await self.cgroup.destroy()
        for process in self._processes():
            await process.wait()
        await self._restraints.ended()

    async def destroy(self) -> None:
        await self.halt()
        await remove_tree(self.folder)

    def close(self) -> None:
        self._restraints.close()
        for process in self._processes():
            process.close()

    def _processes(self) -> list[Process]:
        own = (self._keeper, self._kernel, self._file_server, self._witness)
        return [*filter(None, own), *(self.crew.processes if self.crew else ())]

    async def _witnessed_code(self) -> int | None:
        # With the kernel gone, the witness is all that can be left, and it is on its way out.
        await soon(lambda: not self.cgroup.pids(), _WITNESS_TIMEOUT_S)
        return waited_code(self.folder / "exit")


def _limits_of(task: Task, containers: int) -> Limits:
    limits = tasks.limits_of(task)
    overhead_bytes = OVERHEAD_BYTES + containers * CONTAINER_OVERHEAD_BYTES
    memory_bytes = limits.memory_bytes + overhead_bytes if limits.memory_bytes else None
    return replace(limits, memory_bytes=memory_bytes, threads=thread_bound(task.limits))
