"""What the router tells its agent of whether an actor answers."""

import math

from berth.router.downstream.guest import GuestConnection
from tests.unit.router.rig import HOST, request, until


def seen(rig):
    """Whether it has answered, whether it owes an answer, and whether anything is in flight."""
    activity = rig.table.take_activity().get("a1")
    return activity and (activity.answered, activity.unanswered, activity.oldest_s is not None)


async def test_an_answer_is_told_once(rig):
    client, program = await rig.connected(request())
    await program.answer()
    await client.message()
    assert [seen(rig), seen(rig)] == [(True, False, False), None]


async def test_a_request_whose_client_has_left_is_still_unanswered(rig):
    client, program = await rig.connected(request())
    await program.message()
    client.reset()
    await until(lambda: not rig.agent.attempts)
    assert [seen(rig), seen(rig)] == [(False, True, False), None]


async def test_an_answer_to_one_request_does_not_hide_another_that_waits(rig):
    program = await rig.program()
    await rig.client(request())
    await (await program.accept()).message()
    second = await rig.client(request())
    await (await program.accept()).answer()
    await second.message()
    assert [seen(rig), seen(rig)] == [(True, True, True), (False, True, True)]


async def test_a_quiet_stream_owes_nothing(rig):
    client, program = await rig.connected(request())
    await program.answer(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    await client.head()
    assert [seen(rig), seen(rig)] == [(True, False, True), (False, False, True)]


async def test_a_call_to_the_guest_says_nothing_of_the_program(rig):
    await rig.guest()
    await rig.program()
    with GuestConnection(rig.table, HOST) as connection:
        await connection.granted()
        assert (activity := rig.table.take_activity(HOST)["a1"])[:3] == (False, False, math.inf)
        assert 0 < activity.longest_s < math.inf
