"""The plainest ways in which a wake has gone wrong, each by itself. `test_cycles` has them all at once."""

from contextlib import AsyncExitStack

import aiohttp
import pytest

from tests.e2e.harness.actors import Actor
from tests.programs import outside
from tests.programs.activity import is_at_rest
from tests.programs.catalog import Jupyter, Node, Uvicorn
from tests.programs.driver import connect, create_actor, until

pytestmark = pytest.mark.gvisor


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def new_actor(berth, stack):
    async def new_actor(program, **spec):
        return await create_actor(berth, await stack.enter_async_context(connect(berth)), program, "a", **spec)

    return new_actor


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture
def peer(network):
    with outside.serving(network["outside"], outside.ECHO) as peer:
        yield peer


async def test_node_sees_the_end_of_a_response_that_was_open_at_a_suspend(new_actor, http, stack):
    actor = await new_actor(Node)
    endpoint = await actor.endpoint()
    response = await stack.enter_async_context(http.get(f"{endpoint.url}/stream", headers=endpoint.headers))
    assert await response.content.readline() == b"This never ends.\n"
    assert await (await Node(actor, http).open(stack)).clients() == 2

    await actor.suspend()

    await until((await Node(actor, http).open(stack)).clients, 1)
    with pytest.raises(aiohttp.ClientError):
        await response.read()


@pytest.mark.parametrize("program", [pytest.param(Node, marks=pytest.mark.slow), Uvicorn])
async def test_a_program_calls_again_after_an_idle_suspend(berth, new_actor, http, stack, peer, program):
    actor = await new_actor(program, idle={"freezeAfter": "500ms", "suspendAfter": "1s"})
    async with AsyncExitStack() as visit:
        client = await program(actor, http).open(visit)
        await client.set_up()
        await until(client.call_out)

    await until(peer.callers, set())
    await until(lambda: Actor(berth, "a").state, "Suspended")

    await until((await program(actor, http).open(stack)).call_out)


async def test_an_actor_with_a_websocket_open_and_its_fork_go_on_side_by_side(new_actor, http, stack, peer):
    actor = await new_actor(Uvicorn)
    client = await Uvicorn(actor, http).open(stack)
    await client.set_up()
    await client.append(1)
    await until(client.call_out)

    twin = await actor.fork()

    first, second = [await Uvicorn(each, http).open(stack) for each in (actor, twin)]
    for client, number in ((first, 2), (second, 3)):
        await client.append(number)
        await until(client.clients, 1)
        await until(client.call_out)
    assert (await first.entries(0), await second.entries(0), len(peer.callers())) == ([1, 2], [1, 3], 2)


@pytest.mark.parametrize("visits", [3, pytest.param(5, marks=pytest.mark.slow)])
async def test_a_dataframe_lasts_through_suspends_with_no_socket_open(new_actor, http, visits):
    actor = await new_actor(Jupyter)
    for number in range(visits):
        async with AsyncExitStack() as visit:
            client = await Jupyter(actor, http).open(visit)
            if number == 0:
                await client.execute("import pandas; frame = pandas.DataFrame({'number': []}, dtype='int64')")
            await client.append(number)
            assert await client.entries(0) == list(range(number + 1))
        await actor.suspend()


@pytest.mark.slow
async def test_a_sandbox_that_spins_is_not_taken_to_be_at_rest(berth, new_actor):
    actor = await new_actor(Node)
    spinner = await actor.start(["node", "--eval", "(function again() { setImmediate(again) })()"], keep_awake=True)

    def at_rest():
        return is_at_rest(Actor(berth, "a"))

    assert [await at_rest() for _ in range(10)] == [False] * 10
    await spinner.kill()
    await until(at_rest)
