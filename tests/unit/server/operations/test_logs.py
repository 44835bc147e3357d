"""The logs route against real log files and a node's real answers. Only the core's records are stood in for."""

import asyncio
from collections import defaultdict
from types import SimpleNamespace as Stub

import msgspec
import pytest

from berth.agent.executor import calls
from berth.agent.host import NodeHome
from berth.agent.storage import log_index
from berth.agent.storage.logs import empty, last_output, trim
from berth.kinds.catalog import policies
from berth.model.api.status import State
from berth.model.errors import Unavailable
from berth.model.link.calls import Call
from berth.model.names import Key, Kind
from berth.server.control.feed import ChangeFeed
from berth.server.operations.objects import logs
from berth.system.clock import epoch_now
from tests.unit.served import served


class World:
    """One workload, `w`. It plays the control, the cluster, the record, the policy and every node's host."""

    def __init__(self, folder):
        self.home, self.feed, self.cluster = NodeHome("0", folder), ChangeFeed(), self
        self.monitors = self
        self.home.logs.mkdir()
        self.slots = defaultdict(lambda: Stub(history=[]))
        self.policies = policies()
        self.attempts, self.away, self.begun = {}, set(), 0
        self.slot_count, self.state = 1, State.RUNNING

    def begins(self, attempt, text="", slot=0, node="a"):
        self.begun += 1
        self.attempts[attempt] = Stub(
            id=attempt, attempt=attempt, slot=slot, node=node, began_at=self.begun, stage=None
        )
        self.slot_count = max(self.slot_count, slot + 1)
        self.writes(attempt, text)
        self.changed()

    def writes(self, attempt, text, ago_s=0):
        with self.home.log(attempt).open("a") as file:
            file.write(text)
        log_index.note(self.home.log(attempt), self.home.log(attempt).stat().st_size, epoch_now() - ago_s)

    def ends(self, attempt):
        ended = self.attempts.pop(attempt)
        self.slots[ended.slot].history.append(ended)
        self.changed()

    def changed(self):
        self.feed.publish([Key.of(kind, "w") for kind in Kind], 0)

    async def logs(self, kind="services", **query):
        async with self.session.get(f"/v1/{kind}/w/logs", params=query) as reply:
            return await reply.text()

    async def follow(self, kind="services", **query):
        return (await self.session.get(f"/v1/{kind}/w/logs", params={"follow": "true", **query})).content

    async def ask(self, node, question, answer):
        if node in self.away:
            raise Unavailable(f'Node "{node}" is not connected.')
        reply = await calls.reply_to(Call(0, question), self, None, None)
        return msgspec.msgpack.decode(reply.answer, type=answer)

    async def read(self, _keys, reader):
        return reader(self)

    def is_running(self, attempt):
        return attempt in self.attempts

    def workload(self, _key):
        return self

    def require(self, _type, _key):
        return self

    def live(self, _workload):
        return list(self.attempts.values())

    @property
    def slots_with_logs(self):
        return range(self.slot_count)

    def status(self, _cluster, _workload):
        return Stub(state=self.state)


@pytest.fixture
async def world(tmp_path, monkeypatch):
    world = World(tmp_path)
    monkeypatch.setattr(logs, "policy_of", lambda *_: world)
    monkeypatch.setattr(logs, "RETRY_PAUSE_S", 0.01)
    async with served(control=world) as world.session:
        yield world


async def test_a_service_between_attempts_shows_its_last(world):
    for name in ("one", "two", "three"):
        world.begins(name, f"{name}\n")
        world.ends(name)
    assert (await world.logs(), await world.logs(previous="true")) == ("three\n", "two\n")


async def test_a_previous_attempt_that_there_never_was_is_not_found(world):
    world.begins("only", "only\n")
    world.begins("other", "other\n", slot=1)
    async with world.session.get("/v1/services/w/logs", params={"previous": "true"}) as reply:
        assert (reply.status, "has no previous attempt" in await reply.text()) == (404, True)


