"""Runs a program of `inside/` in a container, as root and on a copy of Berth's Python."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from berth.agent.linux.disk import remove_tree
from berth.agent.linux.spawn import Outcome
from berth.agent.runtimes.common import guests
from berth.agent.runtimes.gvisor.bundle import interpreter
from berth.agent.runtimes.gvisor.bundle.spec import ACTOR_FILE, CAPABILITIES
from berth.agent.runtimes.gvisor.bundle.writer import shared_file
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.system.cancellation import in_thread

_CODE = Path(__file__).with_name("inside")
_STAGED = ACTOR_FILE.with_name("inside")
_BOOT = "import sys; sys.path.append(sys.argv[1]); from inside.{} import main; main()"
_AS_TRACER = {
    "user": {"uid": 0, "gid": 0},
    "capabilities": {kind: [*CAPABILITIES, "CAP_SYS_PTRACE"] for kind in ("bounding", "effective", "permitted")},
    "env": [],
    "cwd": "/",
}


async def run_inside(sandbox: Sandbox, key: str, module: str, arguments: Sequence[str]) -> Outcome:
    staged = shared_file(sandbox.folder, _STAGED, key)
    python = (*interpreter.command(_STAGED), "-I", "-S", "-B", "-X", "utf8")
    command = [*python, "-c", _BOOT.format(module), str(_STAGED), *arguments]
    try:
        await in_thread(partial(_stage, staged, module))
        return await sandbox.control.execute_to_its_end(sandbox.containers.ids[key], {"args": command, **_AS_TRACER})
    finally:
        await remove_tree(staged)


def _stage(folder: Path, module: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # An agent may have died here.
    interpreter.write_copy(folder, _CODE, f"inside.{module}")
    for source in _CODE.glob("*.py"):
        shutil.copy(source, guests.make_room(folder, Path(_CODE.name, source.name)))
