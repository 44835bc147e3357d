"""grpcio's client and server, with routers between them."""

import asyncio
import os
from pathlib import Path
from queue import SimpleQueue

import grpc
import pytest
from grpc import StatusCode
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from berth.model.attempts import Address
from berth.model.guards import Access, Guard
from tests.e2e.harness.grpc_program import Counter
from tests.unit.router.http2 import Http2Client
from tests.unit.router.rig import HOST, PATIENCE_S, limits, until

GRPC = ("content-type", "application/grpc")


class Stub:
    """The client blocks, so it runs in threads."""

    def __init__(self, rig, host=HOST):
        options = {"default_authority": f"{host}.localhost", "max_receive_message_length": -1, "enable_http_proxy": 0}
        options = [(f"grpc.{name}", value) for name, value in options.items()]
        self.channel = rig.enter_context(grpc.insecure_channel(f"127.0.0.1:{rig.port}", options))

    def method(self, name, sort="unary_unary"):
        return getattr(self.channel, sort)(f"/test.Counter/{name}")

    async def call(self, name, message=b"", sort="unary_unary", timeout_s=PATIENCE_S, **options):
        return await asyncio.to_thread(self.method(name, sort).with_call, message, timeout=timeout_s, **options)

    async def failure(self, *arguments, **options):
        with pytest.raises(grpc.RpcError) as failed:
            await self.call(*arguments, **options)
        return failed.value

    async def conversation(self, rig, timeout_s=PATIENCE_S):
        """A call that is open, and has had one answer."""
        messages = SimpleQueue()
        rig.callback(messages.put, None)
        call = self.method("Count", "stream_stream")(iter(messages.get, None), timeout=timeout_s)
        messages.put(b"")
        await asyncio.to_thread(next, call)
        return call


def reason_of(failure):
    return failure.code(), dict(failure.trailing_metadata())["berth-reason"]


@pytest.fixture
def counter():
    counter = Counter()
    counter.address = Address("127.0.0.1", counter.listen("127.0.0.1:0"))
    yield counter
    counter.server.stop(0).wait()


@pytest.fixture(params=["here", "on another node"])
def home(request, rig, far, counter):
    home = rig if request.param == "here" else far
    home.table.open(HOST, "a1", counter.address)
    if home is far:
        rig.table.set_remote(HOST, [far.endpoint()])
    return home


async def test_calls_of_every_sort(rig, home):
    stub, large = Stub(rig), os.urandom(6 * 2**20)
    reply, call = await stub.call("Echo", large, metadata=[("x-id-bin", b"\0\xff")])
    assert reply == large
    assert dict(call.trailing_metadata()).items() >= {"x-id-bin": b"\0\xff", "x-forwarded-proto": "http"}.items()
    assert (await stub.call("Join", iter([b"a", b"", large]), "stream_unary"))[0] == b"a" + large
    assert await asyncio.to_thread(list, stub.method("Spell", "unary_stream")(b"abc")) == [b"a", b"b", b"c"]
    assert await asyncio.to_thread(list, stub.method("Count", "stream_stream")(iter([b"", b""]))) == [b"1", b"2"]

    failure = await stub.failure("Echo", b"fail")
    assert (failure.code(), failure.details()) == (StatusCode.OUT_OF_RANGE, "As asked: ü")
    assert (await stub.failure("Unknown")).code() == StatusCode.UNIMPLEMENTED
    await until(lambda: not home.agent.attempts)


async def test_open_call_is_in_flight_until_it_is_cancelled(rig, home, counter):
    call = await Stub(rig).conversation(rig)
    assert home.agent.attempts == {"a1"}
    call.cancel()
    await until(lambda: counter.cancelled.is_set() and not home.agent.attempts)


async def test_call_that_a_suspend_ends_does_not_blame_the_program(rig, home):
    program = await home.program("a2")
    if home is not rig:
        rig.table.set_remote(HOST, [home.endpoint("a2")])
    failure = asyncio.create_task(Stub(rig).failure("Echo"))
    connection = await program.accept()
    await connection.read(1)
    home.table.hold(HOST, "a2", suspending=True)
    connection.close()
    assert reason_of(await failure) == (StatusCode.UNAVAILABLE, "Suspended")


async def test_program_that_stops_in_a_call_gives_a_status(rig, home):
    call = await Stub(rig).conversation(rig)
    home.table.close(HOST, "a1")
    await until(call.done)
    assert reason_of(call) == (StatusCode.UNAVAILABLE, "Stopped")


