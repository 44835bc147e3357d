"""When a leader gives way, and to whom, on a clock that the test moves."""

import math
from types import SimpleNamespace as Stub

import pytest

from berth.server.ha import election as elections
from berth.server.ha import reach
from berth.store.leadership import Leader, Peer

NODE_LEASE_S = 15.0


@pytest.fixture
def clock(monkeypatch):
    clock = Stub(now=1000.0)
    for module in (elections, reach):
        monkeypatch.setattr(module, "uptime", lambda: clock.now)
    return clock


@pytest.mark.parametrize(
    ("silent_s", "standby_unreached_s", "led_s", "gives_way"),
    [
        (9, 1, 100, True),
        (3, 1, 100, False),  # A node's heartbeat is only just due.
        (9, math.inf, 100, False),
        (100, 50, 100, False),  # The standby was reached later, but is out of reach too.
        (100, 1, 2, False),  # Nobody has had the time to find it.
    ],
)
async def test_a_leader_gives_way_only_to_a_server_in_reach(clock, silent_s, standby_unreached_s, led_s, gives_way):
    election = elections.Election(Stub(server="a", address="a:1"))
    election.peers = {"b": Peer("b:1", standby_unreached_s)}
    nodes = Stub(waiting={}, connections={1: Stub(record=Stub(heard_at=-silent_s))})
    control, judge = Stub(cluster=Stub(now=0, nodes=nodes)), reach.Reach(election, None, NODE_LEASE_S)

    assert judge.should_step_down(control, clock.now - led_s) == gives_way
    election.note_reached()
    assert not judge.should_step_down(control, clock.now - led_s)


async def test_a_server_out_of_reach_leaves_the_lead_to_a_better_one_but_not_for_ever(clock):
    leaders, claims = [Leader(1, "a", "a:1")], []
    peers = {"a": Peer("a:1", 9), "b": Peer("b:1", 0)}
    candidate = Stub(server="c", address="c:1", attend=lambda _: peers, claim=lambda: claims.append(clock.now))
    candidate.leader = lambda: leaders.pop() if leaders else None
    election = elections.Election(candidate)

    for clock.now in (1000.0, 1000.2, 1000.8, 1001.2):
        election._poll()

    assert claims == [1001.2]
