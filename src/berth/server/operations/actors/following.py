"""Following a command or a watch through suspends and forks, for a protocol whose clients cannot attach again."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from berth.guest.output import BATCH_BYTES
from berth.kinds.actor.record import ActorRecord
from berth.model.backoff import back_off_s
from berth.model.errors import BerthError, Conflict, NotFound, Unavailable
from berth.model.names import Key
from berth.server.auth.grants import Grant
from berth.server.nodes.exchanges import Interrupted
from berth.server.operations.actors import commands, watches
from berth.server.operations.actors.commands import CommandSpec
from berth.server.operations.actors.watches import FileEvents
from berth.server.operations.base import Chunks, Context
from berth.system.cancellation import shielded

MAX_CUTS = 8
"""In a row, with nothing heard from the guest between them."""
WATCH_WAIT_S = 30

_HEAD_BYTES = 5


class Started(Struct):
    id: str
    pid: int
    """0 if nothing could be started. Its output then says why."""
    tty: bool
    offset: int


class Output(NamedTuple):
    is_stderr: bool
    data: bytes


class Lost(Struct):
    """Output that was written while no connection was open, and is no longer kept."""

    size: int = msgspec.field(name="bytes")


class Exited(Struct, rename="camel"):
    exit_code: int
    timed_out: bool
    signal: int | None = None
    out_of_memory: bool = False


Event = Started | Output | Lost | Exited
_SHAPES: dict[int, type[Started | Lost | Exited]] = {ord("S"): Started, ord("L"): Lost, ord("X"): Exited}


async def follow_command(
    context: Context, grant: Grant, key: Key, command: CommandSpec | str
) -> AsyncGenerator[Event, None]:
    """Start a command, or attach to one from now on. `Started` comes first and once, and `Exited` last."""
    cuts, started, offset = _Cuts(context, key), None, 0
    while True:
        if started:
            chunks = commands.command_output(context, grant, key, started.id, offset=offset)
        elif isinstance(command, str):
            chunks = commands.command_output(context, grant, key, command, from_now=True)
        else:
            chunks = commands.start_command(context, grant, key, command)  # A repeat finds it by its id.
        exited = None
        try:
            async with aclosing(_events(chunks, key)) as events:
                async for event in events:
                    match event:
                        case Started() if not started:
                            started, offset = event, event.offset
                        case Started():
                            continue
                        case Output() | Lost() if started:
                            offset += len(event.data) if isinstance(event, Output) else event.size
                        case Exited() if started:
                            exited = event  # The rest of the response is read first, so that its tunnel is kept.
                            continue
                        case None:
                            cuts.forget()
                            continue
                        case _:
                            raise _malformed(key)
                    cuts.forget()
                    yield event
        except (Interrupted, Unavailable) as error:
            if not exited:
                await cuts.pause_after(error)
                continue
        if not exited:
            raise _malformed(key)
        yield exited
        return


async def _events(chunks: Chunks, key: Key) -> AsyncGenerator[Event | None, None]:
    """None is a sign of life."""
    data = bytearray()
    async with aclosing(chunks):
        async for chunk in chunks:
            data += chunk
            while len(data) >= _HEAD_BYTES:
                if (end := _HEAD_BYTES + int.from_bytes(data[1:_HEAD_BYTES])) > _HEAD_BYTES + BATCH_BYTES:
                    raise _malformed(key)
                if len(data) < end:
                    break
                kind, payload = data[0], bytes(data[_HEAD_BYTES:end])
                del data[:end]
                yield _event(kind, payload, key)


def _event(kind: int, payload: bytes, key: Key) -> Event | None:
    if kind in b"OE":
        return Output(kind == ord("E"), payload)
    try:
        return msgspec.json.decode(payload, type=_SHAPES[kind]) if kind in _SHAPES else None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _malformed(key) from None


def _malformed(key: Key) -> BerthError:
    return BerthError(f"The guest of {key} did not answer in its protocol. It may have acted.")


async def follow_watch(context: Context, grant: Grant, key: Key, watch: str) -> AsyncGenerator[FileEvents, None]:
    """A new watch's events, without end. The first batch is empty and comes at once. Closing this removes the watch."""
    cuts, events = _Cuts(context, key), FileEvents([], 0, 0)
    try:
        yield events
        while True:
            try:
                events = await watches.read_watch(context, grant, key, watch, offset=events.offset, wait_s=WATCH_WAIT_S)
            except (Interrupted, Unavailable) as error:
                await cuts.pause_after(error)
            else:
                cuts.forget()
                yield events
    finally:
        await shielded(_remove_watch(context, grant, key, watch))


async def _remove_watch(context: Context, grant: Grant, key: Key, watch: str) -> None:
    with suppress(BerthError):  # It then gives way to a later one.
        await require_unpaused(context, key)
        await watches.remove_watch(context, grant, key, watch)


class _Cuts:
    def __init__(self, context: Context, key: Key) -> None:
        self._context, self._key, self._count = context, key, 0

    def forget(self) -> None:
        self._count = 0

    async def pause_after(self, error: BerthError) -> None:
        """Raises if there is to be no further try."""
        self._count += 1
        if self._count > MAX_CUTS:
            raise error
        await asyncio.sleep(back_off_s(self._count, cap_s=5))
        await require_unpaused(self._context, self._key)


async def require_unpaused(context: Context, key: Key) -> None:
    """A request that goes on from before a pause must not end it, even where a new one would."""
    for actor in await context.control.fetch([key]):
        if isinstance(actor, ActorRecord) and not actor.deleting:
            if actor.pause:
                raise Conflict(f"{key} has been paused. Resume it, and attach again.")
            return
    raise NotFound(f"{key} has been deleted.")
