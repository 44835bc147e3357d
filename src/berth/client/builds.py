"""Building an image from a Dockerfile, and saving an actor as a template."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from berth.client.api import Json, object_path
from berth.client.packing import pack_files
from berth.client.transport.requests import RESPONSE_TIMEOUT_S, Transport
from berth.formats.dockerfile.context import Ignored, files_for
from berth.formats.dockerfile.recipe import MAX_BYTES, UPLOAD, read_dockerfile
from berth.model.api.builds import Recipe
from berth.model.errors import BerthError, Invalid
from berth.model.names import Kind

OnLine = Callable[[Json], object]

_WAIT_S = 20
_UPLOAD_TIMEOUT_S = 10 * RESPONSE_TIMEOUT_S


async def build(
    transport: Transport,
    name: str,
    namespace: str | None,
    folder: Path,
    dockerfile: Path,
    arguments: Mapping[str, str],
    target: str | None,
    options: Mapping[str, Any],
    on_line: OnLine,
) -> Json:
    try:
        with dockerfile.open("rb") as file:
            stages, sources, warnings = read_dockerfile(file.read(MAX_BYTES + 1), dockerfile.name, arguments, target)
    except OSError as error:
        raise Invalid(f"{dockerfile} cannot be read: {error.strerror}. Name the Dockerfile with -f.") from None
    recipe, files = (
        Recipe(stages=tuple(stages), **options),
        files_for(folder, sources, Ignored.read(folder, dockerfile)),
    )
    for warning in warnings:
        on_line({"text": warning})
    made = await transport.call("POST", f"{object_path(Kind.IMAGE, name)}/builds", {"namespace": namespace})
    calls = _Calls(transport, made, namespace)
    try:
        if sources:
            await calls.upload(pack_files(files))
        await calls.start(recipe)
    except BaseException:
        await transport.io.shield(calls.cancel())
        raise
    return await calls.follow(on_line)


async def save(transport: Transport, actor: str, namespace: str | None, template: str) -> None:
    query = {"namespace": namespace, "template": template}
    made = await transport.call("POST", f"{object_path(Kind.ACTOR, actor)}/save", query)
    await _Calls(transport, made, namespace).follow(lambda _: None)


class _Calls:
    """Those of one build."""

    def __init__(self, transport: Transport, made: Json, namespace: str | None) -> None:
        self._transport, self._query = transport, {"namespace": namespace}
        self._path = f"{object_path(Kind.IMAGE, made['image'])}/builds/{made['id']}"

    async def upload(self, archive: Iterator[bytes]) -> None:
        async def body() -> AsyncIterator[bytes]:
            while chunk := await self._transport.io.offload(lambda: next(archive, b"")):
                yield chunk

        query = self._query | {"name": UPLOAD}
        async with await self._transport.open("PUT", f"{self._path}/files", query, body(), _UPLOAD_TIMEOUT_S) as reply:
            await reply.json()

    async def start(self, recipe: Recipe) -> None:
        await self._transport.call("POST", f"{self._path}/start", self._query, msgspec.json.encode(recipe))

    async def cancel(self) -> None:
        with suppress(BerthError):
            await self._transport.call("DELETE", self._path, self._query)

    async def follow(self, on_line: OnLine) -> Json:
        offset = 0
        try:
            while True:
                shown: Json = await self._transport.call(
                    "GET", self._path, {**self._query, "offset": offset, "wait": _WAIT_S}
                )
                offset, lines = shown.pop("offset"), shown.pop("lines")
                for line in lines:
                    on_line(line)
                if not lines and shown["state"] == "Failed":
                    raise BerthError(shown["message"])
                if not lines and shown["state"] == "Succeeded":
                    return shown
        except KeyboardInterrupt:
            await self.cancel()
            raise
