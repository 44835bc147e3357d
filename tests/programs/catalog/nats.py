"""NATS, a server in Go, with nats-py. The list is a JetStream stream in files, and it calls out as a leaf node."""

from contextlib import suppress

import nats
from nats.errors import NoRespondersError
from nats.js.api import ConsumerConfig, DeliverPolicy

from tests.e2e.harness.waiting import PATIENCE_S
from tests.programs import outside
from tests.programs.install import DEBIAN
from tests.programs.program import Program

SERVER = DEBIAN / "usr/sbin/nats-server"
MONITOR_PORT = 8222

HUB = f"""
listen: "127.0.0.1:4222"
jetstream {{store_dir: ".", domain: hub}}
leafnodes {{listen: "{outside.HOST}:{outside.PORT}"}}
"""
LEAF = f"""
http: "127.0.0.1:{MONITOR_PORT}"
websocket {{port: $PORT, no_tls: true}}
jetstream {{store_dir: ".", domain: leaf}}
leafnodes {{remotes: [{{url: "nats://{outside.HOST}:{outside.PORT}"}}]}}
"""


class Nats(Program):
    peer = ("sh", "-c", f"echo '{HUB}' > hub.conf && exec {SERVER} --config hub.conf")

    @staticmethod
    def task():
        return {"command": [str(SERVER), "--config", "leaf.conf"], "files": {"leaf.conf": LEAF}, "ready": {"tcp": True}}

    async def connect(self, stack):
        endpoint = await self.actor.endpoint()
        self._nats = await nats.connect(
            endpoint.url.replace("http", "ws"),
            ws_connection_headers={name: [value] for name, value in endpoint.headers.items()},
            connect_timeout=PATIENCE_S,
            allow_reconnect=False,
        )
        stack.push_async_callback(self._nats.close)
        self._jetstream = self._nats.jetstream(timeout=PATIENCE_S)

    async def set_up(self):
        await self._jetstream.add_stream(name="entries")

    async def append(self, number):
        await self._jetstream.publish("entries", b"%d" % number)

    async def entries(self, start):
        count = (await self._jetstream.stream_info("entries")).state.messages
        config = ConsumerConfig(deliver_policy=DeliverPolicy.BY_START_SEQUENCE, opt_start_seq=start + 1)
        reader = await self._jetstream.subscribe("entries", stream="entries", config=config, ordered_consumer=True)
        numbers = [int((await reader.next_msg(None)).data) for _ in range(start, count)]
        await reader.unsubscribe()
        return numbers

    async def clients(self):
        endpoint = await self.actor.endpoint(MONITOR_PORT)
        async with self.library.get(f"{endpoint.url}/connz", headers=endpoint.headers) as response:
            return (await response.json())["num_connections"]

    async def call_out(self):
        with suppress(NoRespondersError):
            return b'"domain":"hub"' in (await self._nats.request("$JS.hub.API.INFO", timeout=PATIENCE_S)).data
        return False
