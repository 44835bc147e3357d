"""A sandbox's port forwards, on a host that refuses new connections from every interface but loopback, as ufw does."""

import asyncio
import subprocess
from contextlib import closing

import pytest

from berth.agent.runtimes.gvisor.network import namespace
from berth.agent.runtimes.gvisor.network.redirect import LoopbackRedirect
from tests.contract.node import eventually
from tests.e2e.harness.network import Network

pytestmark = pytest.mark.gvisor

FIREWALL = """
table inet firewall {
    chain input {
        type filter hook input priority 0
        iifname lo accept
        ct state established,related accept
        reject with tcp reset
    }
}
"""


def nft(*words, given=None):
    return subprocess.run(["nft", *words], input=given, text=True, stdout=subprocess.PIPE, check=True).stdout


@pytest.fixture
def _firewalled():
    with Network():
        nft("--file", "-", given=FIREWALL)
        yield


async def echo(reader, writer):
    writer.write(await reader.readexactly(300_000))
    writer.close()


@pytest.mark.usefixtures("_firewalled")
async def test_port_forwards_pass_a_firewall_for_as_long_as_the_agent_redirects_them(gvisor):
    async with await asyncio.start_server(echo, "127.0.0.1", 0) as forward:
        port = forward.sockets[0].getsockname()[1]
        call = (
            f"import socket; forward = socket.create_connection(('198.19.0.1', {port})); "
            "forward.sendall(bytes(300_000)); print(len(forward.makefile('rb').read()))"
        )

        async def calling():
            attempt = await gvisor.start(
                gvisor.launch("python3", "-S", "-c", call).completed({}, forwarded_ports=(port,))
            )
            await gvisor.runtime.wait(attempt)
            return gvisor.log(attempt)

        assert "Connection refused" in await calling()
        with closing(LoopbackRedirect(gvisor.home.installation)) as redirect:
            await redirect.ensure()
            assert await calling() == "300000\n"
    await eventually(lambda: nft("list", "tables") == "table inet firewall\n")


@pytest.mark.usefixtures("_firewalled")
async def test_a_call_is_refused_at_once_where_a_netdev_table_cannot_refuse(gvisor, monkeypatch):
    monkeypatch.setattr(namespace, "_REFUSALS", "what this kernel does not take\n")
    call = "import socket; socket.create_connection(('203.0.113.7', 80), timeout=30)"
    assert "Connection refused" in (await gvisor.run("python3", "-S", "-c", call))[1]
