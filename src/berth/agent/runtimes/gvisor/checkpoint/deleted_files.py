"""Files that have been deleted from a volume while in use, which gVisor before 20250331 refuses to save.

That is rare, and it is costly to look for. So a save is simply tried, and after that refusal a program inside the
sandbox moves them to the writable layer.
"""

import re
import shutil
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from berth.agent.host import HostError
from berth.agent.linux.disk import remove_tree
from berth.agent.runtimes.common import guests
from berth.agent.runtimes.common.programs import programs_of
from berth.agent.runtimes.gvisor.bundle import interpreter
from berth.agent.runtimes.gvisor.bundle.spec import ACTOR_FILE, CAPABILITIES, key_of
from berth.agent.runtimes.gvisor.bundle.writer import shared_file
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.model.attempts import Launch
from berth.system.cancellation import in_thread

T = TypeVar("T")

MAX_MOVES = 3
"""For one save. The task runs between a move and the next try, and may delete more."""

_REFUSAL = re.compile(r'gofer\.dentry\(\\?"(.*?)\\?"\)\.(?:beforeSave|prepareSaveDead)')
_CODE = Path(__file__).with_name("inside")
_STAGED = ACTOR_FILE.with_name("moving")
_BOOT = "import sys; sys.path.append(sys.argv[1]); from inside.moving import main; main()"
_AS_TRACER = {
    "user": {"uid": 0, "gid": 0},
    "capabilities": {kind: [*CAPABILITIES, "CAP_SYS_PTRACE"] for kind in ("bounding", "effective", "permitted")},
    "env": [],
    "cwd": "/",
}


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
        if not (entries and (container := sandbox.containers.ids.get(key))):
            continue
        staged = shared_file(sandbox.folder, _STAGED, key)
        python = (*interpreter.command(_STAGED), "-I", "-S", "-B", "-X", "utf8")
        arguments = [*python, "-c", _BOOT, str(_STAGED), *(entry.path for entry in entries)]
        try:
            await in_thread(partial(_stage, staged))
            outcome = await sandbox.control.execute_to_its_end(container, {"args": arguments, **_AS_TRACER})
        finally:
            await remove_tree(staged)
        problem = f" ({outcome.summary})" if outcome.code else problem
    return problem


def _stage(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # An agent may have died here.
    interpreter.write_copy(folder, _CODE, "inside.moving")
    for source in _CODE.glob("*.py"):
        shutil.copy(source, guests.make_room(folder, Path(_CODE.name, source.name)))
