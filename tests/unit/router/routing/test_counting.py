"""Which wake a request is counted for, and that a refusal counts once."""

import math

from berth.model.link.metrics import Tier
from tests.unit.router.rig import HOST, request


def wakes(rig):
    return {tier: each.up_to(math.inf) for tier, each in rig.table.traffic.wakes.items()}


async def woken(rig, tier):
    program = await rig.program("a1")
    rig.table.open(HOST, "a1", program.address, woken_from=tier)
    return program


async def test_a_request_that_waited_for_a_restore_counts_for_that_though_it_ends_with_a_thaw(rig, far):
    client = await rig.waiter()
    program = await woken(far, Tier.FETCHED)
    far.agent.on["busy"] = lambda attempt: far.table.thawed(HOST, attempt)
    rig.table.set_remote(HOST, [far.endpoint()])
    await (await program.accept()).answer()
    await client.message()
    assert (wakes(rig), wakes(far)) == ({}, {Tier.FETCHED: 1})


async def test_a_request_that_came_after_the_restore_counts_only_for_its_thaw(rig):
    program = await woken(rig, Tier.LOCAL)
    rig.agent.on["busy"] = lambda attempt: rig.table.thawed(HOST, attempt)
    await rig.client(request())
    await (await program.accept()).answer()
    assert wakes(rig) == {Tier.FROZEN: 1}


async def test_a_refusal_by_the_last_hop_counts_where_the_request_entered(rig, far):
    program = await far.program("a1")
    rig.table.set_remote(HOST, [far.endpoint()])
    client = await rig.client(request())
    await (await program.accept()).message()
    far.table.close(HOST, "a1")
    await client.message()
    assert (rig.table.traffic.refusals, far.table.traffic.refusals) == ({(502, "Stopped"): 1}, {})
