"""Telling a stopped server from a slow reply, for a client that has other servers to try.

The kernel accepts connections and bytes for a stopped process, so only an answer shows that a server is there.
"""

from collections.abc import Awaitable, Callable

from berth.client.transport.connection import Connection
from berth.client.transport.io import Wire
from berth.net import trust

QUIET_S = 3.0
"""After each such silence the server is asked, on another connection, whether it is still there."""

NO_LEADER = "it knows of no leader; the database may be down"


async def require_leader(connection: Connection, timeout_s: float) -> None:
    """Ask for what needs no token, and only a leader gives. If that fails the connection is closed."""
    connection.timeout_s = timeout_s
    try:
        if await connection.request("GET", trust.AUTHORITY_PATH, {}) != 200:
            raise ConnectionError(NO_LEADER)
        await connection.read_all(trust.MAX_AUTHORITY_BYTES)
    except BaseException:
        connection.close()
        raise


class WatchedWire:
    def __init__(self, wire: Wire, probe: Callable[[], Awaitable[Connection]]) -> None:
        self._wire, self._probe = wire, probe

    async def send(self, data: bytes, timeout_s: float | None) -> None:
        await self._wire.send(data, timeout_s)

    async def receive(self, timeout_s: float | None) -> bytes:
        while timeout_s is None or timeout_s > QUIET_S:
            try:
                return await self._wire.receive(QUIET_S)
            except TimeoutError as error:
                if error.errno:  # The kernel's, which has given the connection up.
                    raise
            try:
                (await self._probe()).close()
            except OSError:
                if (late := self._wire.receive_now()) is None:
                    raise
                return late
            timeout_s = timeout_s and timeout_s - QUIET_S
        return await self._wire.receive(timeout_s)

    def receive_now(self) -> bytes | None:
        return self._wire.receive_now()

    def close(self) -> None:
        self._wire.close()
