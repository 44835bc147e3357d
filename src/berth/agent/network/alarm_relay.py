"""Where an actor sets its own alarms: plain HTTP on the node's loopback, passed on to the server in the node's name.

Each attempt has a URL of its own, which is its credential and allows nothing else. It is signed with a key in the
node's folder, so it outlasts the agent.
"""

import asyncio
import hmac
import json
import logging
import re
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl

import aiohttp

from berth.agent.link.http import describe_error
from berth.agent.link.uplink import Uplink
from berth.model.errors import BerthError, Invalid, NotFound, Unavailable
from berth.model.timeouts import stretched
from berth.net.addresses import LOOPBACK
from berth.system.cancellation import TaskSet
from berth.system.files import replace_file

log = logging.getLogger(__name__)

MAX_CONNECTIONS, MAX_PER_ADDRESS = 256, 32
"""Each sandbox has an address of its own. One more connection is closed at once."""
MAX_HEAD_BYTES = 16 * 1024
TIMEOUT_S = stretched(10.0)

_KEY_FILE = "alarms.key"
_REQUEST = re.compile(rb"(GET|POST|DELETE) /(\w+)\.(\w+)(?:\?([!-~]*))? HTTP/1\.[01]\r\n")


class AlarmRelay:
    def __init__(self, folder: Path, uplink: Uplink, restored: Callable[[str], Awaitable[None]]) -> None:
        """`restored` returns once an attempt's memory is known to be whole, and so may have effects outside."""
        self._key_file, self._uplink, self._restored = folder / _KEY_FILE, uplink, restored
        self._calls, self._open = TaskSet(log), Counter[str]()

    def url(self, port: int, attempt: str) -> str:
        return f"http://{LOOPBACK}:{port}/{attempt}.{self._signature(attempt)}"

    async def listen(self, bind_host: str, port: int) -> asyncio.Server:
        return await asyncio.start_server(self._accept, bind_host, port, limit=MAX_HEAD_BYTES)

    async def close(self) -> None:
        await self._calls.close()

    @cached_property
    def _key(self) -> bytes:
        if not self._key_file.exists():
            replace_file(self._key_file, secrets.token_bytes(32), durable=True)
        return self._key_file.read_bytes()

    def _signature(self, attempt: str) -> str:
        return hmac.digest(self._key, attempt.encode(), "sha256")[:16].hex()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        address = (writer.get_extra_info("peername") or [""])[0]
        if len(self._calls) >= MAX_CONNECTIONS or self._open[address] >= MAX_PER_ADDRESS:
            writer.close()
        else:
            self._open[address] += 1
            self._calls.start(self._serve(reader, writer, address))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, address: str) -> None:
        try:
            with closing(writer), suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), TIMEOUT_S)
                try:
                    status, body = await self._pass_on(head)
                except BerthError as error:
                    status = error.http_status
                    body = json.dumps({"error": {"code": error.code, "message": error.message}}).encode()
                fields = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close\r\n"
                writer.write(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{fields}\r\n".encode() + body)
        finally:
            self._open -= Counter([address])

    async def _pass_on(self, head: bytes) -> tuple[int, bytes]:
        if not (request := _REQUEST.match(head)):
            raise Invalid("Send GET, POST or DELETE to the URL in the file `alarms`, with only a query added to it.")
        method, attempt, signature, query = (part.decode() for part in request.groups(b""))
        if not hmac.compare_digest(signature, self._signature(attempt)):
            raise NotFound("That is no actor's URL on this node. It changes at each wake, so read it at each use.")
        route, fields = f"/v1/attempts/{attempt}/alarms", parse_qsl(query, keep_blank_values=True)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                await self._restored(attempt)
                async with self._uplink.request(method, route, params=fields) as reply:
                    return reply.status, await reply.read()
        except (aiohttp.ClientError, OSError) as error:
            raise Unavailable(f"The server is out of reach ({describe_error(error)}). Try again.") from None
