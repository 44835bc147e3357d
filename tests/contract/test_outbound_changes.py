"""Host names, and rules that change under a sandbox."""

import asyncio

import pytest

from berth.agent.host import HostError
from berth.agent.linux import spawn
from berth.agent.runtimes.gvisor.network import answers, namespace, outbound, resolver
from berth.model.attempts import current_mark
from berth.model.destinations import closed_mark
from berth.model.spec.tasks import PUBLIC, Outbound
from tests.contract.node import eventually
from tests.contract.test_gvisor import full_pool
from tests.contract.test_warm import launch_of
from tests.contract.world import (
    ALLOW,
    ANSWERED,
    FAR,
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

NAMES = Outbound(allow=("*.wild.test", "far.test"))
CONNECT = f"memory.append(socket.create_connection(({{!r}}, {PORT}), 20))"
ECHO = "memory[-1].send(b'still') and memory[-1].recv(9)"
HOLD = """
def read():
    try:
        return memory[-1].recv(9)
    except OSError as error:
        return type(error).__name__
"""
READ = f"exec({HOLD!r}, names := {{'memory': memory}}) or names['read']()"
BY_TCP = """
def look_up():
    with socket.create_connection(("198.19.1.3", 53), 20) as server:
        query = b"\\0\\7\\1\\0\\0\\1" + bytes(6) + b"\\3far\\4test\\0\\0\\1\\0\\1"
        server.sendall(len(query).to_bytes(2, "big") + query)
        return socket.inet_ntoa(server.recv(999)[-4:])
"""


@pytest.fixture
async def node(world, new_node):
    return await new_node("gvisor")


async def calls(node, actor, *hosts):
    return [await call(node, actor, host) for host in hosts]


async def test_only_listed_names_resolve_and_their_addresses_go_with_a_snapshot(node, world):
    world.names |= {"cdn.test": OTHER, "secret.other.test": OTHER, "wild.test": OTHER, "inner.wild.test": PRIVATE[0]}
    world.aliases["a.b.wild.test"], world.bare_aliases["between.test"] = "between.test", "cdn.test"
    actor = await node.actor(outbound=NAMES)
    assert await calls(node, actor, FAR, OTHER) == [REFUSED] * 2
    assert await calls(node, actor, "secret.other.test", "wild.test", "cdn.test", "xfar.test") == [UNKNOWN] * 4
    assert world.asked == []

    assert await node.ask(actor, f"exec({BY_TCP!r}, names := {{'socket': socket}}) or names['look_up']()") == FAR
    assert await calls(node, actor, FAR, "FAR.test.", OTHER) == [ANSWERED, ANSWERED, REFUSED]
    assert await calls(node, actor, "a.b.wild.test", "inner.wild.test", "no.wild.test") == [ANSWERED, REFUSED, UNKNOWN]
    assert await call(node, actor, OTHER, UDP) == ANSWERED

    snapshot, world.asked = await node.suspend(actor), []
    woken = await node.actor("woken", snapshot, outbound=NAMES)
    fork = await node.actor("fork", snapshot, outbound=Outbound(allow=("far.test",)))
    assert await calls(node, woken, FAR, OTHER) == [ANSWERED, ANSWERED]
    assert await calls(node, fork, FAR, OTHER) == [ANSWERED, REFUSED]
    assert world.asked == []


async def test_a_rule_changes_under_a_sandbox_and_resets_only_what_it_no_longer_allows(node):
    actor = await node.actor()
    await node.runtime.set_outbound(actor, ALLOW)
    assert await calls(node, actor, "far.test", OTHER) == [ANSWERED] * 2

    await node.ask(actor, CONNECT.format(FAR))
    await node.runtime.set_outbound(actor, Outbound(allow=(PUBLIC, f"{FAR}/32"), deny=("203.0.113.0/24",)))
    assert await calls(node, actor, FAR, OTHER) == [ANSWERED, REFUSED]
    assert await node.ask(actor, ECHO) == b"still"

    node.runtime.freeze(actor)
    await node.runtime.set_outbound(actor, Outbound())
    node.runtime.thaw(actor)
    assert await node.ask(actor, READ) == "ConnectionResetError"
    assert await calls(node, actor, FAR, "far.test") == [REFUSED, UNKNOWN]

    await node.runtime.set_outbound(actor, Outbound(allow=(f"{PRIVATE[0]}/32", "far.test")))
    assert await calls(node, actor, "far.test", OTHER, *PRIVATE[:2]) == [ANSWERED, REFUSED, ANSWERED, REFUSED]


@pytest.mark.slow
async def test_an_address_that_its_name_has_left_keeps_its_connections_and_takes_no_more(node, world, monkeypatch):
    actor = await node.actor(outbound=NAMES)
    await node.ask(actor, CONNECT.format("far.test"))
    world.names["far.test"] = OTHER
    assert await calls(node, actor, "far.test", FAR) == [ANSWERED] * 2

    monkeypatch.setattr(answers, "MIN_TTL_S", 0)
    assert await calls(node, actor, "far.test", FAR, OTHER) == [ANSWERED, REFUSED, ANSWERED]
    assert await node.ask(actor, ECHO) == b"still"


@pytest.mark.slow
async def test_a_new_agent_keeps_what_was_resolved_and_retires_it_unasked(node, world, monkeypatch):
    actor = await node.actor(outbound=NAMES)
    await node.ask(actor, CONNECT.format("far.test"))
    await node.runtime.close()
    assert await calls(node, actor, FAR, "far.test") == [ANSWERED, UNKNOWN]

    monkeypatch.setattr(answers, "MIN_TTL_S", 0)
    monkeypatch.setattr(resolver, "REVIEW_EVERY_S", 0.05)
    world.asked.clear()
    await node.restart()
    await node.runtime.adopt(node.launches[actor])
    await eventually(lambda: len(world.asked) > 1)
    assert await calls(node, actor, FAR, "far.test") == [ANSWERED] * 2

    world.names["far.test"] = OTHER
    await comes_to(REFUSED, node, actor, FAR)
    assert await call(node, actor, OTHER) == REFUSED
    assert await node.ask(actor, ECHO) == b"still"


@pytest.mark.slow
async def test_names_work_on_a_kernel_that_cannot_refuse_at_a_device(node, monkeypatch):
    monkeypatch.setattr(namespace, "_REFUSALS", namespace._REFUSALS_BY_THE_STACK)
    actor = await node.actor()
    assert await calls(node, actor, "far.test", FAR) == [UNKNOWN, REFUSED]
    await node.runtime.set_outbound(actor, NAMES)
    assert await calls(node, actor, "far.test", "other.test", OTHER) == [ANSWERED, UNKNOWN, REFUSED]


@pytest.mark.slow
async def test_a_name_outranks_deny_and_any_other_still_resolves(node, world):
    world.names["other.test"] = OTHER
    actor = await node.actor(outbound=Outbound(allow=(PUBLIC, "far.test"), deny=("203.0.113.0/24",)))
    assert await calls(node, actor, FAR, "far.test", "other.test") == [REFUSED, ANSWERED, REFUSED]


@pytest.mark.slow
async def test_the_nodes_own_resolver_is_no_way_around_a_list_of_names(node, world):
    world.resolv_conf.write_text(f"nameserver {NODE}\n")
    actor = await node.actor(outbound=Outbound(allow=(f"{NODE}/32", "far.test")))
    assert await call(node, actor, NODE, UDP, 53) == REFUSED
    assert await call(node, actor, "far.test") == ANSWERED


@pytest.mark.slow
async def test_a_spare_has_its_relay_ready_and_a_wake_still_has_its_own_rule(node):
    snapshot = await node.suspend(await node.actor(outbound=ALLOW))
    spares = await full_pool(node)
    await eventually(lambda: sum(each.startswith("slirp4netns") for each in node.processes().values()) == len(spares))
    denied, allowed = await node.actor("denied", snapshot), await node.actor("allowed", snapshot, outbound=ALLOW)
    assert [await call(node, each, FAR) for each in (denied, allowed)] == [REFUSED, ANSWERED]


@pytest.mark.slow
async def test_a_warm_instance_starts_under_its_templates_rule_and_is_claimed_under_its_actors(node):
    async def new_actor(name, rule):
        launch = launch_of(node, name, actor={"warm_outbound": ALLOW}, outbound=rule)
        await node.listening(attempt := await node.start(launch))
        await eventually(lambda: pools.usage().instances)
        return attempt

    pools = node.runtime.pools
    pools.offer({"cpu": 64_000, "memory": 2**36, "tasks": 100}, {})
    await node.runtime.retain({"r1", current_mark("r1")})
    await new_actor("first", Outbound())
    denied, named, allowed = [await new_actor(str(n), each) for n, each in enumerate((Outbound(), NAMES, ALLOW))]
    assert pools.usage().hits == 3
    assert [await call(node, each, OTHER) for each in (denied, named, allowed)] == [REFUSED, REFUSED, ANSWERED]
    assert await call(node, named, "far.test") == ANSWERED

    await node.runtime.retain({"r1", current_mark("r1"), closed_mark("default")})
    assert pools.usage().instances == 0


@pytest.mark.slow
async def test_a_rule_that_comes_before_or_during_a_start_is_the_one_that_holds(node):
    early, late = (node.actor_launch(name, outbound=ALLOW) for name in ("early", "late"))
    await node.runtime.set_outbound(early.attempt, Outbound())
    await node.start(early)
    starting = asyncio.create_task(node.start(late))
    await eventually(lambda: pid_of(node, "nft"))
    await node.runtime.set_outbound(late.attempt, Outbound())
    await starting
    for each in (early.attempt, late.attempt):
        await node.listening(each)
        assert await call(node, each, FAR) == REFUSED


@pytest.mark.slow
async def test_a_node_that_lacks_the_relay_says_so_and_still_runs_what_needs_none(node, monkeypatch):
    monkeypatch.setattr(outbound, "missing_tools", lambda names: spawn.missing_tools(names) or ["slirp4netns"])
    refusal = str(await node.refusal(node.launch("true", outbound=ALLOW)))
    assert "There is no slirp4netns" in refusal
    assert "berth setup" in refusal
    actor = await node.actor()
    with pytest.raises(HostError, match="There is no slirp4netns"):
        await node.runtime.set_outbound(actor, ALLOW)
    await node.runtime.set_outbound(actor, Outbound())
    assert await call(node, actor, FAR) == REFUSED
