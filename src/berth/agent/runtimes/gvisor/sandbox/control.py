"""runsc's commands about one sandbox, which run in its folder and its cgroup."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from berth.agent.linux.spawn import Child, Outcome, run, spawn
from berth.agent.runtimes.gvisor.releases.runsc import Runsc
from berth.model.timeouts import stretched
from berth.system.cancellation import to_the_end

_ABANDON_TIMEOUT_S = stretched(3)
_INTO_FILE = 'exec </dev/null >"$1" 2>/dev/null; shift; exec "$@"'


class Control:
    def __init__(self, folder: Path, cgroup_doors: Sequence[Path]) -> None:
        self.folder = folder
        self.doors = cgroup_doors

    async def run(self, runsc: Runsc, *arguments: str) -> Outcome:
        return await run(*runsc.command, *arguments, folder=self.folder, join=self.doors)

    async def see_through(self, runsc: Runsc, *arguments: str) -> Outcome:
        running = asyncio.create_task(self.run(runsc, *arguments))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            # Killing runsc would not stop the sandbox, which would go on to pause, or to reset the connections
            # that come next. So unless it hangs, it is left to finish.
            with suppress(TimeoutError, OSError):
                await to_the_end(asyncio.wait_for(running, _ABANDON_TIMEOUT_S))
            raise

    def witness(self, runsc: Runsc, container: str, exit_file: Path) -> Child:
        """A process, yet to be released, that outlives the agent to write down how a container exits."""
        command: tuple[str | Path, ...] = (exit_file, *runsc.command, "wait", container)
        return spawn(command, script=_INTO_FILE, folder=self.folder, join=self.doors)
