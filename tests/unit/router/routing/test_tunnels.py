"""From the API's routes, through a node's tunnels and its router, to a guest that the test plays."""

import asyncio
import json
from contextlib import nullcontext
from types import SimpleNamespace

import aiohttp
import pytest

from berth.agent.link.tunnels import Tunnels as NodeTunnels
from berth.formats.native import read_documents
from berth.kinds.actor.record import ActorRecord
from berth.model.api.access import Role
from berth.model.link import calls
from berth.model.link.calls import Granted
from berth.model.runtimes import RuntimeName
from berth.router.errors import HttpError
from berth.server.auth.grants import Grant
from berth.server.control.feed import ChangeFeed
from berth.server.nodes import tunnels
from berth.server.nodes.keep_awake import KeepAwakeCommands
from berth.server.nodes.tunnels import Tunnels
from berth.server.operations.actors import files
from tests.unit.router.rig import HOST, limits, request, until
from tests.unit.served import Anyone, served

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nContent-Type: text/html\r\nSet-Cookie: a=b\r\n\r\n"
DONE = CHUNKED + b"2\r\n{}\r\n0\r\n\r\n"
DONE_AND_CLOSED = DONE.replace(b"Set-Cookie: a=b", b"Connection: close")
FILE, UPLOAD = "GET files?path=a", ("PUT files?path=a", f"Content-Length: {2**40}")
BUFFERS_BYTES = 64 * 2**20
"""More than all the sockets on the way can hold."""


class Api:
    """A server that knows one running actor, and one node."""

    def __init__(self, rig):
        document = {"apiVersion": "berth/v1", "kind": "Actor", "metadata": {"name": "c1"}, "spec": {"template": "t"}}
        self.actor = ActorRecord(manifest=read_documents([document])[0], uid="u", created_at=0)
        self.launch = SimpleNamespace(runtime=RuntimeName.GVISOR, workload=self.actor.key)
        attempt = SimpleNamespace(node="near", launch=self.launch)
        nodes = {"near": SimpleNamespace(takes_work=True, link=True)}
        objects = {self.actor.key: self.actor}
        self.cluster = SimpleNamespace(attempts={"a1": attempt}, live=lambda _: [attempt], nodes=nodes, objects=objects)
        self.rig, self.node, self.tunnels = rig, NodeTunnels(rig.table, self.dial), Tunnels(self.ask)
        self.feed, self.loaded, self.sockets = ChangeFeed(), nullcontext, []
        self.clients = []  # One that is collected hangs up.

    async def fetch(self, keys):
        return [self.actor for key in keys if key == self.actor.key]

    async def ask(self, node, question, answer):
        return await self.node.open(question)

    async def dial(self, ticket, node="near"):
        self.sockets.append(await self.session.ws_connect(f"/v1/tunnels/{ticket}", headers={"Authorization": node}))
        return self.sockets[-1]

    @property
    def at_rest(self):
        return not (self.tunnels.in_use or self.node._guests._shares.total)

    async def call(self, line, *fields, name="c1", **options):
        method, target = line.split()
        first = request(f"{method} /v1/actors/{name}/{target}", *fields, **options)
        self.clients.append(await self.rig.client(first, port=self.session._base_url.port))
        return self.clients[-1]

    async def start(self, query=""):
        return await self.call(f"POST commands{query}", "Content-Length: 12", body=b'{"id":"a b"}')


@pytest.fixture
async def api(rig):
    api = Api(rig)
    async with served(control=api, tunnels=api.tunnels, keep_awake=KeepAwakeCommands()) as api.session:
        yield api
        await api.node.close()


@pytest.fixture(params=["here", "on another node"])
async def home(request, rig, far):
    home = rig if request.param == "here" else far
    home.inside = await home.guest()
    await home.program()
    rig.table.set_remote(HOST, [far.endpoint()])
    return home


async def error_of(client):
    answer = await client.message()
    return answer.status, *json.loads(answer.body)["error"].values()


