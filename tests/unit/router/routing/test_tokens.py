"""Actors that demand their token at the router."""

from hashlib import sha256

import pytest

from berth.model.guards import Access, Guard
from berth.router.downstream.guest import GuestConnection
from tests.unit.router.rig import HOST, request, until

TOKEN = "berth_actor_0123"
GUARD = Guard(Access.TOKEN, sha256(TOKEN.encode()).hexdigest())
BEARER = f"Authorization: Bearer {TOKEN}"
REFUSED = (401, "Unauthorized")


@pytest.mark.parametrize(
    "fields",
    [(), (f"{BEARER}4",), ("X-Berth-Token: berth_actor_",), (f"Cookie: {TOKEN}",), (f"X-Berth-Token: {GUARD.digest}",)],
)
async def test_a_request_without_the_token_does_not_stir_the_actor(rig, fields):
    program = await rig.program(guard=GUARD)
    for host in (HOST, f"{HOST}.p3000"):
        answer = await rig.ask(request("GET /", *fields, host=host))
        assert (answer.error, answer.fields["www-authenticate"]) == (REFUSED, 'Bearer realm="berth"')
    assert rig.agent.calls == program.peers == []


@pytest.mark.parametrize("guard", [GUARD, Guard()])
@pytest.mark.parametrize(
    ("fields", "authorization"),
    [
        ((BEARER,), None),
        ((f"authorization:  bEARER  {TOKEN} ",), None),
        ((f"x-berth-token: {TOKEN}", "Authorization: Bearer its-own"), "Bearer its-own"),
        ((f"E2B-Traffic-Access-Token: {TOKEN}.pass",), None),
        (("Authorization: Basic abc", BEARER), "Basic abc"),
    ],
)
async def test_the_program_never_sees_the_token(rig, guard, fields, authorization):
    program, client = await rig.program(guard=guard), await rig.client(request("GET /", *fields))
    seen = await (await program.accept()).answer()
    assert (seen.fields.get("authorization"), (await client.message()).status) == (authorization, 200)
    assert TOKEN not in str(seen)


async def test_each_request_on_a_connection_is_judged_by_the_guard_of_the_moment(rig):
    program, client = await rig.program(guard=GUARD), await rig.client(request("GET /", BEARER))
    connection = await program.accept()
    await connection.answer()
    await client.message()
    client.send(request("GET /again", BEARER))
    assert TOKEN not in str(await connection.answer())
    await client.message()
    client.send(request("GET /again"))
    assert (await client.message()).error == REFUSED

    client.send(request("GET /", BEARER))
    await connection.answer()
    await client.message()
    await rig.program("a2", guard=Guard(Access.TOKEN, "0" * 64))
    client.send(request("GET /", BEARER))
    assert (await client.message()).error == REFUSED


@pytest.mark.parametrize("exposed", [False, True])
async def test_it_is_the_entry_router_whose_exposure_counts(rig, far, exposed):
    guard, rig.table.exposed, far.table.exposed = Guard(Access.AUTO, GUARD.digest), exposed, not exposed
    rig.table.set_remote(HOST, [far.endpoint(guard=guard)])
    program = await far.program(guard=guard)
    if exposed:
        assert ((await rig.ask(request())).error, far.agent.calls) == (REFUSED, [])
    client = await rig.client(request("GET /", BEARER) if exposed else request())
    await (await program.accept()).answer()
    assert (await client.message()).status == 200


async def test_a_queue_without_the_token_is_not_authorized(rig):
    client = await rig.waiter()
    rig.table.guard(HOST, GUARD)
    assert (await client.message()).error == REFUSED
    assert rig.agent.calls == [f"wanted {HOST}", f"unwanted {HOST}"]


async def test_a_queue_is_authorized_once_and_only_while_requests_with_the_token_wait(rig):
    stranger, owner = await rig.waiter(), await rig.client(request("GET /", BEARER))
    await until(lambda: rig.table.waiting == 2)
    for _ in range(2):
        rig.table.guard(HOST, GUARD)
    assert (await stranger.message()).error == (await rig.ask(request())).error == REFUSED
    assert rig.agent.calls == [f"wanted {HOST}", f"authorized {HOST}"]

    rig.table.refuse(HOST, 503, "NoCapacity", "")
    assert (await owner.message()).status == 503
    await rig.waiter()
    assert rig.agent.calls[2:] == [f"unwanted {HOST}", f"wanted {HOST}"]


async def test_a_stranger_who_waited_while_another_woke_the_actor_is_refused(rig):
    stranger = await rig.waiter()
    await rig.program(guard=GUARD)
    assert ((await stranger.message()).error, rig.agent.calls[1:]) == (REFUSED, [f"unwanted {HOST}"])


async def test_a_tunnel_needs_no_token(rig):
    await rig.guest()
    with GuestConnection(rig.table, HOST) as connection:
        rig.table.guard(HOST, GUARD)
        assert rig.agent.calls[-1] == f"authorized {HOST}"
        await rig.program(guard=GUARD)
        assert await connection.granted() == "a1"


async def test_plain_tcp_cannot_show_a_token(rig):
    program = await rig.program(guard=GUARD)
    with pytest.raises(ConnectionResetError):
        await (await rig.caller()).rest()
    assert program.peers == []


async def test_a_host_with_the_port_first_is_refused_as_e2bs_clients_expect(rig):
    rig.table.exposed = True
    program, host = await rig.program(guard=Guard(Access.AUTO, GUARD.digest)), f"3000-{HOST}.p"

    for fields in ((), (f"E2B-Traffic-Access-Token: {TOKEN}4.pass",)):
        assert (await rig.ask(request("GET /", *fields, host=host))).error == (403, "Forbidden")
    assert rig.agent.calls == program.peers == []
