"""Asking systemd about units, and for transient ones, through its own commands."""

import os
import subprocess
from pathlib import Path, PurePosixPath
from typing import Self

from msgspec import Struct

from berth.agent.linux.spawn import TOOL_ENVIRONMENT, run_blocking
from berth.model.timeouts import stretched

CGROUPS = Path("/sys/fs/cgroup")
ANSWER_TIMEOUT_S = stretched(30)

_RUNTIME_FOLDER = Path("/run")


class SystemdError(Exception):
    """One of its commands failed, or did not answer."""


class Systemd(Struct, frozen=True):
    """The system's service manager, or a user's."""

    runtime_folder: Path
    """Only its owner may write there, and a reboot empties it."""

    @classmethod
    def system(cls) -> Self | None:
        return cls(_RUNTIME_FOLDER) if (_RUNTIME_FOLDER / "systemd/system").is_dir() else None

    @classmethod
    def own(cls) -> Self | None:
        """The one that this process may ask for units. A user's system service has none: it would outlive that one."""
        if os.geteuid() == 0:
            return cls.system()
        folder = _RUNTIME_FOLDER / f"user/{os.geteuid()}"
        in_session = own_place().is_relative_to(f"/user.slice/user-{os.geteuid()}.slice")
        return cls(folder) if in_session and (folder / "systemd/private").exists() else None

    @property
    def is_users(self) -> bool:
        return self.runtime_folder != _RUNTIME_FOLDER

    @property
    def environment(self) -> dict[str, str]:
        return TOOL_ENVIRONMENT | ({"XDG_RUNTIME_DIR": str(self.runtime_folder)} if self.is_users else {})

    def command(self, program: str, *arguments: str) -> tuple[str, ...]:
        return (program, "--user" if self.is_users else "--system", *arguments)

    def call(self, program: str, *arguments: str) -> str:
        command = self.command(program, *arguments)
        try:
            done = run_blocking(*command, environment=self.environment, timeout_s=ANSWER_TIMEOUT_S)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SystemdError(f"{program} gave no answer: {error}") from error
        if done.returncode != 0:
            raise SystemdError(f"{program} says: {' '.join(done.stderr.split())}")
        return done.stdout.strip()

    def show(self, name: str, *unit: str) -> str:
        """A property of a unit or, with none, of the manager."""
        return self.call("systemctl", "show", "--value", f"--property={name}", *unit)

    def cgroup(self, *unit: str) -> Path:
        return CGROUPS / self.show("ControlGroup", *unit).lstrip("/")

    def attach(self, unit: str, below: str, pid: int) -> None:
        """Move a process into a delegated unit. A user may not do that across the edge of their manager's cgroup."""
        manager = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
        self.call("busctl", "call", *manager, "AttachProcessesToUnit", "ssau", unit, f"/{below}", "1", str(pid))


def own_place() -> PurePosixPath:
    """This process's cgroup, as systemd names it."""
    entries = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return PurePosixPath(next((place for _, name, place in entries if name in ("name=systemd", "")), "/"))


def is_shutting_down() -> bool:
    try:
        return (system := Systemd.system()) is not None and system.show("SystemState") == "stopping"
    except SystemdError:
        return False