async def test_a_path_goes_in_byte_for_byte_and_none_of_the_guests_headers_come_out(api, home):
    target = "files?namespace=default&path=/a%FF%2f+b%25&mode=644&other=1"
    client = await api.call(f"PUT {target}", "Content-Length: 2", "Cookie: c", body=b"hi")
    seen = await (await home.inside.accept()).answer(DONE)
    assert (seen.line, seen.body) == ("PUT /files?path=/a%FF/+b%25&mode=644 HTTP/1.1", b"hi")
    assert seen.fields.keys() == {"host", "connection", "transfer-encoding"}
    answer = await client.message()
    assert (answer.body, answer.fields["content-type"]) == (b"{}", "application/json")
    assert "set-cookie" not in answer.fields
    await until(lambda: home.agent.calls == ["busy a1", "idle a1"] and api.at_rest)


def success(body):
    return CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)


async def test_a_listing_keeps_a_name_that_is_not_utf8(api, home):
    entry = {"name": "a\udcff", "type": "file", "size": 1, "mode": 0o644, "modified": 1.5, "target": None}
    listing = {"items": [entry], "continue": entry["name"]}
    client = await api.call("GET folders?after=%FE")
    seen = await (await home.inside.accept()).answer(success(json.dumps(listing).encode()))
    assert (seen.line, json.loads((await client.message()).body)) == ("GET /folders?after=%FE HTTP/1.1", listing)


@pytest.mark.parametrize(
    ("body", "words"), [(b"{", "its protocol"), (b'{"items":3}', "its protocol"), (b" " * 101, "more than")]
)
async def test_a_listing_that_is_malformed_or_endless_is_an_error(api, rig, monkeypatch, body, words):
    monkeypatch.setattr("berth.server.operations.actors.guest.MAX_JSON_BYTES", 100)
    guest = await rig.guest()
    await rig.program()
    client = await api.call("GET commands")
    await (await guest.accept()).answer(success(body))
    status, _, message = await error_of(client)
    assert (status, words in message) == (422, True)


async def test_an_upload_whose_source_fails_raises_and_never_passes_for_complete(api, home):
    failing = asyncio.Event()

    async def source():
        yield b"ab"
        yield b""
        await failing.wait()
        raise EOFError

    context, grant = SimpleNamespace(control=api, tunnels=api.tunnels), Anyone().authenticate("")
    writing = asyncio.create_task(files.write_file(context, grant, api.actor.key, source(), path="a"))
    inside = await home.inside.accept()
    await inside.through(b"ab\r\n")
    failing.set()
    with pytest.raises(EOFError):
        await writing
    assert await inside.rest() == b""


async def test_a_request_ends_with_the_attempt_whose_token_it_has(api, rig, monkeypatch):
    def authenticate(_, node):
        role, attempt = (Role.AGENT, "") if node else (Role.EDITOR, "ended")
        return Grant(id="t", digest="", created_at=0, role=role, node=node, attempt=attempt)

    monkeypatch.setattr(Anyone, "authenticate", authenticate)
    monkeypatch.setattr(calls, "TUNNEL_BEAT_S", 0.1)
    assert await error_of(await api.call(FILE)) == (401, "Unauthorized", "This token ended with its attempt, ended.")


async def test_a_tunnel_wakes_the_actor(api, rig):
    guest, client = await rig.guest(), await api.call("DELETE files?path=a&recursive=1")
    await until(lambda: rig.agent.hosts == {HOST})
    await rig.program()
    assert (await (await guest.accept()).answer(DONE)).line == "DELETE /files?path=a&recursive=true HTTP/1.1"
    assert (await client.message()).status == 200


@pytest.mark.parametrize(
    ("refusal", "error"),
    [
        ((404, "NotFound", "Gone."), (404, "NotFound", 'Actor "c1" does not exist.')),
        ((502, "RestoreFailed", "It has crashed."), (409, "Conflict", "It has crashed.")),
        ((503, "NoCapacity", "No room."), (503, "Unavailable", "No room.")),
    ],
)
async def test_the_routers_refusals_are_the_apis_errors(api, rig, refusal, error):
    client = await api.call(FILE)
    await until(lambda: rig.agent.hosts)
    rig.table.refuse(HOST, *refusal)
    assert await error_of(client) == error


@limits(wait_s=0.05)
async def test_the_wait_runs_out(api, rig):
    assert (await error_of(await api.call(FILE)))[:2] == (503, "Unavailable")
    assert (await error_of(await api.call(FILE, name="other")))[:2] == (404, "NotFound")


