"""Starts, adopts and removes tasks that are plain processes.

Each attempt has a folder, `process/<attempt>/`, which holds its record, its exit code and, unless the task
is another user's, its working folder. Its init programs and companions are further processes in the same cgroup
and working folder.
"""

import asyncio
import os
import signal
import socket
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from berth.agent.host import HostError, NodeHome, TaskFault, host_action
from berth.agent.linux.cgroup_tree import CgroupTree
from berth.agent.linux.cgroups import Cgroup
from berth.agent.linux.disk import names_in, read_record, remove_if_bare, remove_tree, write_record
from berth.agent.linux.groups import Group, ProcessGroup
from berth.agent.linux.processes import Identity, Process
from berth.agent.linux.spawn import EXEC, Child, run, spawn
from berth.agent.runtimes.base import Exit, Runtime, Written
from berth.agent.runtimes.common import guests, reservations, tasks
from berth.agent.runtimes.common.cpu_assignment import UNPINNED, Assignment, CpuAssigner
from berth.agent.runtimes.common.ports import Ports, require_unused
from berth.agent.runtimes.common.programs import Role, combined_exit, programs_of, require_success
from berth.agent.runtimes.common.volumes import unbind_below
from berth.agent.runtimes.process import volumes, workspace
from berth.agent.runtimes.process.guest import ProcessGuest, terminate
from berth.agent.runtimes.process.supervisor import let_run, signal_group, spawn_supervisor
from berth.agent.runtimes.process.task import HELPERS, ProcessTask, Record, account_for
from berth.agent.volumes.disks import Disks
from berth.model.api.status import Reason
from berth.model.attempts import Address, Launch, Snapshot
from berth.model.runtimes import RuntimeName
from berth.net.addresses import LOOPBACK
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread, uninterrupted

_HAS_MOUNTS = "has-mounts"


