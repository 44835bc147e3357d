"""The handles on one sandbox: runsc's commands, which run in its folder and its cgroup, and gVisor's processes."""

import asyncio
import os
import re
import signal
from collections.abc import Coroutine, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from berth.agent.host import HostError
from berth.agent.linux.cgroups import Cgroup
from berth.agent.linux.disk import read_record
from berth.agent.linux.groups import identity_in, poll_until
from berth.agent.linux.processes import Identity, Process
from berth.agent.linux.spawn import EXEC, Child, Outcome, run, spawn
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.gvisor.bundle.spec import TASK_CONFIG
from berth.agent.runtimes.gvisor.images.store import RuntimeConfig
from berth.agent.runtimes.gvisor.releases.runsc import Releases, Runsc
from berth.model.timeouts import stretched
from berth.system.cancellation import race, uninterrupted

WIND_DOWN_TIMEOUT_S = stretched(2)
_ABANDON_TIMEOUT_S = stretched(3)
_MAX_OUTPUT_BYTES = 4096
_INTO_FILE = 'exec </dev/null >"$1" 2>/dev/null; shift; exec "$@"'


T = TypeVar("T")


async def to_completion(request: Coroutine[Any, Any, T]) -> T:
    """Giving a request up would not stop the sandbox, which would go on to pause, or to reset the connections that
    come next. So unless it hangs, it is left to finish."""
    running = asyncio.create_task(request)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with suppress(TimeoutError, OSError, HostError):
            await uninterrupted(asyncio.wait_for(running, _ABANDON_TIMEOUT_S))
        raise


class ContainerState(Struct, rename="camel"):
    gofer_pid: int = 0
    status: str = ""


class Control(Struct):
    name: str
    folder: Path
    cgroup: Cgroup
    join_files: Sequence[Path]
    releases: Releases
    version: str
    _executions: int = 0

    @property
    def runsc(self) -> Runsc:
        if runsc := self.releases.matching(self.version):
            return runsc
        raise HostError(f"The sandbox needs runsc {self.version}, which is no longer installed.")

    def state_of(self, container: str) -> ContainerState:
        # A pattern with the name in it would be compiled and cached anew for every sandbox.
        paths = (path for path in (self.folder / "state").glob("*.state") if path.name.startswith(container))
        return next(filter(None, (read_record(path, ContainerState) for path in paths)), ContainerState())

    def gofer_of(self, container: str) -> Process | None:
        return Process.find(identity_in(self.cgroup, self.state_of(container).gofer_pid))

    def config(self) -> RuntimeConfig | None:
        return read_record(self._config_file, RuntimeConfig)

    @property
    def _config_file(self) -> Path:
        """A sandbox that release 0.1.0 started has only the second."""
        return file if (file := self.folder / TASK_CONFIG).exists() else self.folder / "config.json"

    async def run(self, *arguments: str) -> Outcome:
        return await run(*self.runsc.command, *arguments, folder=self.folder, join=self.join_files)

    async def run_to_completion(self, *arguments: str) -> Outcome:
        return await to_completion(self.run(*arguments))

    def spawn_exit_recorder(self, container: str, exit_file: Path) -> Child:
        """A `runsc wait`, yet to be released, that outlives the agent to write down how a container exits."""
        command: tuple[str | Path, ...] = (exit_file, *self.runsc.command, "wait", container)
        return spawn(command, script=_INTO_FILE, folder=self.folder, join=self.join_files)

    async def execute(self, container: str, command: Sequence[str], secrets: Set[str] = frozenset()) -> Outcome:
        """`runsc exec` as the task's user. A cancellation kills the command and its children."""
        if config := self.config():
            command = tasks.expand(command, tasks.expandable(config.process.environment, secrets))
        with self._execution(container, {"args": command}) as (child, pid_file):
            try:
                return await child.outcome()
            except asyncio.CancelledError:
                with suppress(OSError, HostError):  # Either would take the place of the cancellation.
                    killing = self._kill_tree(container, child, pid_file)
                    await uninterrupted(asyncio.wait_for(killing, _ABANDON_TIMEOUT_S))
                child.signal(signal.SIGKILL)
                raise

    async def execute_to_its_end(self, container: str, process: Mapping[str, object]) -> Outcome:
        """A program of Berth's own, in the words of `config.json`. It runs on after a cancellation."""
        with self._execution(container, process) as (child, _):
            outcome = await to_completion(child.outcome())
        with (self.folder / "probe").open("rb") as output:
            return replace(outcome, output=output.read(_MAX_OUTPUT_BYTES).decode(errors="replace"))

    @contextmanager
    def _execution(self, container: str, process: Mapping[str, object]) -> Iterator[tuple[Child, Path]]:
        """Left to itself, runsc would run it as root, with all that the container's prelude was allowed."""
        self._executions += 1
        pid_file, process_file = (self.folder / f"probe{self._executions}.{suffix}" for suffix in ("pid", "json"))
        pid_file.unlink(missing_ok=True)
        options = (f"--internal-pid-file={pid_file.name}", f"--process={process_file.name}")
        try:
            process_file.touch(0o600)
            own = msgspec.json.decode(self._config_file.read_bytes())["process"]
            process_file.write_bytes(msgspec.json.encode({**own, **process}))
            words = (*self.runsc.command, "exec", *options, container)
            child = spawn(words, script=f"{EXEC} >probe 2>&1 <probe", folder=self.folder, join=self.join_files)
            child.release()
            yield child, pid_file
        finally:
            pid_file.unlink(missing_ok=True)
            process_file.unlink(missing_ok=True)

    async def _kill_tree(self, container: str, child: Child, pid_file: Path) -> None:
        """Killing `runsc exec` would leave the command running inside, and its children too."""
        if self.cgroup.is_frozen():
            return
        await poll_until(lambda: bool(read_record(pid_file, int)) or not child.alive, _ABANDON_TIMEOUT_S)
        if not (child.alive and (leader := read_record(pid_file, int))):
            return
        table = (await self.run("ps", container)).output
        parents = {int(pid): int(parent) for pid, parent in re.findall(r"^\d+ +(\d+) +(\d+) ", table, re.MULTILINE)}
        victims = [leader]
        for pid in victims:
            victims += [each for each, parent in parents.items() if parent == pid]
            await self.run("kill", f"--pid={pid}", container, "KILL")


