import asyncio
import os
import threading
from itertools import count

import pytest
import zmq

from berth.stream import ByClock, ByCount, ByEventTime, Run, follow, pushed, source
from berth.stream.events.codec import BATCH_EVENTS, Batch
from berth.stream.events.stats import Stats
from berth.stream.worker import app, runner
from berth.stream.worker.subscribers import subscribers, taps
from berth.stream.worker.transport import receiver, sender, sockets
from berth.stream.worker.transport.messages import Delivery, Fetch, Ping, Pong
from berth.stream.worker.transport.sockets import CurveContext
from tests.unit.stream.rig import KEY, Rig, eventually


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr(app, "KEEPALIVE_S", 0.05)
    monkeypatch.setattr(app, "LAST_HEARTBEAT_S", 0)
    async with Rig() as rig:
        yield rig


@pytest.fixture
def impatient(monkeypatch):
    for module in (sender, receiver):
        monkeypatch.setattr(module, "PEER_TIMEOUT_S", 1.0)


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


def behind(gate, events):
    def read(context):
        gate.wait()
        return events[context.index :: context.workers]

    return read


def counted(flow, window, **options):
    keyed = flow.key_by(lambda number: number % 7, stage="count", **options)
    return keyed.window(window).reduce(lambda total, _: total + 1, int).sink()


def in_order(windows):
    return sorted(windows, key=lambda window: (window["key"], window["start"]))


async def test_a_finite_source_ends_every_stage_with_the_answer_of_one_process(rig, gate):
    numbers = source(behind(gate, range(30_000)), workers=2)
    pipeline = counted(numbers, ByEventTime(1000, every_s=500, time=float), workers=3)
    stream = await rig.start(pipeline)
    subscriber = await stream.last.subscribe()
    gate.set()
    assert in_order(await subscriber.take()) == in_order(Run(pipeline))
    await stream.ended(*stream.all)
    assert len(stream.done) == 5


async def test_a_subscriber_gets_the_last_events_of_a_worker_that_the_server_already_calls_done(rig, gate):
    def read(context):
        (gate, late)[context.index].wait()
        return [context.index]

    rig.callback((late := threading.Event()).set)
    stream = await rig.start(source(read, workers=2).sink())
    subscriber, slow = await stream.last.subscribe(), stream["source", 1]
    stream.done.add(("source", 1))
    stream.unlist(slow)
    gate.set()
    [subscription] = stream.last.worker._subscribers._subscriptions
    await eventually(lambda: stream.last.task.done() or any(feed.ended for feed in subscription.feeds))
    late.set()
    assert await subscriber.take() == [0, 1]


async def test_a_stage_that_is_slow_to_connect_misses_nothing(rig, gate):
    seen = []
    stream = await rig.start(source(behind(gate, range(100))).stage("late").sink(seen.append))
    await stream["late", 0].kill()
    stream.unlist(stream["late", 0])
    await stream.launch("late", 0)
    stream.unlist(successor := stream["late", 0])
    gate.set()
    await eventually(lambda: stream.counters("source").emitted == 100)
    stream.listed["late", 0] = successor
    rig.announce("logs")
    await stream.ended(successor)
    assert seen == list(range(100))


async def test_a_slow_stage_slows_a_pulled_source_which_is_not_taken_for_hung(rig, gate, impatient, monkeypatch):
    monkeypatch.setattr(runner, "STUCK_S", 1.5)
    pulled = count()
    stream = await rig.start(source(lambda _: pulled).stage("slow").sink(lambda _: gate.wait()))
    await eventually(lambda: stream.last.worker.stuck)
    assert (await stream.last.heartbeat())[0] == 503
    assert (await stream["source", 0].heartbeat())[0] == 200
    assert next(pulled) < 10 * BATCH_EVENTS
    assert stream.counters().dropped == 0


async def test_pushed_events_are_buffered_and_then_dropped(rig, gate, monkeypatch):
    monkeypatch.setattr(sender, "PUSH_BUFFER_EVENTS", 1000)
    stream = await rig.start(pushed().filter(lambda _: gate.wait()).stage("out").sink())
    replies = [await stream.last.push(range(500)) for _ in range(10)]
    accepted = sum(reply["accepted"] for reply in replies)
    assert 1000 <= accepted <= 3000
    assert stream.counters().dropped == sum(reply["dropped"] for reply in replies) == 5000 - accepted
    gate.set()
    await eventually(lambda: stream.counters("out").emitted == accepted)


