"""A volume's files. Nothing is woken, paths start at the volume's own folder, and no link in it is followed."""

from berth.client.actors.blocking import FileAccess
from berth.client.actors.calls import ActorCalls
from berth.client.actors.files import AsyncFileAccess
from berth.client.api import Json, object_path
from berth.client.blocking import blocking, forwarded
from berth.client.transport.requests import Transport
from berth.model.names import Kind


class AsyncVolume(AsyncFileAccess):
    """Reading works at any time. Writing raises `Conflict` while a task may be writing."""

    def __init__(
        self, transport: Transport, name: str, namespace: str | None, allow_stale: bool, discard_memory: bool
    ) -> None:
        self.name, self.namespace = name, transport.namespace(namespace)
        word, slash, rest = name.partition("/")
        holder, _, part = rest.partition("/")
        path = object_path(word, holder) if slash else object_path(Kind.VOLUME, name)
        query = {"part": part or None, "stale": allow_stale, "discardMemory": discard_memory}
        self._calls = ActorCalls(transport, name, namespace, f"{path}/volume", query)

    def __repr__(self) -> str:
        return f"AsyncVolume({self.name!r}, namespace={self.namespace!r})"

    async def source(self) -> Json:
        """Where reads go now: `node`, or else the copy of `copiedAt`. `stale` says why that may be out of date."""
        return dict(await self._calls.repeatable("GET", "/source", {}))


class Volume(FileAccess[AsyncVolume]):
    """Reading works at any time. Writing raises `Conflict` while a task may be writing."""

    name: str = forwarded("name")
    namespace: str = forwarded("namespace")

    source = blocking(AsyncVolume.source)
