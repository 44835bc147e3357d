"""A sandbox's guest: the way to it, and starting it from files that the sandbox needs only for that moment."""

import asyncio
import shlex
import shutil
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import PurePosixPath

import msgspec

from berth.agent.host import HostError, NotStarted, TaskFault
from berth.agent.linux.disk import remove_tree
from berth.agent.runtimes.common import guests
from berth.agent.runtimes.gvisor.bundle import interpreter
from berth.agent.runtimes.gvisor.bundle.launcher import OWN_PYTHON, SCRIPT, STAGED, guest_command, images_python
from berth.agent.runtimes.gvisor.bundle.root import Root
from berth.agent.runtimes.gvisor.bundle.writer import KEY_FILE, USAGE_FILE, shared_file
from berth.agent.runtimes.gvisor.images.store import Image, RuntimeConfig
from berth.agent.runtimes.gvisor.network.namespace import GUEST_PORT
from berth.agent.runtimes.gvisor.sandbox.control import Control, Kernel
from berth.model.attempts import Address
from berth.model.spec.tasks import Task
from berth.system.cancellation import in_thread, uninterrupted

_MAX_WORDS_BYTES = 1000
_MAX_HELD_BYTES = 4 << 20
_IMPORTS = ("guest.server", "guest.starting", "ctypes", "shutil", "tarfile")

GetImage = Callable[[], Awaitable[Image]] | None
"""None for a passive actor, whose guest is its process 1 and so is never started again."""


class SandboxGuest(guests.Guest):
    def __init__(
        self, control: Control, kernel: Kernel, address: Address, container: str, task: Task, image: GetImage
    ) -> None:
        super().__init__(shared_file(control.folder, KEY_FILE))
        self._control, self._kernel, self._address = control, kernel, address
        self._container, self._task, self._image = container, task, image
        self._staged = shared_file(control.folder, STAGED)

    async def _connect(self) -> socket.socket:
        if not self._kernel.pid:
            raise HostError("The actor has stopped.")
        return await guests.connected(socket.AF_INET, (self._address.host, self._address.port))

    @asynccontextmanager
    async def as_first_process(self, image: Image) -> AsyncIterator[None]:
        """Around the boot of a passive actor, which ends when the guest listens."""
        async with self._staging(self._python_in(image), provision=not image.digest):
            yield
            try:
                if await self._listens(lambda: bool(self._kernel.pid)):
                    return
            except (HostError, OSError):
                if self._kernel.pid:
                    raise
            raise NotStarted("The actor's guest could not be started.")

    async def run_startup(self, command: Sequence[str], *, may_quote: bool) -> None:
        """A failure has the end of its output, if that can hold no secret."""
        body = msgspec.json.encode({"id": "startup", "command": command, "login": True})
        reader, writer = await asyncio.open_connection(sock=await self._greet())
        frames, output = bytearray(), b""
        with closing(writer), suppress(EOFError, ValueError, asyncio.LimitOverrunError):
            writer.write(b"POST /warm-up HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
            is_accepted = b" 200 " in await reader.readuntil(b"\r\n\r\n")
            while (size := int(await reader.readline(), 16)) > 0 and size + len(frames) <= _MAX_HELD_BYTES:
                frames += (await reader.readexactly(size + 2))[:-2]
                while is_accepted and len(frames) >= (end := 5 + int.from_bytes(frames[1:5])):
                    kind, payload, frames = bytes(frames[:1]), bytes(frames[5:end]), frames[end:]
                    if kind == b"X" and msgspec.json.decode(payload, type=dict[str, int | bool]).get("exitCode") == 0:
                        return
                    output = (output + payload)[-_MAX_WORDS_BYTES:] if kind in (b"O", b"E") else output
        words = (output or frames[:_MAX_WORDS_BYTES]).decode(errors="replace").strip() if may_quote else ""
        raise TaskFault(f"Its startup command has failed. {words}".strip())

    async def _start(self) -> None:
        if self._image is None:
            raise HostError("The actor has stopped.")
        # The actor may have removed or broken its image's Python.
        if (python := self._python_in(await self._image())) and await self._trigger(python):
            return
        if not await self._trigger(None):
            with (self._control.folder / "probe").open("rb") as output:
                words = " ".join(output.read(_MAX_WORDS_BYTES).decode(errors="replace").split())
            raise guests.failure(words or "it was killed.")

    async def _trigger(self, python: PurePosixPath | None) -> bool:
        async with self._staging(python):
            outcome = await self._control.execute(self._container, guest_command(python, "trigger"))
            if outcome.code == 0:
                (await self._greet()).close()  # By then it has closed all that it was started with.
            return outcome.code == 0

    def _python_in(self, image: Image) -> PurePosixPath | None:
        return images_python(Root(self._control.folder / "root", image), self._config().process.environment)

    @asynccontextmanager
    async def _staging(self, python: PurePosixPath | None, *, provision: bool = False) -> AsyncIterator[None]:
        try:
            await in_thread(lambda: self._stage(python, provision))
            yield
        finally:
            await uninterrupted(remove_tree(self._staged))

    def _stage(self, python: PurePosixPath | None, provision: bool) -> None:
        shutil.rmtree(self._staged, ignore_errors=True)  # An agent may have died while it started a guest.
        process, command = self._config().process, guest_command(python, "serve", staged=False)
        copied = [] if python else interpreter.write_copy(self._staged, guests.CODE, *_IMPORTS)
        settings: dict[str, object] = {
            "folder": process.cwd,
            "environment": process.environment,
            "user": self._task.command_user or "",
            "kernels": self._task.kernels,
            "key_file": str(KEY_FILE),
            "usage_file": str(USAGE_FILE),
            "port": GUEST_PORT,
            "command": command,
            "copies": {str(STAGED / name): str(OWN_PYTHON / name) for name in copied},
        }
        if provision and process.user.uid == 0:
            settings["provision_with"] = str(python)
        guests.stage(self._staged, settings)
        if python:
            (self._staged / interpreter.NAME).symlink_to(python)
        (script := self._staged / SCRIPT.name).write_text(f"exec {shlex.join(command)}\n")
        script.chmod(0o644)

    def _config(self) -> RuntimeConfig:
        if not (config := self._control.config()):
            raise HostError("The actor has stopped.")
        return config
