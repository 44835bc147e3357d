"""The wake that the server begins for a call of the API, before any node has asked for the actor."""

from berth.kinds.actor.calls import CallArrived
from berth.model.api.status import State

AWAKE = {State.RUNNING, State.FROZEN}


def arrive(berth, actor):
    berth.server.step(CallArrived(actor.key, "n1"))


def test_a_call_wakes_an_actor_with_no_word_from_a_node(berth, node):
    berth.call(berth.actor("idle"))
    arrive(berth, actor := berth.actor())
    actor.becomes(State.RUNNING)


def test_in_a_full_pool_the_victim_is_chosen_only_when_the_node_has_told_of_its_use(berth, node):
    berth.pool(workers=2)
    a, b, c = (berth.actor(name) for name in "abc")
    for actor in (a, b, a):
        berth.call(actor)

    arrive(berth, c)
    berth.wait(0.2)
    assert ({a.state, b.state} <= AWAKE, c.state) == (True, State.SUSPENDED)

    berth.call(c)
    assert (a.state in AWAKE, b.state in AWAKE) == (True, False)
