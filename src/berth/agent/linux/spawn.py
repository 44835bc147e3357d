"""Starting programs, without forking the agent.

`posix_spawn` cannot change folder or join a cgroup, so a shell does that and then becomes the program. The
shell first waits for a line from the agent, which can thus record the pid before anything runs: if the agent
dies instead, the shell reads the end of the pipe and exits. Scripts are constant; all else is an argument.
"""

import asyncio
import operator
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from berth.agent.host import HostError
from berth.agent.linux.processes import Process, is_alive, mark
from berth.system.cancellation import uninterrupted

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TOOL_ENVIRONMENT = {"PATH": SYSTEM_PATH, "LC_ALL": "C"}
MAX_OUTPUT_BYTES = 1 << 16

# The scripts use no variables of their own, which could overwrite those of the task.
_PROLOGUE = """\
read -r _ && cd "$1" || exit 125; shift; unset OLDPWD
while [ "$1" != -- ]; do echo 0 >"$1" || exit 125; shift; done; shift
"""
EXEC = 'exec "$@"'
OWN_MOUNTS = ("unshare", "--mount", "--propagation=slave")
"""A prefix for a program that mounts. A new namespace alone is not enough: under systemd its mounts are shared."""

_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_FIRST_FILE = 3
SHELL_ALTERS = re.compile(r"\w+[.-][\w.-]*|IFS|LINENO|OLDPWD|OPTIND|PPID|PWD|_")


class Outcome(Struct, frozen=True):
    code: int | None
    output: str
    """The end of what it wrote to stdout and stderr."""

    @property
    def summary(self) -> str:
        """The end of its output, on one line, for a message."""
        return " ".join(self.output.split())[-1000:] or f"exit status {self.code}"

    def require(self, otherwise: str) -> None:
        """Unless it succeeded, raise a `HostError` of these words and its output."""
        if self.code != 0:
            raise HostError(f"{otherwise} {self.summary}")


class Child(Process):
    """A spawned shell, held until `release`, with a pipe to its stdin and one from its stdout and stderr."""

    def __init__(self, pid: int, stdin: int, stdout: int) -> None:
        super().__init__(pid)
        self._pipes: tuple[int, int] | None = (stdin, stdout)
        self._output = b""
        self._output_changed = asyncio.Event()
        os.set_blocking(stdout, False)
        self._loop.add_reader(stdout, self._read_output)

    def release(self) -> None:
        self.send_line("")

    def send_line(self, line: str) -> None:
        if self._pipes:
            with suppress(BrokenPipeError):
                os.write(self._pipes[0], f"{line}\n".encode())

    async def expect(self, word: str) -> bool:
        """Wait until it has written this word on a line. False if it exits first."""
        line = f"{word}\n".encode()
        while line not in self._output and self._pipes:
            self._output_changed.clear()
            await self._output_changed.wait()
        _, found, rest = self._output.partition(line)
        if found:
            self._output = rest
        return bool(found)

    async def outcome(self) -> Outcome:
        return Outcome(await self.wait(), self._output.decode(errors="replace"))

    def close_pipes(self) -> None:
        self._read_output()
        if self._pipes:
            self._loop.remove_reader(self._pipes[1])
            for pipe in self._pipes:
                os.close(pipe)
            self._pipes = None
            self._output_changed.set()

    def close(self) -> None:
        self.close_pipes()
        super().close()

    def _read_output(self) -> None:
        if not self._pipes:
            return
        with suppress(BlockingIOError):
            if chunk := os.read(self._pipes[1], MAX_OUTPUT_BYTES):
                self._output = (self._output + chunk)[-MAX_OUTPUT_BYTES:]
                self._output_changed.set()
            else:
                self._loop.remove_reader(self._pipes[1])