class ProcessRuntime(Runtime):
    noun = "task"

    def __init__(
        self, home: NodeHome, cgroups: CgroupTree | None, ports: Ports, assigner: CpuAssigner, disks: Disks
    ) -> None:
        self._home, self._disks = home, disks
        self._folder = home.folder.absolute() / RuntimeName.PROCESS
        self._snapshots = SnapshotFolder(home.snapshots.absolute())
        self._cgroups = cgroups
        self._prefix = f"berth-{home.installation}-process-"
        self._tasks: dict[str, ProcessTask] = {}
        self._ports = ports
        self._assigner = assigner

    async def start(self, launch: Launch) -> Address:
        with host_action("start the task"):
            account = await account_for(launch)
            await require_unused(launch, port := self._port_for(launch))
            name, namespace = self._prefix + launch.attempt, launch.workload.namespace
            cgroup = self._cgroups.place(name, namespace) if self._cgroups else None
            record = Record(port=port, cgroup=cgroup, account=account)
            task = self._track(launch, record)
            await self._make_folders(launch, task)
            if disks := await self._disks.provide(launch):
                (self._folder / launch.attempt / _HAS_MOUNTS).touch()
                await in_thread(lambda: volumes.mount_all(task, disks))
            for index, program in enumerate(task.programs):
                await self._spawn(task, index)
                if program.role is Role.INIT:
                    await self._await_init(task, index)
            self._assigner.resync(launch.attempt, if_moved=True)
            (self._folder / launch.attempt / "started").touch()
        return Address(LOOPBACK, record.port)

    async def _make_folders(self, launch: Launch, task: ProcessTask) -> None:
        account, log = task.record.account, self._home.log(launch.attempt)
        for private in (self._home.logs, self._folder, self._folder / launch.attempt):
            private.mkdir(mode=0o700, parents=True, exist_ok=True)
        if account:
            workspace.make_user_folder(task.work.parent)
        task.work.mkdir(mode=0o700)
        if launch.actor:
            tasks.write_task_file(task.work.with_name("actor"), launch.actor.name)
            tasks.write_task_file(alarms := task.work.with_name(tasks.ALARMS_FILE), launch.alarm_url, private=True)
            if account:
                os.chown(alarms, account.uid, account.gid)
        if launch.actor and launch.actor.restore:
            await workspace.unpack(self._snapshots, launch.actor.restore, task.work)
        else:
            workspace.populate(task.work, [program.launch for program in task.programs])
        if account:
            await in_thread(lambda: workspace.chown_tree(task.work, account))
            log.touch(0o600)
            os.chown(log, account.uid, account.gid)  # Or it could not open /dev/stderr.

    async def _spawn(self, task: ProcessTask, index: int) -> None:
        launch, record, cgroup = task.launch, task.record, task.record.cgroup
        program, pinning = task.programs[index], launch.pinning
        task.check(program)
        with tasks.passing_arguments():
            supervisor = spawn_supervisor(
                *task.invocation(program.launch, program.command),
                work=task.folder(program.launch),
                log=self._home.log(launch.attempt),
                exit_file=self._exit_file(launch.attempt, index),
                join=task.join_files,
                pinned_join=(cgroup.part(str(program.part)).join_files if cgroup else []) if pinning else None,
            )
        task.supervisors.append(supervisor)
        try:
            record.supervisors.extend(filter(None, [Identity.of(supervisor.pid)]))
            write_record(self._folder / launch.attempt / "record.json", record)
            if index == 0:
                task.make_cgroups()
            self._set_oom_score(launch, supervisor)
            assignment = self._assign_cpus(task, program.part)
        except BaseException:
            supervisor.close_pipes()
            raise
        if await let_run(supervisor, partial(self._assigner.enforce, assignment) if pinning else None):
            return
        if cgroup and cgroup.ran_out_of_memory():
            raise TaskFault("The task's memory limit is too small to start it in.")
        raise HostError(f"Could not start the task: {(await supervisor.outcome()).summary}")

    def _set_oom_score(self, launch: Launch, child: Child) -> None:
        if self._cgroups:
            reservations.set_oom_score(child.pid, reservations.oom_score(launch.task, self._cgroups.offered_bytes))

    async def _await_init(self, task: ProcessTask, index: int) -> None:
        """Wait for an init program. What it leaves in its process group ends with it, as it would in a container."""
        try:
            ended = await self._exit_of(task, index)
        finally:
            await uninterrupted(ProcessGroup(*task.record.supervisors[index:]).destroy())
        require_success(task.programs[index].name, ended)

    def _assign_cpus(self, task: ProcessTask, part: int) -> Assignment:
        """The programs that run on one part of the task's CPUs share one assignment."""
        attempt, pinning, cgroup = task.launch.attempt, task.launch.pinning, task.record.cgroup
        if pinning is None:
            if not task.assignments:
                task.assignments[0] = self._assigner.assign(attempt, attempt, UNPINNED, task.pids, cgroup)
            return task.assignments[0]
        if not task.assignments:
            self._assigner.assign(attempt, None, UNPINNED, task.helper_pids, cgroup and cgroup.part(HELPERS))
        if part not in task.assignments:
            pids, own = partial(task.pids_of, part), cgroup and cgroup.part(str(part))
            task.assignments[part] = self._assigner.assign(attempt, attempt, pinning.parts[part], pids, own)
        return task.assignments[part]

    async def adopt(self, launch: Launch) -> Address | None:
        folder = self._folder / launch.attempt
        record = read_record(folder / "record.json", Record)
        if not record or not record.supervisors or not (folder / "started").exists():
            return None
        with host_action("adopt the task"):
            task = self._track(launch, record)
            task.supervisors = list(map(Process.find, record.supervisors))
            for program in task.programs:
                self._assign_cpus(task, program.part)
            self._assigner.resync(launch.attempt)
        self.thaw(launch.attempt)
        return Address(LOOPBACK, record.port)

    async def wait(self, attempt: str) -> Exit:
        if not (task := self._tasks.get(attempt)) or not task.supervisors:
            return Exit(None)
        exits = [(task.programs[index].role, self._exit_of(task, index)) for index in task.past_init]
        return await combined_exit(exits, long_running=task.launch.long_running)

    async def _exit_of(self, task: ProcessTask, index: int) -> Exit:
        seen = await supervisor.wait() if (supervisor := task.supervisors[index]) else None
        recorded = read_record(self._exit_file(task.launch.attempt, index), int)
        code, group = seen if recorded is None else recorded, task.record.group
        return Exit(code, Reason.OUT_OF_MEMORY if code != 0 and group and group.ran_out_of_memory() else None)

    async def probe(self, attempt: str, command: Sequence[str]) -> bool:
        if not (task := self._tasks.get(attempt)):
            return False
        command, environment = task.invocation(task.launch, command)
        folder = task.folder(task.launch)
        with host_action("run the probe"):
            outcome = await run(*command, folder=folder, environment=environment, join=task.join_files, sweep=True)
        return outcome.code == 0

    async def call_guest(self, attempt: str) -> socket.socket:
        if not ((task := self._tasks.get(attempt)) and task.guest and task.supervisors and task.alive):
            raise HostError("The actor has stopped.")
        return await task.guest.call()

    def _spawn_guest(self, task: ProcessTask, words: Sequence[str]) -> Child:
        command, environment = task.invocation(task.launch, words)
        child = spawn(command, script=f"{EXEC} </dev/null", environment=environment, join=task.join_files)
        try:
            task.record.guest = Identity.of(child.pid)
            self._set_oom_score(task.launch, child)
            write_record(self._folder / task.launch.attempt / "record.json", task.record)
        except BaseException:
            child.close_pipes()
            raise
        return child

    async def checkpoint(self, attempt: str, snapshot: str) -> Snapshot:
        task = self._to_be_saved(attempt)
        async with task.guest.starts_blocked() if task.guest else nullcontext():
            return await workspace.save(self._snapshots, task, snapshot, None)

    async def save(self, attempt: str, snapshot: str, written: Written) -> Snapshot:
        task = self._to_be_saved(attempt)
        async with guests.starts_held(task.guest, written) as release:
            return await workspace.save(self._snapshots, task, snapshot, release)

    def _to_be_saved(self, attempt: str) -> ProcessTask:
        if not ((task := self._tasks.get(attempt)) and task.record.group and task.alive):
            raise HostError(workspace.EXITED)
        return task

    def snapshot_contents(self, attempt: str) -> Path | None:
        return task.work if (task := self._tasks.get(attempt)) else None

    async def _terminate(self, attempt: str) -> None:
        supervisors = task.watched if (task := self._tasks.get(attempt)) else []
        for supervisor in supervisors:
            signal_group(supervisor, signal.SIGTERM)
        self.thaw(attempt)
        for supervisor in supervisors:
            await supervisor.wait()

    async def destroy(self, attempt: str) -> None:
        folder, task = self._folder / attempt, self._tasks.get(attempt)
        record = task.record if task else read_record(folder / "record.json", Record)
        with host_action("remove the task"):
            self._assigner.release(attempt)
            if task and task.guest:
                await task.guest.close()
            if record and not record.cgroup:
                await terminate(record.guest)
            for supervisor in task.watched if task else ():
                signal_group(supervisor, signal.SIGKILL)
            cgroup = record.cgroup if record else self._cgroups and self._cgroups.locate(self._prefix + attempt)
            if group := record.group if record else cgroup:
                await group.destroy()
            if cgroup and self._cgroups:
                self._cgroups.release(self._prefix + attempt, cgroup)
            for supervisor in task.watched if task else ():
                await supervisor.wait()
            user_folder = self._user_folder(attempt)
            if (folder / _HAS_MOUNTS).exists():
                await in_thread(lambda: unbind_below(user_folder if user_folder.exists() else folder))
            if os.path.lexists(user_folder):
                await remove_tree(user_folder)
            if not remove_if_bare(folder, "work"):
                await remove_tree(folder)
        self._tasks.pop(attempt, None)
        if record:
            self._ports.held.discard(record.port)

    async def recover(self) -> set[str]:
        attempts = names_in(self._folder)
        for stray in self._cgroup_names() - attempts:
            await self.destroy(stray)
        for attempt in attempts:
            if record := read_record(self._folder / attempt / "record.json", Record):
                self._ports.held.add(record.port)
        return attempts

    async def inventory(self) -> dict[str, list[str]]:
        held = {attempt: [f"folder {self._folder / attempt}"] for attempt in names_in(self._folder)}
        strays = self._cgroup_names() - held.keys()
        for attempt, things in held.items():
            await asyncio.sleep(0)  # There may be thousands.
            record = read_record(self._folder / attempt / "record.json", Record)
            if record and record.cgroup and record.cgroup.exists():
                things.append(f"cgroup {self._prefix}{attempt}")
            if record and record.account:
                things.append(f"folder {self._user_folder(attempt)}")
            if record and record.group:
                things += [f"process {pid}" for pid in sorted(record.group.pids())]
        held = {attempt: things for attempt, things in held.items() if (self._folder / attempt).exists()}
        if strays:
            held[""] = [f"cgroup {self._prefix}{stray}" for stray in sorted(strays)]
        return held

    async def close(self) -> None:
        for task in self._tasks.values():
            if task.guest:
                await task.guest.close()
            for supervisor in task.watched:
                supervisor.close()
        self._tasks.clear()

    def _track(self, launch: Launch, record: Record) -> ProcessTask:
        work = (self._user_folder(launch.attempt) if record.account else self._folder / launch.attempt) / "work"
        self._ports.held.add(record.port)
        task = self._tasks[launch.attempt] = ProcessTask(launch, record, work, programs_of(launch))
        if launch.actor:
            hold = partial(self._spawn_guest, task)
            task.guest = ProcessGuest(work, task.environment(launch), record.account, hold, record.guest)
        return task

    def _port_for(self, launch: Launch) -> int:
        # The actors of one template share the host's ports, so they cannot all have the one that it names.
        return (None if launch.actor else tasks.chosen_port(launch.task)) or self._ports.find_free()

    def _exit_file(self, attempt: str, index: int) -> Path:
        return self._folder / attempt / f"exit{index or ''}"

    def _user_folder(self, attempt: str) -> Path:
        return workspace.USER_FOLDERS / f"{self._prefix}{attempt}"

    def _processes(self, attempt: str) -> Group | None:
        return task.record.group if (task := self._tasks.get(attempt)) else None

    def cgroup_of(self, attempt: str) -> Cgroup | None:
        return task.record.cgroup if (task := self._tasks.get(attempt)) else None

    def _cgroup_names(self) -> set[str]:
        return self._cgroups.names(self._prefix) if self._cgroups else set()
