"""Files that have been deleted from a volume while in use, which gVisor before 20250331 refuses to save.

That is rare, and it is costly to look for. So a save is simply tried, and after that refusal a program inside the
sandbox moves them to the writable layer.
"""

import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from berth.agent.host import HostError
from berth.agent.runtimes.common.programs import programs_of
from berth.agent.runtimes.gvisor.bundle.spec import key_of
from berth.agent.runtimes.gvisor.checkpoint.staging import run_inside
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.model.attempts import Launch

T = TypeVar("T")

MAX_MOVES = 3
"""For one save. The task runs between a move and the next try, and may delete more."""

_REFUSAL = re.compile(r'gofer\.dentry\(\\?"(.*?)\\?"\)\.(?:beforeSave|prepareSaveDead)')


async def despite(sandbox: Sandbox, launch: Launch, save: Callable[[], Awaitable[T]]) -> T:
    """`save` must leave the task running if it fails."""
    moves, problem = 0, ""
    while True:
        try:
            return await save()
        except HostError as error:
            if not (launch.volumes and (refusal := _REFUSAL.search(str(error)))):
                raise
            if (moves := moves + 1) > MAX_MOVES:
                raise HostError(
                    f'Could not write the snapshot: the task has "{refusal[1]}" open, which has been deleted from a '
                    f"volume, and could not be moved off it{problem}. Keep temporary files in /tmp."
                ) from None
        problem = await _move(sandbox, launch)


async def _move(sandbox: Sandbox, launch: Launch) -> str:
    """Returns what went wrong, as a clause."""
    problem = ""
    for program in programs_of(launch):
        key, entries = key_of(program), program.launch.task.volumes
        if entries and key in sandbox.containers.ids:
            outcome = await run_inside(sandbox, key, "moving", [entry.path for entry in entries])
            problem = f" ({outcome.summary})" if outcome.code else problem
    return problem
