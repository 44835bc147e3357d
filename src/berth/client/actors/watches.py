"""A watch on a folder in an actor. The actor keeps its events, so it reads on after a suspend or a restart."""

import os
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Self

from berth.client.actors.calls import ActorCalls
from berth.client.actors.results import FileEvent, path_below
from berth.client.api import Json
from berth.model.errors import BerthError, Expired, Invalid

_MAX_WAIT_S = 30
_CLOSE_TIMEOUT_S = 5.0
_MAX_CUTS = 5


class AsyncFileWatch:
    """Iterate over it within a `with` block. It keeps the actor awake only while a call waits for events."""

    def __init__(self, calls: ActorCalls, query: Json) -> None:
        self._calls, self._query = calls, query
        self._route: str | None = None
        self._offset = 0

    async def __aenter__(self) -> Self:
        reply = await self._calls.repeatable("POST", "/watches", self._query)
        with self._calls.parsing():
            self._route, self._offset = f"/watches/{bytes.fromhex(reply['id']).hex()}", 0
        return self

    async def __aexit__(self, *_: object) -> None:
        route, self._route = self._route, None
        if route:
            with suppress(BerthError):  # It then gives way to a later watch.
                await self._calls.transport.io.shield(self._calls.json("DELETE", route, {}, None, _CLOSE_TIMEOUT_S))

    def __aiter__(self) -> AsyncGenerator[FileEvent, None]:
        return self.events()

    async def events(self) -> AsyncGenerator[FileEvent, None]:
        """Each change as it comes, without end."""
        while True:
            for event in await self.poll(wait_s=_MAX_WAIT_S):
                yield event

    async def poll(self, *, wait_s: int = 0) -> list[FileEvent]:
        """The changes since the last call. If there are none, it waits for one for up to `wait_s`, at most 60.

        It raises `Expired` once if more happened than the actor keeps, and then goes on from the present.
        """
        reply, folder = await self._read(wait_s), os.fsdecode(self._query["path"])
        with self._calls.parsing():
            self._offset, lost = int(reply["offset"]), int(reply["lost"])
            events = [_event(folder, item) for item in reply["items"]]
        if lost:
            raise Expired(f"{lost + len(events):,} changes in {folder!r} came too fast to be kept. List it again.")
        return events

    async def _read(self, wait_s: int) -> Json:
        if self._route is None:
            raise Invalid("The watch is not open. Use it within a `with` block.")
        cuts = 0
        while True:
            try:
                return dict(await self._calls.repeatable("GET", self._route, {"offset": self._offset, "wait": wait_s}))
            except BerthError as error:  # A suspend under a read fails it, with no code of its own.
                if type(error) is not BerthError or (cuts := cuts + 1) > _MAX_CUTS:
                    raise


def _event(folder: str, item: Json) -> FileEvent:
    name = item["name"]
    return FileEvent(item["type"], name, folder if name == "." else path_below(folder, name))
