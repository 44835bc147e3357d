"""The API's port, on the event loop that the daemons use."""

import asyncio
import socket

import pytest
import uvloop

from berth.server.api.listener import accept, listen


@pytest.mark.parametrize("turns", range(12))
def test_a_protocol_is_never_left_with_a_connection_that_was_closed_behind_its_back(turns):
    open_transports = set()

    class Holder(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport
            open_transports.add(transport)

        def connection_lost(self, _):
            open_transports.remove(self.transport)

    async def stop_accepting_midway():
        with listen("127.0.0.1", 0) as port, socket.create_connection(port.getsockname()) as client:
            client.sendall(b"GET")
            accepting = asyncio.create_task(accept(port, Holder, None, plain_too=True))
            for _ in range(turns):
                await asyncio.sleep(0)
            accepting.cancel()
            for _ in range(10):
                await asyncio.sleep(0)
            for transport in list(open_transports):
                transport.write(b"reply")
                assert client.recv(5) == b"reply"
                transport.close()

    uvloop.run(stop_accepting_midway())
