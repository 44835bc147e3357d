"""The guest of a plain process: one more process in its cgroup, on a unix socket beside its working folder."""

import asyncio
import os
import shutil
import signal
import socket
import stat
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from berth.agent.linux.groups import poll_until
from berth.agent.linux.processes import Identity, Process
from berth.agent.linux.spawn import SYSTEM_PATH, Child
from berth.agent.runtimes.common import guests
from berth.agent.runtimes.common.accounts import Account
from berth.model.timeouts import stretched
from berth.system.cancellation import in_thread, uninterrupted

TERMINATE_TIMEOUT_S = stretched(3)


class ProcessGuest(guests.Guest):
    def __init__(
        self,
        work: Path,
        environment: Mapping[str, str],
        account: Account | None,
        spawn: Callable[[Sequence[str]], Child],
        running: Identity | None,
    ) -> None:
        """`spawn` spawns a command as the task's user, in its cgroup, and writes down that it is the guest."""
        super().__init__(work.with_name("key"))
        self._work, self._environment, self._account, self._spawn = work, environment, account, spawn
        self._staged = work.with_name("guest")
        self._socket = self._staged / "run/socket"
        self._running = running

    def _publish(self, key_file: Path) -> None:
        self._give(key_file, 0o600)

    def _give(self, path: Path, mode: int) -> None:
        path.chmod(mode)
        if self._account:
            os.chown(path, self._account.uid, self._account.gid)

    async def _connect(self) -> socket.socket:
        # The whole path may be too long for a socket's, and the task could have put a link there.
        try:
            handle = os.open(self._socket, os.O_PATH | os.O_NOFOLLOW)
        except FileNotFoundError:
            raise ConnectionRefusedError("it does not listen") from None
        try:
            if not stat.S_ISSOCK(os.fstat(handle).st_mode):
                raise ConnectionRefusedError("it does not listen")
            return await guests.connected(socket.AF_UNIX, f"/proc/self/fd/{handle}")
        finally:
            os.close(handle)

    async def _start(self) -> None:
        await terminate(self._running)
        await in_thread(self._stage)
        child = self._spawn([self._python(), *guests.arguments(self._staged, "serve")])
        self._running = Identity.of(child.pid)
        child.release()
        try:
            if not await self._listens(lambda: child.alive):
                raise guests.failure((await child.outcome()).summary)
        except asyncio.CancelledError:
            child.signal(signal.SIGKILL)  # It may not be in the cgroup yet.
            await uninterrupted(child.wait())
            raise
        finally:
            child.close()

    def _stage(self) -> None:
        self._staged.mkdir(mode=0o700, exist_ok=True)
        self._staged.chmod(0o700)  # Until the settings, which hold secrets, are private.
        places = {"folder": str(self._work), "key_file": str(self._key_file), "socket": str(self._socket)}
        self._give(guests.stage(self._staged, {**places, "environment": dict(self._environment)}), 0o600)
        self._socket.parent.mkdir(exist_ok=True)
        self._give(self._socket.parent, 0o700)
        self._staged.chmod(0o755)

    def _python(self) -> str:
        own = Path(sys.executable).resolve()
        if self._account and not all(folder.stat().st_mode & stat.S_IXOTH for folder in own.parents):
            return shutil.which("python3", path=SYSTEM_PATH) or str(own)
        return str(own)


async def terminate(guest: Identity | None) -> None:
    """Have a guest end its commands, and exit. Each has a session of its own, so only a cgroup would find them."""
    if process := Process.find(guest):
        with closing(process):
            process.signal(signal.SIGTERM)
            process.signal(signal.SIGCONT)
            await poll_until(lambda: not process.alive, TERMINATE_TIMEOUT_S)
            process.signal(signal.SIGKILL)
