"""Routes come and go at random, even from within the observer's calls, while requests arrive and leave."""

import asyncio
import random
from collections import Counter
from itertools import count

import pytest
from aiohttp import web

from berth.model.attempts import Address
from tests.unit.router.rig import HOST, request, until


@pytest.mark.parametrize("seed", range(10))
async def test_every_request_is_answered_and_none_is_delivered_twice(rig, seed):
    chance, attempts, deliveries = random.Random(seed), count(2), Counter()
    attempt = "a1"

    async def program(request):
        deliveries[request.path] += 1
        return web.Response(text=request.path)

    def disturb(_=None):
        nonlocal attempt
        match chance.randrange(24):
            case 0:
                rig.table.hold(HOST, attempt)
            case 1:
                rig.table.close(HOST, attempt)
            case 2 | 3:
                rig.table.open(HOST, attempt, alive)
            case 4 | 5:
                attempt = f"a{next(attempts)}"
                rig.table.open(HOST, attempt, chance.choice([alive, alive, dead]))
            case 6:
                rig.table.renew(chance.choice([0, 1e18, 1e18]))
            case 7:
                rig.table.refuse(HOST, 503, "NoCapacity", "Not now.")

    alive, dead = await rig.aiohttp_program(program), Address(*rig.bound_socket().getsockname())
    rig.agent.on = dict.fromkeys(["wanted", "unwanted", "busy", "idle"], disturb)
    clients = {}
    for number in range(150):
        clients[f"/{number}"] = await rig.client(request(f"POST /{number}"))
        disturb()
        if chance.random() < 0.1:
            clients.pop(chance.choice(list(clients))).close()
        await asyncio.sleep(0)

    rig.agent.on.clear()
    rig.table.renew(1e18)
    rig.table.open(HOST, attempt, alive)
    for path, client in clients.items():
        answer = await client.message()
        if answer.status == 200:
            assert answer.body.decode() == path
        elif answer.error != (502, "Stopped"):
            assert (answer.error, deliveries[path]) == ((503, "NoCapacity"), 0)
    await until(lambda: not (rig.agent.hosts or rig.agent.attempts or rig.table.waiting))
    assert set(deliveries.values()) == {1}
