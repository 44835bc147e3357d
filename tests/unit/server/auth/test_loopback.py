"""Plain HTTP on loopback is for a port that the client's own user, or root, holds."""

import asyncio
import os
import socket

import pytest

from berth.agent.link.http import ServerClient
from berth.model.errors import Unavailable
from berth.net.addresses import ServerAddress


@pytest.mark.skipif(os.geteuid() != 0, reason="takes root to act as another user")
@pytest.mark.parametrize(("uid", "gets_it"), [(0, True), (1234, False)])
async def test_another_users_program_on_the_port_is_sent_no_token(rig, uid, gets_it):
    received = []

    async def listen(reader, writer):
        received.append(await reader.read(65536))
        writer.close()

    sock = socket.create_server(("127.0.0.1", 0))
    os.fchown(sock.fileno(), uid, -1)
    url, agent = f"http://127.0.0.1:{sock.getsockname()[1]}", ServerClient()
    async with await asyncio.start_server(listen, sock=sock):
        with pytest.raises(Unavailable):
            await rig.user(rig.admin_token, url).status()
        with pytest.raises(Exception, match=r"(?i)connect"):
            await agent.open_socket(ServerAddress.parse(url), rig.admin_token, "/v1/link")
        await agent.close()

    assert len(received) >= 2
    assert {rig.admin_token.encode() in data for data in received} == {gets_it}


async def test_a_server_whose_owner_is_not_known_is_reached_over_tls(rig, monkeypatch):
    monkeypatch.setattr("berth.net.trust.owner_of", lambda _: None)
    assert (await rig.user(rig.admin_token, f"http://{rig.address}").status())["version"]
