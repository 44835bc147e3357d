"""What a server does with a connection while it does not lead: pass its bytes to the leader, or answer 503.

It reads none of them, so calls, streams and WebSockets are all alike, and the leader checks their tokens.
"""

import asyncio
import json
import ssl
from contextlib import suppress

from berth.model.errors import Unavailable
from berth.model.timeouts import stretched
from berth.net.addresses import ServerAddress
from berth.net.trust import AUTHORITY_PATH, SERVER_NAME
from berth.store.leadership import Leader

CONNECT_TIMEOUT_S = stretched(2.0)
LINGER_S = 2.0
CHUNK_BYTES = 256 * 1024

_NO_LEADER = (
    "No server leads at the moment: the database is out of reach, or another server is taking over. "
    "Running tasks are not affected, and nothing was changed. Try again."
)
_BODY = json.dumps({"error": {"code": Unavailable.code, "message": _NO_LEADER}})
_REFUSAL = (
    "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
    f"Connection: close\r\nContent-Length: {len(_BODY)}\r\n\r\n{_BODY}"
).encode()


class Forwarder:
    def __init__(self, trusted: ssl.SSLContext) -> None:
        self._trusted = trusted
        self._leader: Leader | None = None
        self._open: set[asyncio.Task[None]] = set()

    def follow(self, leader: Leader | None) -> None:
        """A change cuts every connection, since a leader that was stopped would never close them."""
        if leader != self._leader:
            for task in self._open if self._leader else ():
                task.cancel()
            self._leader = leader

    async def leader_answers(self) -> bool:
        """Whether a connection that was forwarded now would be served."""
        with suppress(OSError):
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                if upstream := await self._dial():
                    from_leader, to_leader = upstream
                    try:
                        to_leader.write(f"GET {AUTHORITY_PATH} HTTP/1.1\r\nHost: {SERVER_NAME}\r\n\r\n".encode())
                        return (await from_leader.readline()).startswith(b"HTTP/1.1 200")
                    finally:
                        _abort(to_leader)
        return False

    def protocol(self) -> asyncio.BaseProtocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(CHUNK_BYTES), self._accept)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve(reader, writer))
        self._open.add(task)
        task.add_done_callback(self._open.discard)

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        try:
            if upstream := await self._dial():
                await _pump(from_client, to_client, *upstream)
            else:
                await _refuse(from_client, to_client)
        except OSError:
            _abort(to_client)
        except asyncio.CancelledError:
            _abort(to_client)
            raise
        finally:
            to_client.close()

    async def _dial(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        if self._leader:
            host, port, _ = ServerAddress.parse(self._leader.address)
            with suppress(OSError):
                async with asyncio.timeout(CONNECT_TIMEOUT_S):
                    return await asyncio.open_connection(
                        host, port, ssl=self._trusted, server_hostname=SERVER_NAME, limit=CHUNK_BYTES
                    )
        return None


async def _refuse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # Closing with bytes unread would reset the connection, and lose the reply.
    with suppress(TimeoutError):
        async with asyncio.timeout(LINGER_S):
            if await reader.read(CHUNK_BYTES) and not writer.is_closing():
                writer.write(_REFUSAL)
            while await reader.read(CHUNK_BYTES):
                pass


async def _pump(
    from_client: asyncio.StreamReader,
    to_client: asyncio.StreamWriter,
    from_leader: asyncio.StreamReader,
    to_leader: asyncio.StreamWriter,
) -> None:
    async def upward() -> None:
        with suppress(OSError):
            await _copy(from_client, to_leader)
        to_leader.close()

    sending = asyncio.create_task(upward())
    try:
        await _copy(from_leader, to_client)
    finally:
        sending.cancel()
        _abort(to_leader)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while (data := await reader.read(CHUNK_BYTES)) and not writer.is_closing():
        writer.write(data)
        await writer.drain()


def _abort(writer: asyncio.StreamWriter) -> None:
    if not writer.is_closing():
        writer.transport.abort()