def spawn(
    arguments: Sequence[str | Path],
    *,
    script: str = EXEC,
    folder: Path = Path("/"),
    environment: Mapping[str, str] = TOOL_ENVIRONMENT,
    join: Sequence[Path] = (),
    append_to: Sequence[Path] = (),
    lend: int | None = None,
    through: Callable[[Callable[[], int]], int] = operator.call,
) -> Child:
    """Start `script` in its own session, in the cgroups of `join`, with `lend` as 3 or `append_to` open from 3 up."""
    with ExitStack() as childs_ends, ExitStack() as our_ends:
        stdin, to_child = os.pipe()
        childs_ends.callback(os.close, stdin)
        our_ends.callback(os.close, to_child)
        from_child, stdout = os.pipe()
        childs_ends.callback(os.close, stdout)
        our_ends.callback(os.close, from_child)
        actions: list[tuple[object, ...]] = [
            (os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate((stdin, stdout, stdout))
        ]
        if lend is not None:
            actions.append((os.POSIX_SPAWN_DUP2, lend, _FIRST_FILE))
        for target, path in enumerate(append_to, _FIRST_FILE):
            actions.append((os.POSIX_SPAWN_OPEN, target, path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600))
        words = ("-c", _PROLOGUE + script, "berth", folder, *join, "--", *arguments)
        pid = through(partial(_start_shell, words, environment, actions))
        mark(pid)
        child = Child(pid, to_child, from_child)
        our_ends.pop_all()
    return child


def _start_shell(words: Sequence[str | Path], environment: Mapping[str, str], actions: list[tuple[object, ...]]) -> int:
    """Returns once it leads a session of its own."""
    start = partial(os.posix_spawn, file_actions=actions, setsigmask=(), setsigdef=_SIGNALS)
    with suppress(NotImplementedError):
        return start("/bin/sh", ("sh", *words), environment, setsid=True)
    # This Python was built for an old C library, as conda's is. util-linux does the same, and keeps the pid.
    pid = start(shutil.which("setsid", path=SYSTEM_PATH) or "setsid", ("setsid", "/bin/sh", *words), environment)
    while is_alive(pid) and os.getsid(pid) != pid:
        os.sched_yield()
    return pid


async def run(
    *command: str | Path,
    script: str = f"{EXEC} </dev/null",
    folder: Path = Path("/"),
    environment: Mapping[str, str] = TOOL_ENVIRONMENT,
    join: Sequence[Path] = (),
    lend: int | None = None,
    sweep: bool = False,
    on_spawn: Callable[[int], None] | None = None,
) -> Outcome:
    """Run a command to its end. If this is cancelled, the command and its process group are killed.

    With `sweep`, what is left of the group is killed in any case. `on_spawn` is given its pid before it runs.
    """
    child = spawn(command, script=script, folder=folder, environment=environment, join=join, lend=lend)
    if on_spawn:
        on_spawn(child.pid)
    child.release()
    try:
        return await child.outcome()
    except asyncio.CancelledError:
        if child.alive:
            os.killpg(child.pid, signal.SIGKILL)
            await uninterrupted(child.wait())
        raise
    finally:
        if sweep:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)


def run_blocking(
    *command: str | Path, timeout_s: float, environment: Mapping[str, str] = TOOL_ENVIRONMENT, cwd: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """For a quick question to a tool, or for work off the event loop."""
    capture = partial(subprocess.run, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    return capture(command, cwd=cwd, env=environment, timeout=timeout_s)


def preserving_environment(
    command: Sequence[str], environment: Mapping[str, str], *, through: Sequence[str] = ()
) -> tuple[list[str], dict[str, str]]:
    """The command and environment to spawn, so that the program gets even the variables that a shell drops.

    Those travel under other names, and `env` renames them. No value appears on a command line. `through` is a
    program that gives up rights: then all travel so, or LD_PRELOAD would run the task's code before it had.
    """
    odd = [name for name in environment if through or SHELL_ALTERS.fullmatch(name)]
    aliases = {name: f"BERTH_CARRIED_{index}" for index, name in enumerate(odd)}
    removals = [f"-u {alias}" for alias in aliases.values()]
    renamings = [f"{name}=${{{alias}}}" for name, alias in aliases.items()]
    prefix = ["/usr/bin/env", "-S", " ".join(removals + renamings)] if odd else []
    return [*through, *prefix, *command], {aliases.get(name, name): value for name, value in environment.items()}


def missing_tools(names: Iterable[str]) -> list[str]:
    return [name for name in names if not shutil.which(name, path=SYSTEM_PATH)]


def set_close_on_exec() -> None:
    """Keep from tasks the descriptors that the agent was itself handed. Python's own are sealed already."""
    for path in Path("/proc/self/fd").iterdir():
        if int(path.name) >= _FIRST_FILE:
            with suppress(OSError):
                os.set_inheritable(int(path.name), False)
