"""The guest's entry point, and the ways in which it is started.

When gVisor restores a sandbox it kills whatever `runsc exec` started, with all descendants. So a guest that is to
last must come from process 1: either it is that, or a launcher starts it, which is a shell that process 1 forked
before it became the task. What `runsc exec` runs only triggers the launcher.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import time
from contextlib import suppress

from . import LAUNCHER
from .settings import Settings

TRIGGER_TIMEOUT_S = 20
_PAUSE_S = 0.005


def main() -> None:
    role, settings = sys.argv[2], Settings(os.path.join(os.path.dirname(__file__), "settings.json"))
    if role == "trigger":
        _trigger(settings)
    elif role == "first" and settings.copies:
        _copy(settings)
        os.execv(settings.command[0], settings.command)
    else:
        from .provisioning import provision
        from .server import Server

        python = settings.provision_with
        Server(settings, provision(python, settings.environment[b"PATH"]) if python else None).run()
        os._exit(128 + signal.SIGTERM)  # Without waiting for the threads of requests.


def _copy(settings: Settings) -> None:
    for source, target in settings.copies.items():
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(target)
        with open(source, "rb") as original, open(target, "wb") as copy:
            while data := original.read(1 << 20):
                copy.write(data)
        os.chmod(target, 0o755)


def _trigger(settings: Settings) -> None:
    from . import server  # noqa: F401 - if this Python will not do, the agent learns it now, and why.

    _copy(settings)
    if not (launcher := _find_launcher()):
        # The sandbox has no shell, or its launcher was killed. This guest will last until the next suspend.
        nothing = [(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_RDWR, 0) for descriptor in (0, 1, 2)]
        os.posix_spawn(settings.command[0], settings.command, {}, file_actions=nothing)
    deadline = time.monotonic() + TRIGGER_TIMEOUT_S
    while time.monotonic() < deadline:
        if launcher:
            os.kill(launcher, signal.SIGCONT)  # Again and again, since it may not have stopped yet.
        with socket.socket() as caller:
            if caller.connect_ex((b"127.0.0.1", settings.port)) == 0:
                return
        time.sleep(_PAUSE_S)
    sys.exit(f"It was not listening after {TRIGGER_TIMEOUT_S} s.")


def _find_launcher() -> int | None:
    for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
        with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            words = file.read().split(b"\0")
            if words[1:2] == [b"-c"] and words[3:] == [LAUNCHER.encode(), b""]:
                return pid
    return None
