"""Commands run in a sandbox by `runsc exec`, and killed with their children if they are given up on."""

import asyncio
import re
import signal
from collections.abc import Sequence, Set
from contextlib import suppress
from pathlib import Path

from berth.agent.linux.cgroups import Cgroup
from berth.agent.linux.disk import read_record
from berth.agent.linux.groups import soon
from berth.agent.linux.spawn import BECOME, Child, Outcome, spawn
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.gvisor.releases.runsc import Runsc
from berth.agent.runtimes.gvisor.rootfs.images import RuntimeConfig
from berth.agent.runtimes.gvisor.sandbox.control import Control
from berth.model.timeouts import stretched
from berth.system.cancellation import to_the_end

_ABANDON_TIMEOUT_S = stretched(3)


class Probes:
    def __init__(self, name: str, control: Control, cgroup: Cgroup) -> None:
        self._name, self._control, self._cgroup = name, control, cgroup
        self._folder = control.folder
        self._count = 0

    async def execute(self, runsc: Runsc, command: Sequence[str], secrets: Set[str]) -> Outcome:
        self._count += 1
        pid_file = self._folder / f"probe{self._count}.pid"
        pid_file.unlink(missing_ok=True)
        options = [f"--internal-pid-file={pid_file.name}"]
        if config := read_record(self._folder / "config.json", RuntimeConfig):
            user = config.process.user  # Left to itself, runsc would make it root.
            options += [f"--user={user.uid}:{user.gid}", *(f"--additional-gids={gid}" for gid in user.additional_gids)]
            command = tasks.expand(command, tasks.expandable(config.process.environment, secrets))
        child = spawn(
            (*runsc.command, "exec", *options, self._name, *command),
            script=f"{BECOME} >probe 2>&1 <probe",
            folder=self._folder,
            join=self._control.doors,
        )
        child.release()
        try:
            return await child.outcome()
        except asyncio.CancelledError:
            with suppress(TimeoutError):
                await to_the_end(asyncio.wait_for(self._kill(runsc, child, pid_file), _ABANDON_TIMEOUT_S))
            child.signal(signal.SIGKILL)
            raise
        finally:
            pid_file.unlink(missing_ok=True)

    async def _kill(self, runsc: Runsc, child: Child, pid_file: Path) -> None:
        """To kill `runsc exec` would leave the command running inside, and so would leave its children."""
        if self._cgroup.is_frozen():
            return
        await soon(lambda: bool(read_record(pid_file, int)) or not child.alive, _ABANDON_TIMEOUT_S)
        if not (child.alive and (leader := read_record(pid_file, int))):
            return
        table = (await self._control.run(runsc, "ps", self._name)).output
        parents = {int(pid): int(parent) for pid, parent in re.findall(r"^\d+ +(\d+) +(\d+) ", table, re.MULTILINE)}
        doomed = [leader]
        for pid in doomed:
            doomed += [each for each, parent in parents.items() if parent == pid]
            await self._control.run(runsc, "kill", f"--pid={pid}", self._name, "KILL")