async def test_a_malformed_line_is_counted_and_skipped(rig):
    stream = await rig.start(pushed().sink())
    subscriber = await stream.last.subscribe()
    body = b'{"a": 1}\n{"a": \n\n"\xff"\n' + b"[" * 100_000 + b'\n{"a": 2}'
    reply = await stream.last.request("POST", "/events", data=body)
    assert reply == (202, {"accepted": 2, "dropped": 0, "malformed": 3})
    assert await subscriber.take(2) == [{"a": 1}, {"a": 2}]
    assert stream.counters().malformed == 3


@pytest.mark.parametrize("noticed", [True, False])
async def test_events_for_a_dead_worker_are_counted_and_the_others_go_on(rig, gate, impatient, noticed):
    stream = await rig.start(counted(source(behind(gate, range(50_000))), ByCount(10), workers=2))
    await (dead := stream["count", 1]).kill()
    if noticed:
        stream.unlist(dead)
    gate.set()
    await stream.ended(stream["source", 0], stream["count", 0])
    assert 0 < stream.counters("source").dropped == 50_000 - stream.counters("count").received < 50_000


async def test_a_dead_sender_holds_no_window_open(rig, gate, impatient):
    def read(context):
        gate.wait()
        yield from (0, 70) if context.index == 0 else ()
        threading.Event().wait()

    stream = await rig.start(counted(source(read, workers=2), ByEventTime(10, time=float)))
    subscriber = await stream.last.subscribe()
    await stream["source", 1].kill()
    gate.set()
    assert await subscriber.take(1) == [{"key": 0, "start": 0, "end": 10, "value": 1}]


async def test_a_version_that_is_stopped_passes_on_all_that_it_accepted(rig):
    old = await rig.start(counted(pushed(workers=2).stage("middle", workers=2), ByClock(3600), workers=2))
    subscriber = await old.last.subscribe()
    for index in (0, 1, 0):
        assert (await old["count", index].push(range(10_000)))["accepted"] == 10_000
    await rig.start(pushed().sink(), generation=2)
    await old.stop(*reversed(old.all))
    assert sum(window["value"] for window in await subscriber.take()) == 30_000
    assert old.counters().dropped == 0


async def test_a_worker_that_is_stopping_does_not_wait_long_for_a_dead_one(rig, gate, monkeypatch):
    monkeypatch.setattr(sender, "PEER_TIMEOUT_S", 3600)
    monkeypatch.setattr(sender, "DRAIN_TIMEOUT_S", 0.2)
    stream = await rig.start(source(behind(gate, range(10**9))).stage("out").sink())
    await stream.last.kill()
    gate.set()
    await eventually(lambda: stream.counters("source").emitted)
    await stream.stop(stream["source", 0])
    assert stream.counters("source").dropped == stream.counters("source").emitted


async def test_scaling_up_and_down_loses_no_event_and_no_subscriber(rig):
    stream = await rig.start(pushed().key_by(int, stage="out").events().sink())
    subscriber = await stream.last.subscribe()
    for size in (4, 2, 1):
        await stream.last.push(range(1000))
        await stream.scale("out", size)
        await stream.last.push(range(1000, 2000))
        assert sorted(await subscriber.take(2000)) == list(range(2000))


async def test_each_subscriber_has_its_own_query(rig):
    stream = await rig.start(pushed().stage("out", workers=2).sink())
    high, low = (
        await stream.last.subscribe(query="select n where n > 7"),
        await stream.last.subscribe(mql="select * where n < 1"),
    )
    await stream.last.push({"n": n, "more": True} for n in range(10))
    assert await high.take(2) == [{"n": 8}, {"n": 9}]
    assert await low.take(1) == [{"n": 0, "more": True}]
    assert (await stream.last.heartbeat())[1]["subscribers"] == 2


async def test_a_slow_subscriber_loses_only_its_own_events_and_is_told(rig, monkeypatch):
    monkeypatch.setattr(taps, "BACKLOG_BYTES", 2**20)
    stream = await rig.start(pushed().map(lambda number: [number, "x" * 10_000]).sink())
    slow, quick = await stream.last.subscribe(), await stream.last.subscribe()
    pushes = 0
    while not stream.counters().unsent:
        await stream.last.push(range(50))
        assert len(await quick.take(50)) == 50
        pushes += 1
    reading = asyncio.create_task(slow.take())
    await stream.stop(stream.last)
    assert len(await reading) + slow.lost == 50 * pushes
    assert (slow.lost, quick.lost) == (stream.counters().unsent, 0)


