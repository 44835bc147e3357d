"""A build's sandbox: an actor with a template of its own, which runs as root and is never saved."""

import codecs
import json
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self

from berth.core.records.attempts import Attempt
from berth.kinds.actor.requests import KeepAwakeAsked
from berth.model.api.builds import Recipe
from berth.model.api.status import State
from berth.model.errors import BerthError, Conflict
from berth.model.names import API_VERSION, Key, Kind
from berth.server.builds.registry import MAX_LINE_CHARS
from berth.server.operations.actors import commands
from berth.server.operations.actors.guest import GuestRequest, call, extended, stream, target
from berth.server.operations.base import Chunks
from berth.server.operations.builds.running import Running, live_attempt
from berth.server.operations.objects import changes
from berth.snapshots.transfer_format import reader
from berth.system.clock import new_id

LABEL = "berth/build"
ROOT = "0:0"
TAIL_LINES = 20
MAX_FRAME_BYTES = 256 << 10


class Workshop:
    def __init__(self, running: Running, key: Key, attempt: Attempt) -> None:
        self._running, self._key, self.attempt = running, key, attempt
        self._caller = running.context, running.grant, key

    @classmethod
    async def open(cls, running: Running, recipe: Recipe, image: str, *, from_registry: bool) -> Self:
        context, grant, name = running.context, running.grant, f"build-{new_id()}"
        actor, template = (Key.of(kind, name, running.key.namespace) for kind in (Kind.ACTOR, Kind.ACTOR_TEMPLATE))
        await running.note(sandboxes=[*running.sandboxes, actor, template])
        task = {
            "runtime": "gvisor",
            "image": image,
            "passive": True,
            "user": "0",
            "resources": {"memory": "128Mi"},
            "limits": {"memory": recipe.memory, "processes": 4096},
            "outbound": recipe.outbound or "allow",
            "commandUser": recipe.command_user,
            "registrySecret": recipe.registry_secret if from_registry else None,
        }
        idle = {"freezeAfter": "never", "suspendAfter": "never"}
        spec = {"task": task, "warm": 0, "idle": idle, "saveEvery": "never", "recovery": {"maxFailures": 1}}
        specs: dict[Key, Any] = {template: spec, actor: {"template": name, "access": "token"}}
        metadata = {"name": name, "namespace": actor.namespace, "labels": {LABEL: running.key.name}}
        documents = [
            {"apiVersion": API_VERSION, "kind": it.kind, "metadata": metadata, "spec": specs[it]} for it in specs
        ]
        try:
            await changes.apply(context, grant, documents)
            await running.until(template, State.READY)
        except BerthError as error:  # Its name means nothing to the user.
            cause = error.message.removeprefix(str(template)).removeprefix(" will not become Ready: it is Failed")
            raise type(error)(f"Its sandbox cannot start{cause}" if cause != error.message else cause) from None
        await context.control.submit(KeepAwakeAsked(actor, recipe.timeout_s, by=grant.who))
        await running.until(actor, State.RUNNING)
        return cls(running, actor, live_attempt(context, actor))

    async def close(self) -> None:
        await self._running.note(sandboxes=[each for each in self._running.sandboxes if each.name != self._key.name])

    def require_unbroken(self) -> None:
        """A sandbox that has been started again may have lost what the steps so far have written."""
        if live_attempt(self._running.context, self._key).id != self.attempt.id:
            raise Conflict("The build's sandbox was stopped. Build it again: the steps that succeeded are cached.")

    async def run(self, command: Sequence[str], user: str, folder: str, env: Mapping[str, str]) -> None:
        spec = commands.CommandSpec(id=new_id(), command=[*command], env={**env}, cwd=folder, user=user, login=True)
        tail, lines = deque[str](maxlen=TAIL_LINES), _Lines()
        async with aclosing(commands.start_command(*self._caller, spec)) as chunks:
            async for kind, payload in _frames(chunks):
                for line in lines.add(payload) if kind in b"OE" else lines.rest() if kind == b"X" else ():
                    tail.append(line)
                    self._running.build.output(line)
                if kind == b"X":
                    ending = json.loads(payload)
                    break
        if code := ending["exitCode"]:
            cause = "was killed for lack of memory" if ending.get("outOfMemory") else f"exited with {code}"
            raise BerthError("\n".join([f"The command {cause}.", *tail]))

    async def is_folder(self, path: str) -> bool:
        try:
            await call(*self._caller, GuestRequest("GET", target("/folders", path=path, limit=1, user=ROOT)), object)
        except BerthError:
            return False
        return True

    async def unpack(self, archive: AsyncIterable[bytes], folder: str, owner: str) -> None:
        path = extended("/archive", path=folder, user=owner, privileged=True)
        await call(*self._caller, GuestRequest("PUT", path, archive), object)

    def pack(self, path: str) -> Chunks:
        return stream(*self._caller, GuestRequest("GET", target("/archive", path=path, user=ROOT)))


async def _frames(chunks: AsyncIterator[bytes]) -> AsyncIterator[tuple[bytes, bytes]]:
    read = reader(chunks)
    try:
        while (size := int.from_bytes((head := await read(5))[1:])) <= MAX_FRAME_BYTES:
            yield head[:1], await read(size)
    except EOFError:
        pass
    raise BerthError("The build's sandbox stopped during the command.")


class _Lines:
    """Of a progress bar, only its last state."""

    def __init__(self) -> None:
        self._decoder, self._held = codecs.getincrementaldecoder("utf-8")("replace"), ""

    def add(self, data: bytes) -> list[str]:
        *lines, held = (self._held + self._decoder.decode(data)).split("\n")
        self._held = held[-MAX_LINE_CHARS:]
        return [line.rstrip("\r").rpartition("\r")[2][-MAX_LINE_CHARS:] for line in lines]

    def rest(self) -> list[str]:
        return self.add(b"\n") if self._held else []
