"""Following a command, code or a watch through suspends and forks, for a protocol whose clients cannot attach again."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import NamedTuple, Self, TypeVar

import msgspec
from msgspec import Struct

from berth.guest.output import BATCH_BYTES
from berth.kinds.actor.record import ActorRecord
from berth.model.backoff import back_off_s
from berth.model.errors import BerthError, Conflict, NotFound, Unavailable
from berth.model.executions import MAX_LINE_BYTES
from berth.model.names import Key
from berth.net.lines import Lines
from berth.server.auth.grants import Grant
from berth.server.control.feed import POLL_INTERVAL_S, wait_and_clear
from berth.server.nodes.exchanges import Interrupted
from berth.server.operations.actors import code, commands, watches
from berth.server.operations.actors.commands import CommandSpec
from berth.server.operations.actors.guest import malformed
from berth.server.operations.actors.watches import FileEvents
from berth.server.operations.base import Chunks, Context
from berth.system.cancellation import shielded

T = TypeVar("T")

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
    """Start a command, or attach to its unread output. `Started` comes first and once, and `Exited` last."""
    started, exited, offset = None, None, 0
    with _Cuts(context, key) as cuts:
        while not exited:
            if started:
                chunks = commands.command_output(context, grant, key, started.id, offset=offset)
            elif isinstance(command, str):
                chunks = commands.command_output(context, grant, key, command, unread=True)
            else:
                chunks = commands.start_command(context, grant, key, command)  # A repeat finds it by its id.
            try:
                async with aclosing(_events(chunks, cuts, key)) as events:
                    async for event in events:
                        match event:
                            case Started() if not started:
                                started, offset = event, event.offset
                                yield event
                            case Output() | Lost() if started:
                                offset += len(event.data) if isinstance(event, Output) else event.size
                                yield event
                            case Exited() if started:
                                exited = event  # The response is read to its end first, so that its tunnel is kept.
                if not exited:
                    raise malformed(key)
            except (Interrupted, Unavailable) as error:
                if not exited:
                    await cuts.wait_after(error)
    yield exited


async def _events(chunks: Chunks, cuts: "_Cuts", key: Key) -> AsyncGenerator[Event, None]:
    async with aclosing(chunks):
        data, chunk = bytearray(), await anext(chunks, None)
        while chunk is not None:
            data += chunk
            while len(data) >= _HEAD_BYTES:
                if (end := _HEAD_BYTES + int.from_bytes(data[1:_HEAD_BYTES])) > _HEAD_BYTES + BATCH_BYTES:
                    raise malformed(key)
                if len(data) < end:
                    break
                event = _event(data[0], bytes(data[_HEAD_BYTES:end]), key)
                del data[:end]
                if not isinstance(event, Started):
                    cuts.forget()
                if event:
                    yield event
            chunk = await cuts.giving_way(partial(anext, chunks, None))


def _event(kind: int, payload: bytes, key: Key) -> Event | None:
    if kind in b"OE":
        return Output(kind == ord("E"), payload)
    try:
        return msgspec.json.decode(payload, type=_SHAPES[kind]) if kind in _SHAPES else None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise malformed(key) from None


async def follow_code(
    context: Context, grant: Grant, key: Key, spec: code.ExecutionSpec
) -> AsyncGenerator[list[bytes], None]:
    """Run code, and give the lines of its events as they come. Closing this before their end interrupts it."""
    offset: int | None = None
    try:
        with _Cuts(context, key) as cuts:
            while True:
                if offset is None:
                    chunks = code.run_code(context, grant, key, spec)  # A repeat finds it by its id.
                else:
                    chunks = code.follow_execution(context, grant, key, spec["id"], offset=offset)
                try:
                    async with aclosing(chunks):
                        lines, chunk = Lines(MAX_LINE_BYTES), await anext(chunks, None)
                        while chunk is not None:
                            offset = (offset or 0) + sum(map(bool, whole := lines.feed(chunk)))
                            if whole:
                                cuts.forget()
                                yield whole
                            chunk = await cuts.giving_way(partial(anext, chunks, None))
                    return
                except (Interrupted, Unavailable) as error:
                    if offset is None and isinstance(error, Unavailable):
                        raise  # It has waited for the actor already.
                    await cuts.wait_after(error)
    except (asyncio.CancelledError, GeneratorExit):
        await shielded(_interrupt(context, grant, key, spec["id"]))
        raise


async def _interrupt(context: Context, grant: Grant, key: Key, execution: str) -> None:
    with suppress(BerthError):  # The guest then does so by itself, a little later.
        await require_unpaused(context, key)
        await code.interrupt_execution(context, grant, key, execution)


async def follow_watch(context: Context, grant: Grant, key: Key, watch: str) -> AsyncGenerator[FileEvents, None]:
    """A new watch's events, without end. The first batch is empty and comes at once. Closing this removes the watch."""
    events, read = FileEvents([], 0, 0), partial(watches.read_watch, context, grant, key, watch, wait_s=WATCH_WAIT_S)
    try:
        yield events
        with _Cuts(context, key) as cuts:
            while True:
                try:
                    events = await cuts.giving_way(partial(read, offset=events.offset))
                except (Interrupted, Unavailable) as error:
                    await cuts.wait_after(error)
                else:
                    cuts.forget()
                    yield events
    finally:
        await shielded(_remove_watch(context, grant, key, watch))


