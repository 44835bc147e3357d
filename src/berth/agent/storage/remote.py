"""What uploads and downloads have in common: calls to the server, and how they fail."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager

import aiohttp
import msgspec

from berth.agent.link.http import describe_error
from berth.model.errors import BerthError
from berth.system.cancellation import uninterrupted

REMOTE_ERRORS = (aiohttp.ClientError, ConnectionError, TimeoutError, EOFError, BerthError)
"""Those of the server, its store or the network, and not of this node's disk."""
TRANSIENT_ERRORS = (*REMOTE_ERRORS, OSError)
_MAX_ERROR_BYTES = 4096

Request = Callable[..., AbstractAsyncContextManager[aiohttp.ClientResponse]]


async def end(tasks: Iterable[asyncio.Task[None]]) -> None:
    if running := [task for task in tasks if task.cancel()]:
        await uninterrupted(asyncio.gather(*running, return_exceptions=True))


async def error_message(reply: aiohttp.ClientResponse) -> str:
    try:
        return str(msgspec.json.decode(await reply.content.read(_MAX_ERROR_BYTES))["error"]["message"])
    except (msgspec.DecodeError, UnicodeError, LookupError, TypeError):
        return f"The server answered with HTTP status {reply.status}."


def describe(error: Exception) -> str:
    return "the transfer stalled" if isinstance(error, TimeoutError) else describe_error(error)