async def test_both_sides_of_a_rolling_update_are_shown(world):
    world.begins("old", "old 1\nold 2\n")
    world.begins("other", "other\n", slot=1, node="b")
    world.begins("new", "new 1\nnew 2\n")
    assert await world.logs(tail=1) == "old 2\nnew 2\nother\n"
    assert await world.logs(index=0, previous="true") == "old 1\nold 2\n"

    world.ends("new")
    assert await world.logs(index=0, tail=1) == "old 2\nnew 2\n"


async def test_since_and_tail_run_across_an_actors_attempts(world):
    world.begins("first")
    world.writes("first", "1\n", ago_s=900)
    world.writes("first", "2\n3\n", ago_s=100)
    world.ends("first")
    world.begins("second", "4\n", node="b")

    assert await world.logs("actors") == "1\n2\n3\n4\n"
    assert await world.logs("actors", since=300) == await world.logs("actors", since=300, tail=9) == "2\n3\n4\n"
    assert await world.logs("actors", since=300, tail=2) == "3\n4\n"
    assert await world.logs("actors", since=300, previous="true") == "2\n3\n"
    assert await world.logs("actors", since=50) == "4\n"


async def test_following_takes_up_updates_and_new_replicas_in_whole_lines(world):
    world.begins("old")
    world.writes("old", "stale\n", ago_s=900)
    lines = await world.follow(since=60)
    world.writes("old", "fresh\n")
    assert await lines.readline() == b"fresh\n"

    world.begins("new", "new\nhalf ")
    assert await lines.readline() == b"new\n"
    world.writes("old", "still serving\n")
    assert await lines.readline() == b"still serving\n"
    world.begins("added", "added\n", slot=1)
    assert await lines.readline() == b"added\n"
    world.writes("new", "a line\n")
    assert await lines.readline() == b"half a line\n"


async def test_following_a_job_keeps_its_attempts_in_order_and_ends_with_it(world):
    world.begins("first", "begun\n")
    lines = await world.follow("jobs")
    assert await lines.readline() == b"begun\n"

    world.writes("first", "x\n" * 400_000)
    world.ends("first")
    world.begins("second", "done\n")
    world.state = State.SUCCEEDED
    world.ends("second")

    async with asyncio.timeout(30):
        assert await lines.read() == b"x\n" * 400_000 + b"done\n"


async def test_a_node_out_of_reach_hides_no_other_and_is_followed_when_it_returns(world):
    world.begins("far", "far 1\nfar 2\n", node="b")
    world.begins("near", "near\n", slot=1)
    world.away.add("b")
    notice = b'[berth] The log of attempt far is out of reach. Node "b" is not connected.\n'
    assert await world.logs(tail=1) == notice.decode() + "near\n"

    lines = await world.follow(tail=1)
    assert {await lines.readline(), await lines.readline()} == {notice, b"near\n"}
    world.away.clear()
    assert await lines.readline() == b"far 2\n"


@pytest.mark.parametrize(
    ("kind", "query", "words"),
    [("secrets", {}, "has no logs"), ("jobs", {"index": 1}, "has no index 1"), ("jobs", {"since": "-1"}, "since")],
)
async def test_a_request_that_makes_no_sense_is_refused(world, kind, query, words):
    assert words in msgspec.json.decode(await world.logs(kind, **query))["error"]["message"]


async def test_a_log_that_has_lost_its_start_says_so_and_begins_with_a_whole_line(world):
    line, notice = "a line of some length\n", logs.DROPPED.decode()
    world.begins("a", line * 5000)
    trim(world.home.log("a"), 10_000)

    for query in ({}, {"tail": "5000"}, {"since": "60"}):
        first, *rest = (await world.logs(**query)).splitlines(keepends=True)
        assert (first, set(rest)) == (notice, {line})
    assert await world.logs(tail="2") == line * 2

    empty(world.home.log("a"))
    assert (await world.logs(), last_output(world.home.log("a"))) == (notice, "")
    world.writes("a", "again\n")
    assert await world.logs() == f"{notice}again\n"
