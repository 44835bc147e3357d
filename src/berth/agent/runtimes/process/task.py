"""What the process runtime knows of one task: its record, its processes, and how each of them is invoked."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from berth.agent.host import HostError, TaskFault
from berth.agent.linux.cgroups import Cgroup, Limits
from berth.agent.linux.groups import Group, ProcessGroup
from berth.agent.linux.processes import Identity, Process
from berth.agent.linux.spawn import SYSTEM_PATH, missing_tools, preserving_environment
from berth.agent.runtimes.common import accounts, tasks
from berth.agent.runtimes.common.accounts import Account
from berth.agent.runtimes.common.cpu_assignment import Assignment
from berth.agent.runtimes.common.programs import Program, Role
from berth.agent.runtimes.process.guest import ProcessGuest
from berth.model.attempts import Launch
from berth.system.cancellation import in_thread

HELPERS = "berth"
"""In a pinned task's cgroup: the part for its supervisors and probes, beside a numbered one for each process."""


class Record(Struct, kw_only=True):
    port: int
    cgroup: Cgroup | None
    account: Account | None = None
    supervisors: list[Identity] = []
    guest: Identity | None = None

    @property
    def group(self) -> Group | None:
        leaders = [*self.supervisors, *filter(None, [self.guest])]
        return self.cgroup or (ProcessGroup(*leaders) if leaders else None)


class ProcessTask(Struct):
    launch: Launch
    record: Record
    work: Path
    programs: list[Program]
    supervisors: list[Process | None] = []
    """One for each program. None if it had gone when the task was adopted."""
    assignments: dict[int, Assignment] = {}
    """By the part of its pinning."""
    guest: ProcessGuest | None = None

    @property
    def watched(self) -> list[Process]:
        return list(filter(None, self.supervisors))

    @property
    def alive(self) -> bool:
        """A job's task goes on when some of its processes have finished."""
        supervisors = (self.supervisors[index] for index in self.past_init)
        return (all if self.launch.long_running else any)(each and each.alive for each in supervisors)

    @property
    def past_init(self) -> list[int]:
        """The indexes of the programs that have been started, and whose exits decide the task's."""
        return [index for index in range(len(self.supervisors)) if self.programs[index].role is not Role.INIT]

    @property
    def join_files(self) -> list[Path]:
        """For Berth's own processes."""
        if (cgroup := self.record.cgroup) is None:
            return []
        return cgroup.join_files_for(HELPERS) if self.launch.pinning else cgroup.join_files

    def pids(self) -> set[int]:
        """With a supervisor that has yet to join the cgroup, since the task inherits its affinity."""
        supervisors = {each.pid for each in self.watched if each.alive}
        return supervisors.union(self.record.group.pids() if self.record.group else ())

    def pids_of(self, part: int) -> set[int]:
        """Those on one part of its pinning, without their supervisors."""
        if self.record.cgroup:
            return self.record.cgroup.part(str(part)).pids()
        leaders = [each for each, its in zip(self.record.supervisors, self.programs, strict=False) if its.part == part]
        return ProcessGroup(*leaders).pids() - {leader.pid for leader in leaders}

    def helper_pids(self) -> set[int]:
        if self.record.cgroup:
            return self.record.cgroup.part(HELPERS).pids()
        return {each.pid for each in self.watched if each.alive}

    def make_cgroups(self) -> None:
        if (cgroup := self.record.cgroup) is None:
            return
        cgroup.create()
        cgroup.limit(tasks.limits_of(self.launch.task))
        if pinning := self.launch.pinning:
            cgroup.allow_parts()
            cgroup.part(HELPERS).create()
            for index, pin in enumerate(pinning.parts):
                cgroup.part(str(index)).create()
                cgroup.part(str(index)).limit(Limits(cpu_millis=pin.quota_millis))

    def folder(self, launch: Launch) -> Path:
        """Here and below, `launch` is the task's own launch or one of its programs'."""
        return self.work / (launch.task.working_folder or "")

    def environment(self, launch: Launch) -> dict[str, str]:
        port = {"PORT": str(self.record.port)}
        environment = {"PATH": tasks.host_path(), "HOME": str(self.work), **port, **launch.task.env}
        if launch.actor:
            environment[tasks.ACTOR_FILE_VARIABLE] = str(self.work.with_name("actor"))
        return environment | port if launch is self.launch else environment

    def check(self, program: Program) -> None:
        environment, folder = self.environment(program.launch), self.folder(program.launch)
        if program.launch.task.working_folder and not folder.is_dir():
            problem = f'"{program.launch.task.working_folder}" is not a folder on this node'
            raise TaskFault(f"{problem}. Create it, or write a relative path.")
        variables = tasks.expandable(environment, tasks.secret_names(program.launch))
        _check_program(tasks.expand(program.command[:1], variables), environment["PATH"], folder)

    def invocation(self, launch: Launch, command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        through = []
        if account := self.record.account:
            groups = f"--groups={','.join(map(str, account.groups))}" if account.groups else "--clear-groups"
            setpriv = shutil.which("setpriv", path=SYSTEM_PATH) or "setpriv"
            through = [setpriv, groups, f"--regid={account.gid}", f"--reuid={account.uid}", "--inh-caps=-all", "--"]
        environment = self.environment(launch)
        variables = tasks.expandable(environment, tasks.secret_names(launch))
        return preserving_environment(tasks.expand(command, variables), environment, through=through)


async def account_for(launch: Launch) -> Account | None:
    """None if the task is to run as the agent does."""
    if not (user := launch.task.user):
        return None
    account = await in_thread(lambda: accounts.on_host(user))
    if os.geteuid() != 0:
        if (account.uid, account.gid) == (os.geteuid(), os.getegid()):
            return None
        raise TaskFault(f'Only an agent that is root can run a task as "{user}". Run it as root, or leave out `user`.')
    if missing_tools(["setpriv"]):
        raise HostError(f'To run a task as "{user}", this node needs setpriv. Install util-linux.')
    return account


def _check_program(command: Sequence[str], search_path: str, work: Path) -> None:
    if not command:
        raise TaskFault("The task has no command. Give it one.")
    program = command[0]
    if "/" in program:
        if shutil.which(work / program):
            return
        problem = "is not executable" if os.path.lexists(work / program) else "does not exist"
    elif any(shutil.which(work / folder / program) for folder in search_path.split(":")):
        return
    else:
        problem = f"is not on the task's PATH ({search_path})"
    raise TaskFault(f'The program "{program}" {problem}. Check the task\'s command.')