async def test_a_guest_that_cannot_be_started_says_why(api, rig):
    async def call_guest(attempt):
        raise HttpError(502, "GuestFailed", "No room.")

    rig.table.call_guest = call_guest
    await rig.program()
    assert await error_of(await api.call(FILE)) == (422, "Failed", 'Actor "c1" cannot be entered. No room.')


def failure(status, body):
    return b"HTTP/1.1 %d No\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (status, len(body), body)


@pytest.mark.parametrize(
    ("response", "error", "words"),
    [
        (failure(404, b'{"code":"NotFound","message":"No a\\udcff."}'), (404, "NotFound"), "No a?."),
        (failure(401, b'{"code":"Unauthorized","message":"\\u001b[2J"}'), (422, "Failed"), "?[2J"),
        (failure(400, b'{"message":[]}'), (422, "Failed"), "no reason"),
        (failure(400, b"[" * 200_000), (422, "Failed"), "no reason"),
        (b"HTTP/1.1 200 OK\r\n\r\nunframed", (422, "Failed"), "where its body ends"),
        (b"x" * 20_000, (422, "Failed"), "exceeds"),
        (b"", (422, "Failed"), "may have acted"),
    ],
    ids=range(7),
)
async def test_a_guests_errors_are_put_in_the_apis_form(api, rig, response, error, words):
    guest = await rig.guest()
    await rig.program()
    client, inside = await api.call(FILE), await guest.accept()
    await inside.answer(response)
    inside.close()
    *got, message = await error_of(client)
    assert (tuple(got), words in message) == (error, True)


@pytest.mark.parametrize("cut", ["guest", "actor", "node"])
async def test_a_cut_answer_never_passes_for_complete(api, home, cut):
    client, inside = await api.call(FILE), await home.inside.accept()
    await inside.answer(CHUNKED + b"2\r\nab\r\n")
    await client.through(b"ab\r\n")
    if cut == "guest":
        inside.close()
    elif cut == "actor":
        home.table.close(HOST, "a1")
    else:
        await api.node.close()
    assert await client.rest() == b""


async def test_a_client_that_knows_no_chunks_is_reset(api, home):
    client, inside = await api.call(FILE, version="1.0"), await home.inside.accept()
    await inside.answer(CHUNKED + b"2\r\nab\r\n")
    await client.through(b"\r\nab")
    inside.close()
    with pytest.raises(ConnectionResetError):
        await client.rest()


async def test_a_cut_upload_never_passes_for_complete(api, home):
    client, inside = await api.call(*UPLOAD, body=b"ab"), await home.inside.accept()
    await inside.through(b"ab\r\n")
    client.close()
    assert await inside.rest() == b""
    await until(lambda: not home.agent.attempts)


@pytest.mark.slow
async def test_an_upload_goes_no_faster_than_the_guest_reads_and_may_be_refused_early(api, home):
    client, inside = await api.call(*UPLOAD), await home.inside.accept()
    assert await client.flood() < BUFFERS_BYTES
    inside.send(failure(422, b'{"message":"The disk is full."}'))
    inside.close()
    assert await error_of(client) == (422, "Failed", "The disk is full.")


async def test_a_download_goes_no_faster_than_the_client_reads(api, home):
    client, inside = await api.call(FILE), await home.inside.accept()
    await inside.answer(CHUNKED + b"ffffffffff\r\n")
    sent = await inside.flood()
    assert sent < BUFFERS_BYTES
    await client.read(sent)


@limits(handshake_s=0.5, peer_silence_s=2)
async def test_a_client_that_leaves_a_stalled_upload_does_not_keep_the_actor_awake(api, home, monkeypatch):
    monkeypatch.setattr(calls, "TUNNEL_BEAT_S", 0.1)
    client = await api.call(*UPLOAD)
    await home.inside.accept()
    await client.flood()
    client.reset()
    await until(lambda: not home.agent.attempts)


async def test_the_node_keeps_the_actor_awake_until_a_background_command_exits(api, home):
    client = await api.start("?keepAwake=true")
    assert (await (await home.inside.accept()).answer(DONE_AND_CLOSED)).line == "POST /commands HTTP/1.1"
    await client.message()
    client.close()
    hold = await home.inside.accept()
    assert (await hold.head()).line == "GET /commands/a%20b/wait HTTP/1.1"
    await until(lambda: api.tunnels.idle)
    assert home.agent.attempts == {"a1"}
    hold.send(DONE)
    hold.close()
    await until(lambda: not home.agent.attempts and api.at_rest)


