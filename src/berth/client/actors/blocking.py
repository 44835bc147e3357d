"""Actors and commands for the blocking client. Each method is the asynchronous class's, run to its end."""

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self, TypeVar

from berth.client.actors.actors import AsyncActor, AsyncActors
from berth.client.actors.commands import AsyncCommand
from berth.client.actors.files import AsyncFileAccess
from berth.client.actors.results import FileEvent, Output
from berth.client.actors.watches import AsyncFileWatch
from berth.client.blocking import Blocking, blocking, blocking_as, converted, forwarded, iterating
from berth.client.transport.io import CHUNK_BYTES, run
from berth.client.transport.response import Response

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class Command(Blocking[AsyncCommand]):
    """Iterate over it for its output. In a `with` block, it is killed if it is still running at the end."""

    def __enter__(self) -> Self:
        run(self._wrapped.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        run(self._wrapped.__aexit__())

    def __iter__(self) -> Iterator[Output]:
        return self.output()

    id: str = forwarded("id")
    pid: int | None = forwarded("pid")
    exit_code: int | None = forwarded("exit_code")
    """None until `wait`, `result` or the output has seen the end."""
    timed_out: bool = forwarded("timed_out")
    out_of_memory: bool = forwarded("out_of_memory")
    offset: int = forwarded("offset")
    """How much output has been read or lost. Reading goes on from here."""
    lost_bytes: int = forwarded("lost_bytes")

    begin = blocking(AsyncCommand.begin)
    detach = converted(AsyncCommand.detach, lambda nothing: nothing)
    output = iterating(AsyncCommand.output)
    result = blocking(AsyncCommand.result)
    wait = blocking(AsyncCommand.wait)
    write = blocking(AsyncCommand.write)
    feed = blocking(AsyncCommand.feed)
    kill = blocking(AsyncCommand.kill)
    resize = blocking(AsyncCommand.resize)


class FileWatch(Blocking[AsyncFileWatch]):
    """Iterate over it within a `with` block. It keeps the actor awake only while a call waits for events."""

    def __enter__(self) -> Self:
        run(self._wrapped.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        run(self._wrapped.__aexit__())

    def __iter__(self) -> Iterator[FileEvent]:
        return self.events()

    events = iterating(AsyncFileWatch.events)
    poll = blocking(AsyncFileWatch.poll)


class _RawFile(io.RawIOBase):
    def __init__(self, response: Response) -> None:
        self._response = response

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        space = memoryview(buffer).cast("B")
        data = run(self._response.read_some(len(space)))
        space[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._response.close()
        super().close()


def _as_file(response: Response) -> io.BufferedReader:
    return io.BufferedReader(_RawFile(response), CHUNK_BYTES)


_Async = TypeVar("_Async", bound=AsyncFileAccess, covariant=True)


class FileAccess(Blocking[_Async]):
    """What an actor and a volume have in common."""

    read_file = blocking(AsyncFileAccess.read_file)
    read_text = blocking(AsyncFileAccess.read_text)
    open = blocking_as(AsyncFileAccess.open, _as_file)
    write_file = blocking(AsyncFileAccess.write_file)
    list_files = blocking(AsyncFileAccess.list_files)
    make_folder = blocking(AsyncFileAccess.make_folder)
    remove = blocking(AsyncFileAccess.remove)
    upload = blocking(AsyncFileAccess.upload)
    download = blocking(AsyncFileAccess.download)


def _actor(actor: AsyncActor) -> "Actor":
    return Actor(actor)


def _actors(actors: list[AsyncActor]) -> list["Actor"]:
    return [Actor(actor) for actor in actors]


class Actor(FileAccess[AsyncActor]):
    """A name and no more, so it is never stale. Commands and files wake the actor, and keep it awake meanwhile."""

    name: str = forwarded("name")
    namespace: str = forwarded("namespace")

    exec = blocking(AsyncActor.exec)
    stream = converted(AsyncActor.stream, Command)
    start = blocking_as(AsyncActor.start, Command)
    attach = converted(AsyncActor.attach, Command)
    commands = blocking(AsyncActor.commands)

    run_code = blocking(AsyncActor.run_code)
    create_context = blocking(AsyncActor.create_context)
    contexts = blocking(AsyncActor.contexts)
    restart_context = blocking(AsyncActor.restart_context)
    remove_context = blocking(AsyncActor.remove_context)

    read_range = blocking(AsyncActor.read_range)
    stat = blocking(AsyncActor.stat)
    move = blocking(AsyncActor.move)
    watch = converted(AsyncActor.watch, FileWatch)

    info = blocking(AsyncActor.info)
    usage = blocking(AsyncActor.usage)
    suspend = blocking(AsyncActor.suspend)
    pause = blocking(AsyncActor.pause)
    set_deadline = blocking(AsyncActor.set_deadline)
    resume = blocking(AsyncActor.resume)
    keep_awake = blocking(AsyncActor.keep_awake)
    set_outbound = blocking(AsyncActor.set_outbound)
    wake_in = blocking(AsyncActor.wake_in)
    cancel_alarm = blocking(AsyncActor.cancel_alarm)
    save = blocking(AsyncActor.save)
    fork = blocking_as(AsyncActor.fork, _actor)
    snapshot = blocking(AsyncActor.snapshot)
    delete_snapshot = blocking(AsyncActor.delete_snapshot)
    rollback = blocking(AsyncActor.rollback)
    delete = blocking(AsyncActor.delete)

    token = blocking(AsyncActor.token)
    endpoint = blocking(AsyncActor.endpoint)
    url = blocking(AsyncActor.url)


class Actors(Blocking[AsyncActors]):
    create = blocking_as(AsyncActors.create, _actor)
    get = blocking_as(AsyncActors.get, _actor)
    named = converted(AsyncActors.named, _actor)
    list = blocking_as(AsyncActors.list, _actors)