async def test_program_that_stops_gracefully_finishes_its_call(rig, counter):
    rig.table.open(HOST, "a1", counter.address)
    client = await Http2Client.of(rig)
    stream = client.open("POST", "/test.Counter/Count", GRPC, end=False)
    client.send(stream, bytes(5))
    await until(lambda: client.answers[stream].body)
    counter.server.stop(PATIENCE_S)
    for count in (2, 3):
        client.send(stream, bytes(5), end=count == 3)
        await until(lambda count=count: client.answers[stream].body.endswith(b"%d" % count))
    assert (await client.answer(stream)).trailers["grpc-status"] == "0"


async def test_programs_connection_ends_in_order_and_keeps_no_port(rig):
    program, client = await rig.program(), await Http2Client.of(rig)
    stream, server = client.open("POST", "/a/b", GRPC), await program.accept()
    session = H2Connection(H2Configuration(client_side=False))
    session.initiate_connection()
    while not session.streams:
        session.receive_data(await server.read(1))
    session.send_headers(1, [(":status", "200"), ("grpc-status", "0")], end_stream=True)
    server.send(session.data_to_send())
    assert (await client.answer(stream)).fields["grpc-status"] == "0"
    last = session.receive_data(await server.rest())[-1]
    assert (type(last), last.error_code) == (events.ConnectionTerminated, 0)

    ends = [f"0100007F:{server.writer.get_extra_info(end)[1]:04X}" for end in ("peername", "sockname")]
    server.close()
    await until(lambda: " ".join(ends) not in Path("/proc/net/tcp").read_text())


async def test_wait_for_a_wake_counts_against_the_deadline(rig, counter):
    stub = Stub(rig)
    assert (await stub.failure("Echo", timeout_s=0.05)).code() == StatusCode.DEADLINE_EXCEEDED
    await until(lambda: not rig.table.waiting)

    client = await Http2Client.of(rig)
    late, patient = (
        client.open("POST", "/test.Counter/TimeLeft", GRPC, ("grpc-timeout", timeout), end=False)
        for timeout in ("200m", "9S")
    )
    client.send(patient, bytes(5), end=True)
    assert (await client.answer(late)).fields["grpc-status"] == "4"
    rig.table.open(HOST, "a1", counter.address)
    assert 0 < float((await client.answer(patient)).body[5:]) < 8.85


@limits(wait_s=0.01)
async def test_refusals_are_grpc_statuses(rig, counter):
    rig.table.open("locked.default", "a1", counter.address, guard=Guard(Access.TOKEN, "0" * 64))
    plain = await rig.program("a2", "plain.default")
    assert reason_of(await Stub(rig, "locked.default").failure("Echo")) == (StatusCode.UNAUTHENTICATED, "Unauthorized")
    assert reason_of(await Stub(rig, "x" * 64).failure("Echo")) == (StatusCode.UNIMPLEMENTED, "NotFound")
    assert reason_of(await Stub(rig).failure("Echo")) == (StatusCode.UNAVAILABLE, "WaitTimeout")

    failing = asyncio.create_task(Stub(rig, "plain.default").failure("Echo"))
    (await plain.accept()).send(b"HTTP/1.1 505 HTTP Version Not Supported\r\n\r\n")
    assert reason_of(await failing) == (StatusCode.UNAVAILABLE, "BadResponse")


async def test_crashed_actors_log_is_not_quoted(rig):
    rig.agent.on["wanted"] = lambda host: rig.table.refuse(host, 502, "Exited", "Its last output: a secret")
    failure = await Stub(rig).failure("Echo")
    assert (reason_of(failure), "secret" in failure.details()) == ((StatusCode.UNAVAILABLE, "Exited"), False)


async def test_program_that_gives_no_window_holds_the_client_back(rig):
    await rig.program()
    client = await Http2Client.of(rig)
    assert await client.flood(client.open("POST", "/a/b", GRPC, end=False)) < 2**20


async def test_client_that_gives_no_window_holds_the_program_back(rig, counter):
    rig.table.open(HOST, "a1", counter.address)
    client, message = await Http2Client.of(rig), b"\0" + (2**21 - 5).to_bytes(4) + bytes(2**21 - 5)
    client.unread.add(stream := client.open("POST", "/test.Counter/Echo", GRPC, end=False))
    await client.upload(stream, message)
    client.send(stream, b"", end=True)
    await until(lambda: len(client.answers[stream].body) == 2**16 - 1)
    await Stub(rig).call("Echo", message)
    assert len(rig.table.route_of) == 1

    client.session.increment_flow_control_window(2**22, stream)
    client.flush()
    answer = await client.answer(stream)
    assert (answer.body == message, answer.trailers["grpc-status"]) == (True, "0")
