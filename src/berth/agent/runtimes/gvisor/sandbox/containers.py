"""The containers in a sandbox: their ids, and how each exits.

A plain task is one container, whose exit ends the sandbox. A task with init programs or companions is a pod, whose
pause container outlives them all. So each container of a pod has an exit recorder, which a later agent finds again.
"""

import asyncio
from contextlib import suppress

from msgspec import Struct

from berth.agent.host import NotStarted
from berth.agent.linux.disk import read_record, write_record
from berth.agent.linux.groups import poll_until
from berth.agent.linux.processes import Identity, Process
from berth.agent.runtimes.base import Exit
from berth.agent.runtimes.common.programs import Role, combined_exit, programs_of, require_success
from berth.agent.runtimes.gvisor.bundle.spec import MAIN_KEY, key_of
from berth.agent.runtimes.gvisor.bundle.writer import container_folder
from berth.agent.runtimes.gvisor.sandbox.control import WIND_DOWN_TIMEOUT_S, Control, Kernel
from berth.model.api.status import Reason
from berth.model.attempts import Launch
from berth.model.timeouts import stretched
from berth.system.cancellation import race

_RECORDER_TIMEOUT_S = stretched(5)


class _Waited(Struct, rename="camel"):
    """What `runsc wait` prints."""

    exit_status: int


class SingleContainer:
    def __init__(self, control: Control, kernel: Kernel) -> None:
        self._control, self._kernel = control, kernel
        self.ids = {MAIN_KEY: control.name}
        self.recorders: dict[str, Process | None] = {}
        self.gofers: dict[str, Process | None] = {}

    def record_exits(self) -> None:
        """Otherwise only the agent that started the sandbox, and so is its parent, learns the exit code."""
        if not (exit_file := self._control.folder / "exit").exists():
            self.recorders[MAIN_KEY] = recorder = self._control.spawn_exit_recorder(self._control.name, exit_file)
            recorder.release()

    async def wait(self) -> None:
        """The task's exit code is the sentry's."""
        await self._kernel.died()

    async def all_exited(self) -> None:
        await self._kernel.died()
        await self._kernel.reap()

    async def late_exit_code(self) -> int | None:
        """For a sentry that was another process's to reap. The recorder is all that is left, and is on its way out."""
        await poll_until(lambda: not self._control.cgroup.pids(), _RECORDER_TIMEOUT_S)
        return waited.exit_status if (waited := read_record(self._control.folder / "exit", _Waited)) else None


class Pod:
    def __init__(self, control: Control, launch: Launch) -> None:
        self._control, self._folder, self._long_running = control, control.folder, launch.long_running
        self._programs = {key_of(program): program for program in programs_of(launch)}
        # As in bootstrap.sh. The key is first, since runsc refuses an id with which another begins.
        self.ids = {key: f"{key}.{control.name}" for key, its in self._programs.items() if its.role is not Role.INIT}
        self.recorders: dict[str, Process | None] = {}
        self.gofers: dict[str, Process | None] = {}

    @property
    def has_exits(self) -> bool:
        return any(self._code(key) is not None for key in self.ids)

    def explain_failure(self, exceeded: Reason | None) -> None:
        """Raise the reason why bootstrap.sh gave up, if it had got as far as one of the programs."""
        with suppress(FileNotFoundError, KeyError):
            key = (self._folder / "starting").read_text().strip()
            name = self._programs[key].name
            if not (container_folder(self._folder, key) / "exit").exists():
                which = f'The program "{name}"' if name else "The task"
                raise NotStarted(f"{which} could not be started.")
            require_success(name, Exit(self._code(key), exceeded))

    def record_exits(self) -> None:
        for key, container in self.ids.items():
            place = container_folder(self._folder, key)
            self.gofers[key] = self._control.gofer_of(container)
            self.recorders[key] = Process.find(read_record(place / "witness.json", Identity))
            if not self.recorders[key] and self._code(key) is None:
                self.recorders[key] = recorder = self._control.spawn_exit_recorder(container, place / "exit")
                write_record(place / "witness.json", Identity.of(recorder.pid))
                recorder.release()

    async def wait(self) -> int | None:
        """The task's exit code. None if a container was lost, after which the sandbox is of no use."""
        exits = [(self._programs[key].role, self._exit_of(key)) for key in self.ids]
        return (await combined_exit(exits, long_running=self._long_running)).code

    async def all_exited(self) -> None:
        for key in self.ids:
            await self._exit_of(key)

    async def _exit_of(self, key: str) -> Exit:
        if recorder := self.recorders.get(key):
            await race(*(each.wait() for each in (recorder, self.gofers[key]) if each))
            with suppress(TimeoutError):
                await asyncio.wait_for(recorder.wait(), WIND_DOWN_TIMEOUT_S)
        return Exit(self._code(key))

    def _code(self, key: str) -> int | None:
        waited = read_record(container_folder(self._folder, key) / "exit", _Waited)
        return waited.exit_status if waited else None
