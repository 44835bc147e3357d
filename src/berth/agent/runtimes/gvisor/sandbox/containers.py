"""The containers of a sandbox that has several: learning how each exits, and telling them all to stop.

The keeper starts them. The sandbox outlives them all, so each has a witness, which a later agent finds again.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from berth.agent.linux.cgroups import Cgroup
from berth.agent.linux.disk import read_record, write_record
from berth.agent.linux.processes import Identity, Process, first_exit
from berth.agent.runtimes.base import Exit, NotStarted
from berth.agent.runtimes.common.members import Role, members_of, require_success, shared_fate
from berth.agent.runtimes.gvisor.releases.runsc import Runsc
from berth.agent.runtimes.gvisor.rootfs.bundle import key_of, member_folder
from berth.agent.runtimes.gvisor.sandbox.control import Control
from berth.agent.runtimes.gvisor.sandbox.records import process_in, state_of, waited_code
from berth.model.api.status import Reason
from berth.model.attempts import Launch
from berth.model.timeouts import stretched

WIND_DOWN_TIMEOUT_S = stretched(2)


@dataclass
class _Container:
    key: str
    role: Role
    witness: Process | None = None
    file_server: Process | None = None


def container_id(key: str, sandbox: str) -> str:
    """As in keeper.sh. The key is first, since runsc refuses an id with which another begins."""
    return f"{key}.{sandbox}"


class Crew:
    def __init__(self, sandbox: str, launch: Launch, control: Control, cgroup: Cgroup) -> None:
        self._sandbox, self._control, self._cgroup = sandbox, control, cgroup
        self._folder = control.folder
        self._lasting = launch.lasting
        self._members = {key_of(member): member for member in members_of(launch)}
        self._containers = [
            _Container(key, its.role) for key, its in self._members.items() if its.role is not Role.INIT
        ]

    @property
    def ids(self) -> list[str]:
        return list(self.ids_by_key.values())

    @property
    def ids_by_key(self) -> dict[str, str]:
        return {each.key: container_id(each.key, self._sandbox) for each in self._containers}

    @property
    def processes(self) -> list[Process]:
        return [process for each in self._containers for process in (each.witness, each.file_server) if process]

    @property
    def has_exits(self) -> bool:
        return any(self._code(each.key) is not None for each in self._containers)

    def explain_failure(self, exceeded: Reason | None) -> None:
        """Raise the reason why the keeper gave up, if it had got as far as a member."""
        with suppress(FileNotFoundError, KeyError):
            key = (self._folder / "starting").read_text().strip()
            member = self._members[key]
            if (member_folder(self._folder, key) / "exit").exists():
                require_success(member.name, Exit(self._code(key), exceeded))
            else:
                which = f'The program "{member.name}"' if member.name else "The task"
                raise NotStarted(f"{which} could not be started.")

    def post_witnesses(self, runsc: Runsc) -> None:
        for each, its_id in zip(self._containers, self.ids, strict=True):
            place = member_folder(self._folder, each.key)
            each.file_server = process_in(self._cgroup, state_of(self._folder, its_id).gofer_pid)
            if earlier := read_record(place / "witness.json", Identity):
                each.witness = Process.find(earlier)
            if not each.witness and self._code(each.key) is None:
                each.witness = witness = self._control.witness(runsc, its_id, place / "exit")
                write_record(place / "witness.json", Identity.of(witness.pid))
                witness.release()

    async def wait(self) -> int | None:
        """The task's exit code. None if a container was lost, and with it the sandbox's worth."""
        exits = [(each.role, self._exit_of(each)) for each in self._containers]
        return (await shared_fate(exits, lasting=self._lasting)).code

    async def terminate(self, runsc: Runsc) -> None:
        """Returns when all have exited."""
        await asyncio.gather(*(self._control.run(runsc, "kill", its_id, "TERM") for its_id in self.ids))
        for each in self._containers:
            await self._exit_of(each)

    async def _exit_of(self, container: _Container) -> Exit:
        if witness := container.witness:
            await first_exit(witness, *filter(None, [container.file_server]))
            with suppress(TimeoutError):
                await asyncio.wait_for(witness.wait(), WIND_DOWN_TIMEOUT_S)
        return Exit(self._code(container.key))

    def _code(self, key: str) -> int | None:
        return waited_code(member_folder(self._folder, key) / "exit")