class OpenFile(NamedTuple):
    path: str
    status: os.stat_result
    descriptor: Path
    """In /proc, where it can be read even if it has been deleted."""


class Kernel:
    """gVisor's two processes: the sentry, which is the kernel, and the gofer, which serves it the host's files."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self.sentry: Process | None = None
        self.gofer: Process | None = None

    @property
    def pid(self) -> int | None:
        """The sentry's, while both are alive. Neither is of any use without the other."""
        return self.sentry.pid if self.sentry and self.sentry.alive and self.gofer and self.gofer.alive else None

    def find(self, sentry: Identity | None) -> None:
        self.sentry, self.gofer = Process.find(sentry), self._control.gofer_of(self._control.name)

    def kill(self) -> None:
        if self.sentry:
            self.sentry.signal(signal.SIGKILL)

    async def died(self) -> None:
        if self.sentry and self.gofer:
            await race(self.sentry.wait(), self.gofer.wait())

    async def reap(self) -> int | None:
        """The sentry's exit code. The gofer goes first when a task ends by itself, so the sentry is given a moment."""
        if not self.sentry:
            return None
        with suppress(TimeoutError):
            return await asyncio.wait_for(self.sentry.wait(), WIND_DOWN_TIMEOUT_S)
        self.kill()
        with suppress(OSError):
            self._control.cgroup.thaw()  # Under cgroup v1 a frozen process cannot die.
        return await self.sentry.wait()

    def open_files(self) -> list[OpenFile]:
        """The host's files that the sentry has open. Several containers may each have one at a path."""
        files = []
        for descriptor in Path(f"/proc/{self.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                path = str(descriptor.readlink()).removesuffix(" (deleted)").removesuffix("//deleted")
                files.append(OpenFile(path, descriptor.stat(), descriptor))
        return files
