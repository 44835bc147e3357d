"""The shell that is the parent of a plain process: it costs little, and outlives the agent to write the exit code."""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from berth.agent.linux.processes import Process, children_of
from berth.agent.linux.spawn import Child, spawn

# The log is 3 and the exit code goes to 4. Signals for the task reach the whole process group; it traps them, since
# to ignore them would be inherited.
_SCRIPT = """\
trap : HUP INT QUIT TERM USR1 USR2
exec 2>/dev/null
(%s echo started; exec "$@" </dev/null >&3 2>&3 3>&- 4>&-)
set -- $?; echo "$1" >&4; exit "$1"
"""
# A pinned process goes on into cgroups of its own, leaving its supervisor behind, and waits there to be inspected.
_WAIT = 'while [ "$1" != -- ]; do echo 0 >"$1" || exit 125; shift; done; shift; echo held; read -r _ || exit 125;'


def spawn_supervisor(
    command: Sequence[str],
    environment: Mapping[str, str],
    *,
    work: Path,
    log: Path,
    exit_file: Path,
    join: Sequence[Path],
    pinned_join: Sequence[Path] | None,
) -> Child:
    """`pinned_join`: the cgroups that a pinned process joins, and its supervisor does not."""
    return spawn(
        command if pinned_join is None else (*pinned_join, "--", *command),
        script=_SCRIPT % ("" if pinned_join is None else _WAIT),
        folder=work,
        environment=environment,
        join=join,
        append_to=(log, exit_file),
    )


async def let_run(supervisor: Child, inspect: Callable[[], None] | None) -> bool:
    """Whether its process has started. `inspect` is called while a pinned one waits, and may raise."""
    try:
        supervisor.release()
        if inspect and await supervisor.expect("held"):
            inspect()
            supervisor.release()
        return await supervisor.expect("started")
    except asyncio.CancelledError:
        signal_group(supervisor, signal.SIGKILL)
        raise
    finally:
        supervisor.close_pipes()


def signal_group(supervisor: Process, number: int) -> None:
    """Its process may have made a group of its own, as `timeout` does."""
    groups = set()
    for pid in (supervisor.pid, *children_of(supervisor.pid)) if supervisor.alive else ():
        with suppress(ProcessLookupError):
            groups.add(os.getpgid(pid))
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, number)