async def _remove_watch(context: Context, grant: Grant, key: Key, watch: str) -> None:
    with suppress(BerthError):  # It then gives way to a later one.
        await require_unpaused(context, key)
        await watches.remove_watch(context, grant, key, watch)


class _SuspendAsked(Interrupted):
    pass


class _Cuts:
    """A follower lets go as soon as a suspend is asked for, which would otherwise wait for it to finish."""

    def __init__(self, context: Context, key: Key) -> None:
        self._context, self._key, self._count = context, key, 0
        self._waiting: asyncio.Timeout | None = None

    def __enter__(self) -> Self:
        self._watching = asyncio.create_task(self._watch())
        return self

    def __exit__(self, *_: object) -> None:
        self._watching.cancel()

    @property
    def _is_suspending(self) -> bool:
        actor = self._context.control.cluster.objects.get(self._key)
        return isinstance(actor, ActorRecord) and actor.suspend_asked

    async def _watch(self) -> None:
        with self._context.control.feed.subscribe(self._key) as changed:
            while await changed.wait():
                changed.clear()
                with suppress(Unavailable):
                    if self._is_suspending and self._waiting and not self._waiting.expired():
                        self._waiting.reschedule(0)

    async def giving_way(self, read: Callable[[], Awaitable[T]]) -> T:
        if self._is_suspending:
            raise _SuspendAsked
        try:
            async with asyncio.timeout(None) as self._waiting:
                return await read()
        except TimeoutError:
            raise _SuspendAsked from None
        finally:
            self._waiting = None

    def forget(self) -> None:
        self._count = 0

    async def wait_after(self, error: BerthError) -> None:
        """Until it is time to attach again. Raises if there is to be no further try."""
        if not isinstance(error, _SuspendAsked):
            self._count += 1
            if self._count > MAX_CUTS:
                raise error
            await asyncio.sleep(back_off_s(self._count, cap_s=5))
        with self._context.control.feed.subscribe(self._key) as changed:
            await require_unpaused(self._context, self._key)
            while self._is_suspending:
                await wait_and_clear(changed, POLL_INTERVAL_S)
                await require_unpaused(self._context, self._key)


async def require_unpaused(context: Context, key: Key) -> None:
    """A request that goes on from before a pause must not end it, even where a new one would."""
    for actor in await context.control.fetch([key]):
        if isinstance(actor, ActorRecord) and not actor.deleting:
            if actor.pause:
                raise Conflict(f"{key} has been paused. Resume it, and attach again.")
            return
    raise NotFound(f"{key} has been deleted.")
