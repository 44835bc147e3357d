"""One container: a folder, a cgroup, and what Podman keeps under its name.

`record.json` comes before anything else exists, `launched` when `podman run` has returned, and `started.json` once
that is known to have gone well. No `podman` process stays: conmon is the container's parent and tells Podman the
exit code, whether or not an agent is there.
"""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence, Set
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from berth.agent.host import HostError, TaskFault
from berth.agent.linux.cgroups import CPUSET, Cgroup, CgroupV1
from berth.agent.linux.disk import read_record, remove_tree, write_record
from berth.agent.linux.groups import identity_in, kill_session, poll_until
from berth.agent.linux.processes import Identity, Process, boot_id, set_mask
from berth.agent.linux.spawn import EXEC, Outcome, spawn
from berth.agent.runtimes.base import Exit
from berth.agent.runtimes.common import oci, tasks, volumes
from berth.agent.runtimes.podman.options import volume_options
from berth.agent.runtimes.podman.tool import Podman
from berth.model.api.status import Reason
from berth.model.timeouts import stretched
from berth.system.cancellation import in_thread, uninterrupted

_SETTLE_TIMEOUT_S = stretched(10)
_MAX_WORDS_BYTES = 2000
_TASK = "task"
_VOLUMES = "volumes"

# The container inherits the pipe, and `cat` copies it to the log (3) for as long as anything can write. Given the
# file itself, a program that opened /dev/stderr would truncate it.
_LAUNCH = """\
exec 4>&1 </dev/null >/dev/null 2>&1
{ "$@" 3>&- 4>&-; echo $? >launched; echo launched >&4; } 2>&1 | cat >&3 4>&-
"""


class Record(Struct, kw_only=True):
    cgroup: Cgroup
    """Holds the container's own cgroup, and one for Podman's processes, which its limits are not meant for."""
    footprint: Cgroup
    """What runc makes for it in the v1 hierarchies that Berth has no use for."""
    place: str
    """Its footprint, relative to the agent's cgroup."""
    port: int = 0
    secrets: list[str] = []
    launcher: Identity | None = None
    has_gateway: bool = False
    hosts_file: str | None = None
    """Podman's own, if Berth keeps names in it."""


class _Started(Struct, kw_only=True):
    id: str
    monitor: Identity | None
    init: Identity | None
    variables: dict[str, str]
    """Those that a probe's `$(VAR)` stands for."""


class _State(Struct):
    status: str = msgspec.field(name="Status")
    exit_code: int = msgspec.field(name="ExitCode")
    oom_killed: bool = msgspec.field(name="OOMKilled")


