"""A sandbox's guest: the way to it, and starting it from files that the sandbox needs only for that moment."""

import shlex
import shutil
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import PurePosixPath

from berth.agent.linux.disk import read_record, remove_tree
from berth.agent.linux.network import GUEST_PORT
from berth.agent.runtimes.base import HostError, NotStarted
from berth.agent.runtimes.common import guests
from berth.agent.runtimes.gvisor.releases.runsc import Runsc
from berth.agent.runtimes.gvisor.rootfs import interpreter
from berth.agent.runtimes.gvisor.rootfs.bundle import KEY_FILE, shared_file
from berth.agent.runtimes.gvisor.rootfs.images import Image, RuntimeConfig
from berth.agent.runtimes.gvisor.rootfs.launcher import OWN_PYTHON, SCRIPT, STAGED, guest_command, images_python
from berth.agent.runtimes.gvisor.rootfs.root import Root
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.system.cancellation import in_thread, to_the_end

_MAX_WORDS_BYTES = 1000


class SandboxGuest(guests.Guest):
    def __init__(
        self, sandbox: Sandbox, image: Callable[[], Awaitable[Image]], runsc: Callable[[], Runsc], *, passive: bool
    ) -> None:
        super().__init__(shared_file(sandbox.folder, KEY_FILE))
        self._sandbox, self._image, self._runsc, self._passive = sandbox, image, runsc, passive
        self._staged = shared_file(sandbox.folder, STAGED)

    async def _connect(self) -> socket.socket:
        if not self._sandbox.pid:
            raise HostError("The actor has stopped.")
        address = self._sandbox.network.guest_address
        return await guests.connected(socket.AF_INET, (address.host, address.port))

    @asynccontextmanager
    async def as_first_process(self, image: Image) -> AsyncIterator[None]:
        """Around the boot of a passive actor, which ends when the guest listens."""
        async with self._staging(self._python_in(image)):
            yield
            try:
                if await self._listens(lambda: bool(self._sandbox.pid)):
                    return
            except (HostError, OSError):
                if self._sandbox.pid:
                    raise
            raise NotStarted("The actor's guest could not be started.")

    async def _start(self) -> None:
        if self._passive:
            raise HostError("The actor has stopped.")
        # The actor may have removed or broken its image's Python.
        if (python := self._python_in(await self._image())) and await self._summon(python):
            return
        if not await self._summon(None):
            with (self._sandbox.folder / "probe").open("rb") as output:
                words = " ".join(output.read(_MAX_WORDS_BYTES).decode(errors="replace").split())
            raise guests.failure(words or "it was killed.")

    async def _summon(self, python: PurePosixPath | None) -> bool:
        async with self._staging(python):
            outcome = await self._sandbox.execute(self._runsc(), guest_command(python, "summon"), frozenset())
            if outcome.code == 0:
                (await self._greet()).close()  # By then it has closed all that it was started with.
            return outcome.code == 0

    def _python_in(self, image: Image) -> PurePosixPath | None:
        return images_python(Root(self._sandbox.folder / "root", image), self._config().process.environment)

    @asynccontextmanager
    async def _staging(self, python: PurePosixPath | None) -> AsyncIterator[None]:
        try:
            await in_thread(lambda: self._stage(python))
            yield
        finally:
            await to_the_end(remove_tree(self._staged))

    def _stage(self, python: PurePosixPath | None) -> None:
        shutil.rmtree(self._staged, ignore_errors=True)  # An agent may have died while it started a guest.
        process, command = self._config().process, guest_command(python, "serve", staged=False)
        copied = [] if python else interpreter.write_copy(self._staged)
        settings: dict[str, object] = {
            "folder": process.cwd,
            "environment": process.environment,
            "key_file": str(KEY_FILE),
            "port": GUEST_PORT,
            "command": command,
            "copies": {str(STAGED / name): str(OWN_PYTHON / name) for name in copied},
        }
        if self._passive and process.user.uid == 0 and not self._sandbox.record.image_digest:
            settings["provision_with"] = str(python)
        guests.stage(self._staged, settings)
        if python:
            (self._staged / interpreter.NAME).symlink_to(python)
        (script := self._staged / SCRIPT.name).write_text(f"exec {shlex.join(command)}\n")
        script.chmod(0o644)

    def _config(self) -> RuntimeConfig:
        if not (config := read_record(self._sandbox.folder / "config.json", RuntimeConfig)):
            raise HostError("The actor has stopped.")
        return config
