"""Has systemd run `berth down` before the machine shuts down, however Berth was started, and even if it has ended.

A transient service does nothing until it is stopped. It is ordered after all that a save needs, so it is stopped
before them. Its stop action is a script, which each agent writes anew, since the next may be another release.
"""

import logging
import os
import shlex
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from berth.agent.linux.delegation import scope_name
from berth.agent.linux.systemd import Systemd, SystemdError, own_place
from berth.model import timeouts
from berth.system.cancellation import in_thread
from berth.system.files import replace_file

STOP_TIMEOUT_S = timeouts.stretched(600)

_NEEDED = ("berth-up.service", "berth-agent.service", "berth-server.service", "network-online.target")
_VARIABLES = ("BERTH_RUNSC", timeouts.VARIABLE, "HOME", "PATH", "PYTHONPATH")

logger = logging.getLogger(__name__)


@asynccontextmanager
async def saving_at_shutdown(folder: Path, installation: str, has_tasks: Callable[[], bool]) -> AsyncIterator[None]:
    """Afterwards it stays in force if `has_tasks`."""
    if (systemd := Systemd.own()) is None:
        yield
        return
    hook = ShutdownHook(systemd, folder.absolute(), installation)
    try:
        await in_thread(hook.install)
    except (SystemdError, OSError) as error:
        logger.warning("Run `berth down` before a shutdown, since %s is not available: %s", hook.name, error)
    try:
        yield
    finally:
        with suppress(SystemdError, OSError):  # Left in place, it finds nothing to do.
            if not has_tasks():
                await in_thread(hook.remove)


@asynccontextmanager
async def without_hook(folder: Path, installation: str) -> AsyncIterator[None]:
    """While the hook names a scope that has ended, systemd keeps that loaded, and will not make another of its name."""
    systemd = Systemd.own()
    assert systemd, "Only systemd makes scopes."
    hook = ShutdownHook(systemd, folder.absolute(), installation)
    if not await in_thread(hook.exists):
        yield
        return
    await in_thread(hook.remove)
    try:
        yield
    finally:
        await in_thread(hook.install)


class ShutdownHook:
    def __init__(self, systemd: Systemd, folder: Path, installation: str) -> None:
        self.name = f"berth-{installation}-shutdown.service"
        self._systemd = systemd
        self._folder = folder
        self._scope = scope_name(installation)
        self._script = systemd.runtime_folder / f"berth-{installation}-shutdown.sh"

    def exists(self) -> bool:
        return self._systemd.show("LoadState", self.name) == "loaded"

    def install(self) -> None:
        if self._is_running():
            return
        after, before = {self._scope, *_NEEDED, *self._own_unit()}, self._ordered_after()
        if before and not after <= before:
            self.remove()  # A transient unit's order cannot be changed.
        self._write(stop_script(self._folder))
        if not after <= before:
            # Under cgroup v1, tasks stay in the session of the agent that started them.
            self._start(after | {unit for unit in before if unit.endswith(".scope")})

    def remove(self) -> None:
        if not self._is_running():
            self._write("")
            self._systemd.call("systemctl", "stop", self.name)
            self._script.unlink()

    def _start(self, after: set[str]) -> None:
        properties = (
            "Type=oneshot",
            "RemainAfterExit=yes",
            f"ExecStop=/bin/sh {self._script}",
            f"TimeoutStopSec={STOP_TIMEOUT_S:.0f}",
            f"WorkingDirectory={self._folder}",  # Which also keeps its file system mounted.
            f"After={' '.join(sorted(after))}",
            f"PartOf={self._scope}",
        )
        # It may be ordered after this process's own unit, which is not started until this process says so.
        options = ("--no-block", "--quiet", "--collect", f"--unit={self.name}", "--description=Saving Berth's actors")
        self._systemd.call("systemd-run", *options, *(f"--property={each}" for each in properties), "true")

    def _is_running(self) -> bool:
        """If so, it has either started this process or is waiting for it."""
        return self._systemd.show("ActiveState", self.name) == "deactivating"

    def _ordered_after(self) -> set[str]:
        """Empty if it does not exist."""
        return set(shlex.split(self._systemd.show("After", self.name))) if self.exists() else set()

    def _own_unit(self) -> list[str]:
        units = [part for part in own_place().parts if part.endswith((".service", ".scope"))]
        return units[1:2] if self._systemd.is_users else units[:1]

    def _write(self, script: str) -> None:
        replace_file(self._script, os.fsencode(script))


def stop_script(folder: Path) -> str:
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ} | {"BERTH_DATA_DIR": str(folder)}
    settings = (f"{name}={value}" for name, value in variables.items())
    down = shlex.join(["env", *settings, sys.executable, "-P", "-m", "berth", "down"])
    # A folder that was deleted may have been made again by another user. And if the agent is killed as it saves, a
    # second `down` starts one that finishes the job.
    return f"[ -O {shlex.quote(str(folder))} ] || exit 0\n{down} || {down}\n"