class Container:
    def __init__(self, podman: Podman, name: str, folder: Path, record: Record) -> None:
        self.name, self.folder, self.record = name, folder, record
        self._podman = podman
        self.tools = record.cgroup.child("podman")
        self.task_cgroup = record.cgroup.part(_TASK)
        """The parent of the container's own cgroup."""
        if isinstance(record.cgroup, CgroupV1):
            # runc takes a relative path to be below its caller's cgroup, in each hierarchy. So Podman's processes
            # join no cpuset, or the container's would lie within theirs.
            self.tools = self.tools.without(CPUSET)
            below_tools = self.tools.child(self.cgroup_parent).only(())
            self.task_cgroup = CgroupV1(self.task_cgroup.only(()).paths | below_tools.paths)
        self.join_files = self.tools.join_files
        self._started: _Started | None = None
        self._watched: list[Process] = []
        """conmon, and the shell that ends when all output is in the log."""
        self._oci_runtime = ""
        self._probes = 0

    @property
    def cgroup_parent(self) -> str:
        if isinstance(self.record.cgroup, CgroupV1):
            return f"{self.record.place}/{_TASK}"
        return self.task_cgroup.paths["freezer"].removeprefix("/sys/fs/cgroup")

    @property
    def init(self) -> Identity | None:
        return self._started.init if self._started else None

    def tool_pids(self) -> set[int]:
        """Under v1 the container is below them. It is looked at second, so that none of it is taken for a tool."""
        return self.tools.pids() - self.task_cgroup.pids()

    def prepare(self) -> None:
        self.folder.mkdir(mode=0o700)
        self.save()
        self.record.cgroup.create()
        self.record.cgroup.allow_parts()
        self.tools.create()
        self.record.cgroup.part(_TASK).only(()).create()

    async def mount_volumes(self, views: Sequence[volumes.View], image_folder: str) -> list[str]:
        """The options that show them."""
        return await in_thread(lambda: volume_options(views, image_folder, self.folder / _VOLUMES)) if views else []

    async def keep_secrets(self, variables: Mapping[str, str]) -> list[str]:
        """The options that set these variables. By `--env` they would linger in free pages of Podman's database."""
        self.record.secrets = [f"{self.name}-{index}" for index in range(len(variables))]
        self.save()
        options, draft = [], self.folder / "secret"
        for secret, (variable, value) in zip(self.record.secrets, variables.items(), strict=True):
            draft.touch(0o600)
            draft.write_bytes(value.encode())
            outcome = await uninterrupted(self._podman.run("secret", "create", secret, draft, join=self.join_files))
            draft.unlink()
            outcome.require(f"Could not give the container {variable}. Podman says:")
            options.append(f"--secret={secret},type=env,target={variable}")
        return options

    async def launch(self, options: Sequence[str], operands: Sequence[str], log: Path, cpus: Set[int]) -> None:
        """The container inherits `cpus`, as far as its cpuset has them."""
        log.touch(0o600)
        logged_before = log.stat().st_size
        files = [f"--{name}={self.folder / name}" for name in ("cidfile", "conmon-pidfile", "pidfile")]
        with tasks.passing_arguments():
            launcher = spawn(
                (*self._podman.command, "run", *options, "--detach", "--log-driver=passthrough", *files, *operands),
                script=_LAUNCH,
                folder=self.folder,
                environment=oci.tool_environment(),
                join=self.join_files,
                append_to=[log],
            )
        self._watched.append(launcher)
        try:
            self.record.launcher = Identity.of(launcher.pid)
            set_mask(launcher.pid, cpus)
            self.save()
            launcher.release()
            await launcher.expect("launched")
        except asyncio.CancelledError:
            await uninterrupted(self._halt())
            raise
        finally:
            launcher.close_pipes()
        if read_record(self.folder / "launched", int) != 0 or not self._id():
            await poll_until(lambda: not launcher.alive, _SETTLE_TIMEOUT_S)
            with log.open("rb") as file:
                file.seek(max(logged_before, log.stat().st_size - _MAX_WORDS_BYTES))
                words = Outcome(125, file.read(_MAX_WORDS_BYTES).decode(errors="replace")).summary
            raise TaskFault(f"The container could not be started. Podman says: {words}")

    def mark_started(self, variables: dict[str, str]) -> None:
        pids = (read_record(self.folder / name, int) for name in ("conmon-pidfile", "pidfile"))
        monitor, init = (identity_in(self.record.cgroup, pid) for pid in pids)
        self._started = _Started(id=self._id(), monitor=monitor, init=init, variables=variables)
        write_record(self.folder / "started.json", self._started)
        self._watch(monitor)

    def adopt(self) -> bool:
        self._started = read_record(self.folder / "started.json", _Started)
        if self._started:
            self._watch(self.record.launcher)
            self._watch(self._started.monitor)
            self.record.cgroup.thaw()
        return self._started is not None

    async def wait(self) -> Exit:
        codes = [await process.wait() for process in self._watched]
        if not self._started or not self.record.launcher or self.record.launcher.boot != boot_id():
            return Exit(None)  # After a reboot Podman reports 0 for what was running.
        outcome = await self._podman.run("container", "inspect", "--format={{json .State}}", self._started.id)
        with suppress(msgspec.DecodeError):
            state = msgspec.json.decode(outcome.output.strip().rpartition("\n")[2], type=_State)
            if state.status in ("exited", "stopped") and state.exit_code >= 0:
                # Some releases of conmon write `oom` in the folder that they ran in, where Podman does not look.
                starved = state.oom_killed or (self.folder / "oom").exists() or self.record.cgroup.ran_out_of_memory()
                return Exit(state.exit_code, Reason.OUT_OF_MEMORY if starved and state.exit_code else None)
        # conmon was killed, or `--rm` took the record. Its own exit code is otherwise the container's.
        return Exit(codes[-1] if len(codes) > 1 else None)

    async def probe(self, command: Sequence[str]) -> bool:
        """Asks the OCI runtime directly: `podman exec` costs far more, and leaves a session behind if killed."""
        if not self._started or not (program := await self._runtime(self._started.id)):
            return False
        self._probes += 1
        pid_file = self.folder / f"probe{self._probes}"
        in_container = (program, "exec", f"--pid-file={pid_file}", self._started.id)
        words = tasks.expand(command, self._started.variables)
        child = spawn((*in_container, *words), script=f"{EXEC} </dev/null >/dev/null 2>&1", join=self.join_files)
        child.release()
        try:
            return await child.wait() == 0
        finally:
            await uninterrupted(self._end_probe(child, pid_file))

    async def _end_probe(self, child: Process, pid_file: Path) -> None:
        await poll_until(lambda: pid_file.exists() or not child.alive or self.tools.is_frozen(), _SETTLE_TIMEOUT_S)
        if leader := read_record(pid_file, int):
            kill_session(self.record.cgroup, leader)
        if not await poll_until(lambda: not child.alive or self.tools.is_frozen(), 1):
            child.signal(signal.SIGKILL)
        pid_file.unlink(missing_ok=True)

    def terminate(self) -> None:
        if self._started and (init := Process.find(self._started.init)):
            with closing(init):
                init.signal(signal.SIGTERM)
        self.record.cgroup.thaw()

    async def exited(self) -> None:
        for process in self._watched:
            await process.wait()

    def resources(self) -> list[str]:
        things = [f"cgroup {self.name}"] if self.record.cgroup.exists() else []
        return [f"folder {self.folder}", *things, *(f"process {pid}" for pid in sorted(self.record.cgroup.pids()))]

    async def destroy(self) -> None:
        self.record.cgroup.thaw()
        if not (self.folder / "started.json").exists():
            await self._halt()
        await uninterrupted(self._remove_from_podman())
        await self.record.cgroup.destroy()
        await self.record.footprint.destroy()
        await self.exited()
        if (self.folder / _VOLUMES).exists():
            await in_thread(lambda: volumes.unbind_below(self.folder))
        await remove_tree(self.folder)

    def close(self) -> None:
        for process in self._watched:
            process.close()

    async def _halt(self) -> None:
        """Let `podman run` finish unless it hangs. Killed half way, it leaves mounts and locks that nothing names."""
        launcher = self.record.launcher

        def settled() -> bool:
            return not launcher or (self.folder / "launched").exists() or Identity.of(launcher.pid) != launcher

        if not await poll_until(settled, _SETTLE_TIMEOUT_S):
            await self.record.cgroup.destroy()

    async def _remove_from_podman(self) -> None:
        removal = ("rm", "--force", "--ignore", "--volumes", "--time=0", self._id() or self.name)
        # If conmon has died, the first try notes that and fails.
        if (await self._podman.run(*removal)).code != 0 and (outcome := await self._podman.run(*removal)).code != 0:
            raise HostError(f"Could not remove the container. Podman says: {outcome.summary}")
        for secret in self.record.secrets:
            outcome = await self._podman.run("secret", "rm", secret)
            if outcome.code != 0 and "no such secret" not in outcome.output:
                raise HostError(f"Could not remove the container's secrets. Podman says: {outcome.summary}")

    async def _runtime(self, container_id: str) -> str:
        if not self._oci_runtime:
            outcome = await self._podman.run("container", "inspect", "--format={{.OCIRuntime}}", container_id)
            self._oci_runtime = outcome.output.strip().rpartition("\n")[2] if outcome.code == 0 else ""
        return self._oci_runtime

    def _id(self) -> str:
        with suppress(FileNotFoundError):
            return os.fsdecode((self.folder / "cidfile").read_bytes()).strip()
        return ""

    def _watch(self, identity: Identity | None) -> None:
        if process := Process.find(identity):
            self._watched.append(process)

    def save(self) -> None:
        write_record(self.folder / "record.json", self.record)
