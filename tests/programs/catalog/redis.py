"""Redis, with redis-py. It calls out as a replica, which loses its own writes if it ever has to synchronise anew."""

from redis.asyncio import Redis as Client
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from tests.programs import outside, websockify
from tests.programs.install import DEBIAN
from tests.programs.program import Program

BIN = DEBIAN / "usr/bin"
ONCE = {"single_connection_client": True, "retry": Retry(NoBackoff(), 0), "socket_timeout": None}


class Redis(Program):
    peer = (
        *(f"{BIN}/redis-server", "--bind", outside.HOST, "--port", str(outside.PORT)),
        *("--protected-mode", "no", "--repl-diskless-sync-delay", "0"),
    )

    @staticmethod
    def task():
        return {
            "command": [f"{BIN}/redis-server", "--appendonly", "yes", "--replica-read-only", "no"],
            "companions": [websockify.companion(6379)],
            "ready": {"exec": [f"{BIN}/redis-cli", "ping"], "timeout": "30s"},
        }

    async def connect(self, stack):
        port = await websockify.local_port(self, stack)
        self._redis = await stack.enter_async_context(Client(host="127.0.0.1", port=port, **ONCE))

    async def set_up(self):
        await self._redis.replicaof(outside.HOST, outside.PORT)

    async def append(self, number):
        await self._redis.rpush("entries", number)

    async def entries(self, start):
        return list(map(int, await self._redis.lrange("entries", start, -1)))

    async def clients(self):
        return len(await self._redis.client_list("normal"))

    async def call_out(self):
        async with Client(host=outside.HOST, port=outside.PORT, **ONCE) as primary:
            await primary.incr("calls")
            return await primary.wait(1, 1000) == 1  # Its replica has acknowledged that.
