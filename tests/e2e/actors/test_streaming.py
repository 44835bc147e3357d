"""Traffic that is more than a short request, through the router and into a sleeping actor."""

import hashlib
import random

import pytest

from tests.e2e.harness.actors import talk_over_websocket
from tests.e2e.harness.cases import slow_on_gvisor

pytestmark = pytest.mark.shares_berth


def test_a_websocket_wakes_an_actor_and_carries_messages_both_ways(berth, runtime):
    (a,) = berth.actors(runtime, "a")
    assert talk_over_websocket(berth.node.router_url, a.host, "one", "två", "three") == ["one", "två", "three"]


def test_events_arrive_as_they_are_sent(berth, runtime):
    (a,) = berth.actors(runtime, "a")
    with a.listening() as events:
        assert next(events) == 0
        for _ in range(3):
            assert a.count() == next(events)


@pytest.mark.slow
def test_a_suspend_is_not_held_up_for_ever_by_an_open_stream(berth, runtime):
    (a,) = berth.actors(runtime, "a")
    a.count(2)
    with a.listening():
        a.suspend()
    assert a.count() == 3


@slow_on_gvisor
def test_a_large_body_goes_in_and_comes_out_whole(berth, runtime):
    (a,) = berth.actors(runtime, "a")
    body = random.Random(1).randbytes(48 << 20)
    reply = a.request("POST", "/echo", body)
    assert (reply.status, hashlib.sha256(reply.body).digest()) == (200, hashlib.sha256(body).digest())