async def test_an_event_that_a_query_skips_is_counted_and_its_subscriber_is_told(rig):
    stream = await rig.start(pushed().sink())
    picky, plain = await stream.last.subscribe(query="select * where text ==~ /.*a.*/"), await stream.last.subscribe()
    await stream.last.push([{"text": "a" * 2**21}, {"text": "b"}, {"text": "a"}])
    assert await picky.take(1) == [{"text": "a"}]
    assert len(await plain.take(3)) == 3
    assert (picky.lost, plain.lost, stream.counters().unsent) == (1, 0, 1)


async def test_a_subscription_that_was_cut_off_is_told_what_it_missed(monkeypatch):
    monkeypatch.setattr(taps, "PEER_TIMEOUT_S", -1)
    sink, replies = taps.Taps(stats := Stats()), []
    fetch = Fetch("a1", b"link", None, from_start=True, counted=False, wanted=False)
    sink.handle(fetch, replies.append)
    sink.publish(Batch(2, b"1\n2"))
    sink.tick()
    sink.publish(Batch(1, b"3"))
    sink.handle(fetch, replies.append)
    assert replies[-1].offset == stats.counters.unsent == 3
    sink.tick()
    assert stats.counters.unsent == 3


async def test_subscribers_are_bounded_and_one_that_leaves_makes_room(rig, monkeypatch):
    monkeypatch.setattr(subscribers, "MAX_SUBSCRIBERS", 1)
    stream = await rig.start(pushed().sink())
    first = await stream.last.subscribe()
    status, error = await stream.last.request("GET", "/")
    assert (status, error["reason"]) == (503, "TooManySubscribers")
    first.response.close()
    await eventually(lambda: not stream.last.worker._figures().subscribers)
    await stream.last.subscribe()


async def test_a_follower_gets_each_event_once_through_an_upgrade(rig):
    old = await rig.start(pushed().stage("out", workers=3).sink())
    follower = await rig.start(follow("logs", query="select * where n >= 10", workers=2).sink(), name="follower")
    subscriber = await follower.last.subscribe()
    await eventually(lambda: all(old["out", index].worker._taps._taps for index in range(3)))
    assert (await old.last.heartbeat())[1]["subscribers"] == 1
    for n in range(20):
        await old.last.push([{"n": n}])
    new = await rig.start(pushed().sink(), generation=2)
    await new.last.push({"n": n} for n in range(20, 30))
    await old.stop(*old.all)
    assert sorted(event["n"] for event in await subscriber.take(20)) == list(range(10, 30))


async def test_a_source_that_raises_fails_its_worker_after_passing_on_what_it_gave(rig):
    def read(_):
        yield 1
        raise OSError("the disk is gone")

    stream = await rig.start(source(read).stage("out").sink())
    with pytest.raises(OSError, match="the disk is gone"):
        await stream.ended(stream["source", 0])
    assert stream.counters("out").emitted == 1
    assert not stream.last.task.done()


@pytest.mark.parametrize(
    ("method", "path", "options", "status"),
    [
        ("GET", "/?query=select", {}, 400),
        ("GET", "/nothing", {}, 404),
        ("GET", "/berth/heartbeat", {"headers": {"X-Forwarded-For": "127.0.0.1"}}, 404),
        ("POST", "/events", {"data": b"1"}, 404),
    ],
)
async def test_a_refusal_says_why(rig, gate, method, path, options, status):
    stream = await rig.start(source(behind(gate, [])).sink())
    found, error = await stream.last.request(method, path, **options)
    assert found == status
    assert {"reason", "message"} <= error.keys()


async def test_knowing_the_servers_public_key_is_not_enough(rig):
    stream = await rig.start(pushed().sink())
    address, replies = stream.last.address, []
    stranger = CurveContext(KEY)
    rig.callback(stranger.close)
    stranger._client_public, stranger._client_secret = sockets._key_pair("another", b"client")
    channel = stranger.connect(address.host, address.data_port, replies.append)
    monitor = channel._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH)
    rig.callback(monitor.close)
    channel.send(Ping(address.attempt, b"link", None, 0))
    await eventually(lambda: monitor.poll(0))
    assert replies == []


async def test_a_peer_that_sends_nonsense_stops_nothing(rig):
    stream = await rig.start(pushed().sink())
    address, replies, peer = stream.last.address, [], CurveContext(KEY)
    rig.callback(peer.close)
    channel = peer.connect(address.host, address.data_port, replies.append)
    channel.send_frames([os.urandom(100)])
    channel.send(Ping("another attempt", b"link", None, 7))
    channel.send(Ping(address.attempt, b"link", None, 0))
    channel.send(Delivery(address.attempt, b"link", None, 1, 5, b"\xc1", sender.Progress()))
    await eventually(lambda: stream.counters().malformed == 5 and replies)
    assert replies[0] == Pong(0)