async def test_a_suspend_ends_keeping_awake_for_good(api, home):
    await api.start("?keepAwake=true")
    await (await home.inside.accept()).answer(DONE_AND_CLOSED)
    await (await home.inside.accept()).head()
    home.table.close(HOST, "a1")
    await until(lambda: api.at_rest)
    assert not api.rig.agent.hosts


async def test_a_command_that_did_not_start_keeps_nothing_awake(api, home):
    client = await api.start("?keepAwake=true")
    await (await home.inside.accept()).answer(failure(409, b'{"message":"Taken."}'))
    assert await error_of(client) == (409, "Conflict", "Taken.")
    await until(lambda: api.at_rest)
    assert len(home.inside.peers) == 1


@pytest.mark.parametrize("bound", ["MAX_TUNNELS", "MAX_TUNNELS_PER_ACTOR"])
async def test_tunnels_are_bounded(api, rig, monkeypatch, bound):
    monkeypatch.setattr(calls, bound, 1)
    await api.call(FILE)
    await until(lambda: rig.agent.hosts)
    status, _, message = await error_of(await api.call(FILE))
    assert (status, "already has 1" in message) == (503, True)


async def test_only_the_node_that_was_asked_may_call_back_and_only_once(api):
    asked = asyncio.Future()

    async def ask(order):
        asked.set_result(order.ticket)
        await asyncio.Future()

    api.node.open = ask
    await api.call(FILE)
    with pytest.raises(aiohttp.WSServerHandshakeError, match="404"):
        await api.dial(await asked, "far")
    async with await api.dial(await asked):
        with pytest.raises(aiohttp.WSServerHandshakeError, match="404"):
            await api.dial(await asked)


@pytest.mark.parametrize(
    ("runtime", "grant"),
    [
        (RuntimeName.GVISOR, {"role": Role.VIEWER}),
        (RuntimeName.GVISOR, {"role": Role.EDITOR, "namespace": "other"}),
        (RuntimeName.PROCESS, {"role": Role.EDITOR}),
    ],
)
async def test_a_token_that_may_not_enter_wakes_nothing(api, rig, monkeypatch, runtime, grant):
    monkeypatch.setattr(Anyone, "authenticate", lambda *_: Grant(id="t", digest="", created_at=0, **grant))
    api.launch.runtime = runtime
    assert ((await error_of(await api.call(f"{FILE}&namespace=default")))[0], rig.agent.calls) == (403, [])


async def test_the_power_is_judged_again_by_the_attempt_that_is_reached(api, rig, monkeypatch):
    def check(_, node):
        return Grant(id="t", digest="", created_at=0, role=Role.AGENT if node else Role.EDITOR, node=node)

    monkeypatch.setattr(Anyone, "authenticate", check)
    guest, client = await rig.guest(), await api.call(FILE)
    await until(lambda: rig.agent.hosts)
    api.launch.runtime = RuntimeName.PROCESS
    await rig.program()
    assert (await error_of(client))[0] == 403
    assert await (await guest.accept()).rest() == b""


# What is kept between calls.


async def first_call(api, home, response=DONE):
    """Returns the guest's end of its connection, once the tunnel is idle."""
    client, inside = await api.call(FILE), await home.inside.accept()
    await inside.answer(response)
    assert (await client.message()).body == b"{}"
    await until(lambda: api.tunnels.idle and not home.agent.attempts)
    return inside


async def echo(inside):
    inside.send(await inside.read(1))
    return inside


async def test_calls_share_a_tunnel_and_a_connection_to_the_guest_which_are_no_use_of_the_actor(api, home):
    inside = await first_call(api, home)
    for number in range(3):
        client = await api.call(FILE)
        await (await echo(inside)).answer(success(b"%d" % number))
        assert (await client.message()).body == b"%d" % number
        await until(lambda: api.tunnels.idle and not home.agent.attempts)
    assert (len(api.sockets), len(home.inside.peers)) == (1, 1)


async def test_a_guest_that_takes_one_request_is_called_anew_through_the_same_tunnel(api, home):
    assert await (await first_call(api, home, DONE_AND_CLOSED)).rest() == b""
    await first_call(api, home, DONE_AND_CLOSED)
    assert len(api.sockets) == 1


