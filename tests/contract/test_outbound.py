"""Where a sandbox may call, in the world of `world`."""

import asyncio

import pytest

from berth.agent.linux.spawn import TOOL_ENVIRONMENT
from berth.agent.runtimes.common import forbidden
from berth.model.spec.tasks import PUBLIC, Outbound
from tests import hosts
from tests.contract.node import eventually, kill
from tests.contract.test_gvisor import full_pool, spare_folders
from tests.contract.world import (
    ALLOW,
    ANSWERED,
    FAR,
    LINK_LOCAL,
    NEAR,
    NODE,
    OTHER,
    PORT,
    PRIVATE,
    REFUSED,
    UDP,
    UNKNOWN,
    call,
    comes_to,
    pid_of,
)

pytestmark = pytest.mark.gvisor


@pytest.fixture
async def node(world, new_node):
    return await new_node("gvisor")


@pytest.mark.slow
async def test_each_wake_has_its_own_rule_and_takes_a_spare_whatever_that_is(node, world):
    golden = await node.actor()
    assert [await call(node, golden, *to) for to in ([FAR], [FAR, UDP], ["far.test"])] == [REFUSED, REFUSED, UNKNOWN]
    assert not pid_of(node, "slirp4netns")
    snapshot = await node.suspend(golden)
    pool = await full_pool(node)

    some = await node.actor("some", snapshot, outbound=Outbound(allow=("203.0.113.0/25",)))
    assert len(pool & spare_folders(node)) == len(pool) - 1
    assert [await call(node, some, *to) for to in ([FAR], [FAR, UDP], ["far.test"])] == [ANSWERED, ANSWERED, UNKNOWN]
    assert world.asked == []
    assert [await call(node, some, *to) for to in ([OTHER], [OTHER, UDP], [NEAR, UDP, 53])] == [REFUSED] * 3
    assert await call(node, some, FAR, 1, PORT + 1) == REFUSED
    await node.ask(some, f"memory.append(socket.create_connection(({FAR!r}, {PORT})))")
    snapshot = await node.suspend(some)

    nameless = await node.actor("nameless", snapshot, outbound=Outbound(allow=ALLOW.allow, dns=False))
    assert [await call(node, nameless, to) for to in (OTHER, "far.test")] == [ANSWERED, UNKNOWN]
    assert await call(node, await node.actor("denied", snapshot), FAR) == REFUSED


@pytest.mark.parametrize("resolver", [NEAR, NODE])
@pytest.mark.slow
async def test_a_jobs_first_step_can_be_a_large_call_by_name(node, world, resolver):
    world.resolv_conf.write_text(f"nameserver {resolver}\n")
    node.runtime.forbid({resolver})
    program = f"""
import os, socket, threading
caller, sent = socket.create_connection(("far.test", {PORT})), os.urandom(4 << 20)
threading.Thread(target=caller.sendall, args=[sent]).start()
print(caller.makefile("rb").read(len(sent)) == sent)
"""
    ending, output = await node.run("python3", "-S", "-c", program, outbound=ALLOW)
    assert (ending.code, output) == (0, "True\n")
    await eventually(lambda: not hosts.links(node.home.installation))


async def test_allow_opens_neither_the_host_a_neighbour_nor_a_private_or_link_local_address(node, world):
    with_the_node = Outbound(allow=(PUBLIC, f"{NODE}/32"))
    actor, neighbour = await asyncio.gather(node.actor(outbound=with_the_node), node.actor(outbound=ALLOW))
    world.on_node("ip", "address", "add", "192.0.2.9/32", "dev", "switch")
    world.on_node("nft", "flush", "ruleset")
    for host in (NODE, "192.0.2.9", LINK_LOCAL, "198.19.0.1", "198.19.1.2", "198.19.1.3"):
        assert await call(node, actor, host) == REFUSED, host
        await node.ask(actor, f"reaches({host!r}, {PORT}, socket.SOCK_DGRAM)")
    assert {await call(node, actor, host, kind) for host in (LINK_LOCAL, NEAR, *PRIVATE) for kind in (1, UDP)} == {
        REFUSED
    }
    assert await call(node, actor, node.addresses[neighbour].host, 1, node.addresses[neighbour].port) == REFUSED
    assert await call(node, actor, FAR, UDP) == ANSWERED
    with pytest.raises(BlockingIOError):
        world.node_udp.recv(99)


@pytest.mark.slow
async def test_forbidden_hosts_change_under_a_sandbox_that_is_frozen_or_adopted(node, world, monkeypatch):
    monkeypatch.setattr(forbidden, "REFRESH_S", 0.05)
    node.runtime.forbid({"far.test", "nowhere.test", "::1"})
    with_near = Outbound(allow=(PUBLIC, f"{NEAR}/32"))
    actor = await node.actor(outbound=with_near)
    assert await call(node, actor, NEAR) == ANSWERED
    assert [await call(node, actor, host) for host in (FAR, OTHER)] == [REFUSED, ANSWERED]
    world.names["far.test"] = OTHER
    await comes_to(REFUSED, node, actor, OTHER)

    node.runtime.freeze(actor)
    node.runtime.forbid({NEAR})
    node.runtime.thaw(actor)
    await comes_to(ANSWERED, node, actor, FAR)
    await node.ask(actor, f"memory.append(socket.create_connection(({FAR!r}, {PORT})))")

    await node.restart()
    await node.runtime.adopt(node.launches[actor])
    assert await node.ask(actor, "memory[0].send(b'still') and memory[0].recv(9)") == b"still"
    newcomer = await node.actor(outbound=with_near)
    assert [await call(node, each, NEAR) for each in (actor, newcomer)] == [REFUSED, REFUSED]
    node.runtime.forbid({FAR})
    await comes_to(REFUSED, node, actor, FAR)
    node.runtime.freeze(actor)


@pytest.mark.parametrize(("victim", "partner"), [("nft", "slirp4netns"), ("slirp4netns", "nft")])
@pytest.mark.slow
async def test_the_relay_and_its_host_table_die_together_and_the_agent_brings_them_back(node, victim, partner):
    actor = await node.actor(outbound=Outbound(allow=(PUBLIC, f"{NODE}/32")))
    await node.runtime.close()
    kill(pid_of(node, victim))
    await eventually(lambda: not pid_of(node, partner))
    assert not await node.ask(actor, f"reaches({NODE!r}, {PORT})")
    await node.restart()
    await node.runtime.adopt(node.launches[actor])
    await comes_to(ANSWERED, node, actor, FAR)
    assert await call(node, actor, NODE) == REFUSED


async def test_a_sandbox_whose_host_table_cannot_be_made_is_not_started(node, tmp_path, monkeypatch):
    (nft := tmp_path / "nft").write_text(
        '#!/bin/sh\n[ "$1" = --interactive ] && echo "Error: too old" && exec cat\nPATH=${PATH#*:} exec nft "$@"\n'
    )
    nft.chmod(0o755)
    monkeypatch.setitem(TOOL_ENVIRONMENT, "PATH", f"{tmp_path}:{TOOL_ENVIRONMENT['PATH']}")
    assert "too old" in str(await node.refusal(node.launch("true", outbound=ALLOW)))
    assert node.processes() == {}
