"""What process 1 of an actor's sandbox is, so that its guest can outlast a restore.

gVisor's restore kills all that descends from `runsc exec`. So a passive actor's process 1 is the guest, and any other
actor's first forks a launcher: a shell that stops itself, and starts the guest each time that it is continued.
Launchers live on in snapshots, so `SCRIPT` and what it is for must stay as they are.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from berth.agent.linux.spawn import SHELL_ALTERS
from berth.agent.runtimes.common import guests
from berth.agent.runtimes.gvisor.bundle import interpreter
from berth.agent.runtimes.gvisor.bundle.root import Root
from berth.guest import LAUNCHER

STAGED = PurePosixPath("/run/berth/starting")
"""The host's. It has the guest's code only while a guest starts."""
SCRIPT = STAGED / "guest.sh"
OWN_PYTHON = PurePosixPath("/run/berth-guest")
"""In the sandbox's memory."""

_LOOP = f"trap '' HUP INT QUIT TERM USR1 USR2; cd /; while kill -STOP $$; do (. {SCRIPT}); done"
_FORK = f'"$0" -c "$1" {LAUNCHER} </dev/null >/dev/null 2>&1 & shift; unset PWD OLDPWD SHLVL; exec "$@"'
_PYTHON = re.compile(r"python3\.(\d+)")
_OLDEST_MINOR = 8
_SYSTEM_FOLDERS = "/usr/local/bin:/usr/bin:/bin"


def images_python(root: Root, environment: Mapping[str, str]) -> PurePosixPath | None:
    """One that is new enough, and has more of its library than Debian's python3-minimal."""
    for folder in f"{environment.get('PATH', '')}:{_SYSTEM_FOLDERS}".split(":"):
        found = root.program("python3", folder, PurePosixPath("/"))
        python = found and root.resolve(found)
        if python and (version := _PYTHON.fullmatch(python.name)) and int(version[1]) >= _OLDEST_MINOR:
            libraries = (python.parent.parent / lib / python.name for lib in ("lib", "lib64"))
            if any(root.file(library / "tarfile.py") for library in libraries):
                return python
    return None


def guest_command(python: PurePosixPath | None, role: str, *, staged: bool = True) -> list[str]:
    """With no `python`, it runs on Berth's: the staged copy, or else the one in the sandbox's memory."""
    own = interpreter.command(STAGED if staged else OWN_PYTHON)
    return [*([str(STAGED / interpreter.NAME)] if python else own), *guests.arguments(STAGED, role)]


def with_launcher(
    command: Sequence[str], root: Root, environment: Mapping[str, str], folder: PurePosixPath
) -> list[str]:
    """The command, preceded by the fork of a launcher if the image has a shell that can do that unnoticed."""
    path = environment.get("PATH", "")
    shell, env = (root.program(name, _SYSTEM_FOLDERS, folder) for name in ("sh", "env"))
    altered = [f"{name}={environment[name]}" for name in environment if name == "SHLVL" or SHELL_ALTERS.fullmatch(name)]
    # A missing program is left for runsc to report.
    if not (shell and command and not command[0].startswith("-") and root.program(command[0], path, folder)):
        return list(command)
    if altered and (not env or "=" in command[0]):
        return list(command)
    return [str(shell), "-c", _FORK, str(shell), _LOOP, *([str(env), *altered] if altered else []), *command]