async def test_an_agent_that_keeps_no_tunnels_is_hung_up_on(api, home, monkeypatch):
    monkeypatch.setattr("berth.agent.link.tunnels.Granted", lambda attempt, reusable: Granted(attempt))
    client = await api.call(FILE)
    assert (await (await home.inside.accept()).answer(DONE)).fields["connection"] == "close"
    assert (await client.message()).body == b"{}"
    await until(lambda: not api.node._tasks)


@pytest.mark.parametrize("fault", ["hangs up", "is silent", "says something else", "is stopped"])
async def test_a_kept_connection_that_is_not_sound_gets_no_request_and_fails_no_call(api, home, fault):
    stale = await first_call(api, home)
    client = await api.call("DELETE files?path=a")
    assert await stale.read(1) == b"\n"
    if fault == "hangs up":
        stale.close()
    elif fault == "says something else":
        stale.send(DONE)
    elif fault == "is stopped":
        home.table.close(HOST, "a1")
        await home.program()
    await (await home.inside.accept()).answer(DONE)
    assert ((await client.message()).status, await stale.rest()) == (200, b"")


async def test_a_route_that_is_held_for_a_save_keeps_no_connection(api, home):
    inside = await first_call(api, home)
    home.table.hold(HOST, "a1")
    assert await inside.rest() == b""


@pytest.mark.parametrize("fault", ["closed", "silent"])
async def test_a_tunnel_that_died_while_idle_fails_no_call(api, home, monkeypatch, fault):
    inside = await first_call(api, home)
    if fault == "closed":
        await api.node.close()
    else:
        monkeypatch.setattr(calls, "TUNNEL_BEAT_S", 0.1)
        api.sockets[0]._conn.transport.pause_reading()
    client = await api.call("DELETE files?path=a")
    await (await echo(inside)).answer(DONE)
    assert ((await client.message()).status, len(api.sockets)) == (200, 2)


async def test_what_a_guest_sends_after_its_answer_never_reaches_the_next_call(api, home):
    client, inside = await api.call(FILE), await home.inside.accept()
    await inside.answer(DONE + success(b"forged") * 20_000)
    assert (await client.message()).body == b"{}"
    await until(lambda: api.tunnels.idle)
    await first_call(api, home)
    assert len(api.sockets) == 1


async def test_a_stalled_transfer_holds_up_no_other_call(api, home):
    inside = await first_call(api, home)
    stalled = await api.call(FILE)
    await (await echo(inside)).answer(CHUNKED + b"ffffffffff\r\n")
    assert await inside.flood() < BUFFERS_BYTES
    client = await api.call(FILE)
    await (await home.inside.accept()).answer(DONE)
    assert (await client.message()).body == b"{}"
    stalled.reset()
    await until(lambda: api.at_rest)


async def test_a_tunnel_with_an_unfinished_upload_is_not_kept(api, home):
    client, inside = await api.call(*UPLOAD, body=b"ab"), await home.inside.accept()
    await inside.through(b"ab\r\n")
    inside.send(failure(422, b'{"message":"No."}'))
    assert await error_of(client) == (422, "Failed", "No.")
    await until(lambda: not api.node._tasks)
    assert await inside.rest() == b""


async def test_idle_tunnels_are_bounded(api, home, monkeypatch):
    monkeypatch.setattr(tunnels, "MAX_IDLE_PER_NODE", 2)
    clients = [await api.call(FILE) for _ in range(5)]
    for inside in [await home.inside.accept() for _ in clients]:
        await inside.answer(DONE)
    await until(lambda: api.at_rest and api.tunnels.idle == len(api.node._tasks) == 2)


async def test_an_idle_tunnel_is_closed_in_the_end(api, home, monkeypatch):
    monkeypatch.setattr(calls, "TUNNEL_IDLE_S", 0.05)
    await api.call(FILE)
    await (await home.inside.accept()).answer(DONE)
    await until(lambda: not (api.node._tasks or api.tunnels.idle))


async def test_the_bound_for_an_actor_holds_on_a_kept_tunnel(api, home, monkeypatch):
    await first_call(api, home)
    monkeypatch.setattr(calls, "MAX_TUNNELS_PER_ACTOR", 0)
    status, _, message = await error_of(await api.call(FILE))
    assert (status, "already has 0" in message, len(api.sockets)) == (503, True, 1)
