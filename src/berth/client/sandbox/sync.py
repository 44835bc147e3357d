"""Actors and commands for the blocking client. Each method is its asynchronous twin's, run to its end."""

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from berth.client.mirror import Mirror, blocking, blocking_as, converted, iterating
from berth.client.sandbox.actors import AsyncActor, AsyncActors
from berth.client.sandbox.calls import Reader
from berth.client.sandbox.commands import AsyncCommand
from berth.client.sandbox.results import Output
from berth.client.transport.io import CHUNK_BYTES, run

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class Command(Mirror[AsyncCommand]):
    """Iterate over it for its output. In a `with` block, it is killed if it is still running at the end."""

    def __enter__(self) -> Self:
        run(self._twin.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        run(self._twin.__aexit__())

    def __iter__(self) -> Iterator[Output]:
        return self.output()

    @property
    def id(self) -> str:
        return self._twin.id

    @property
    def pid(self) -> int | None:
        return self._twin.pid

    @property
    def exit_code(self) -> int | None:
        """None until `wait`, `result` or the output has seen the end."""
        return self._twin.exit_code

    @property
    def timed_out(self) -> bool:
        return self._twin.timed_out

    @property
    def offset(self) -> int:
        """How much output has been read or lost. Reading goes on from here."""
        return self._twin.offset

    @property
    def lost_bytes(self) -> int:
        return self._twin.lost_bytes

    begin = blocking(AsyncCommand.begin)
    detach = converted(AsyncCommand.detach, lambda nothing: nothing)
    output = iterating(AsyncCommand.output)
    result = blocking(AsyncCommand.result)
    wait = blocking(AsyncCommand.wait)
    write = blocking(AsyncCommand.write)
    feed = blocking(AsyncCommand.feed)
    kill = blocking(AsyncCommand.kill)
    resize = blocking(AsyncCommand.resize)


class _RawFile(io.RawIOBase):
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        space = memoryview(buffer).cast("B")
        data = run(self._reader.read_some(len(space)))
        space[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._reader.close()
        super().close()


def _file(reader: Reader) -> io.BufferedReader:
    return io.BufferedReader(_RawFile(reader), CHUNK_BYTES)


def _actor(twin: AsyncActor) -> "Actor":
    return Actor(twin)


def _actors(twins: list[AsyncActor]) -> list["Actor"]:
    return [Actor(twin) for twin in twins]


class Actor(Mirror[AsyncActor]):
    """A name and no more, so it is never stale. Commands and files wake the actor, and keep it awake meanwhile."""

    @property
    def name(self) -> str:
        return self._twin.name

    @property
    def namespace(self) -> str:
        return self._twin.namespace

    exec = blocking(AsyncActor.exec)
    stream = converted(AsyncActor.stream, Command)
    start = blocking_as(AsyncActor.start, Command)
    attach = converted(AsyncActor.attach, Command)
    commands = blocking(AsyncActor.commands)

    read_file = blocking(AsyncActor.read_file)
    read_range = blocking(AsyncActor.read_range)
    read_text = blocking(AsyncActor.read_text)
    open = blocking_as(AsyncActor.open, _file)
    write_file = blocking(AsyncActor.write_file)
    list_files = blocking(AsyncActor.list_files)
    make_folder = blocking(AsyncActor.make_folder)
    remove = blocking(AsyncActor.remove)
    upload = blocking(AsyncActor.upload)
    download = blocking(AsyncActor.download)

    info = blocking(AsyncActor.info)
    suspend = blocking(AsyncActor.suspend)
    resume = blocking(AsyncActor.resume)
    keep_awake = blocking(AsyncActor.keep_awake)
    fork = blocking_as(AsyncActor.fork, _actor)
    snapshot = blocking(AsyncActor.snapshot)
    delete_snapshot = blocking(AsyncActor.delete_snapshot)
    rollback = blocking(AsyncActor.rollback)
    delete = blocking(AsyncActor.delete)

    token = blocking(AsyncActor.token)
    endpoint = blocking(AsyncActor.endpoint)
    url = blocking(AsyncActor.url)


class Actors(Mirror[AsyncActors]):
    create = blocking_as(AsyncActors.create, _actor)
    get = blocking_as(AsyncActors.get, _actor)
    named = converted(AsyncActors.named, _actor)
    list = blocking_as(AsyncActors.list, _actors)
