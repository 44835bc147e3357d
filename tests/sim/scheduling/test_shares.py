"""With nothing configured, a namespace that holds more than its share gives way to one that waits."""

import math

import pytest

from berth.core.scheduling import shares
from berth.core.workloads.attempts import GAVE_WAY
from berth.kinds.actor import wakes
from berth.model.api.status import Reason, State
from berth.model.attempts import DRAIN_S
from tests.sim.harness.cluster import AWAKE, Berth
from tests.sim.harness.host import Condition, Pull
from tests.sim.harness.tenants import Tenant

SERVED_WITHIN_S = shares.MIN_RUN_S + shares.LOOK_AGAIN_S + DRAIN_S + 3
GIB = {"resources": {"memory": "1Gi"}}


@pytest.fixture
def hog(berth, node):
    return Tenant(berth, "hog")


@pytest.fixture
def quiet(berth, node):
    return Tenant(berth, "quiet")


def running(actors):
    return [each for each in actors if each.state in (State.RUNNING, State.FROZEN)]


def given_way(berth):
    return sum(event.message == GAVE_WAY.message for event in berth.server.events)


def seconds_to_serve(berth, actor):
    began = berth.world.now
    assert berth.call(actor).status == 200
    return berth.world.now - began


@pytest.mark.parametrize("full", ["pool", "node"])
@pytest.mark.parametrize("by", ["keep-awake", "websocket", "work"])
def test_one_that_keeps_every_worker_awake_gives_way_and_loses_nothing(berth, hog, quiet, full, by):
    berth.pool(workers=4 if full == "pool" else 50)
    fields = GIB if full == "node" else {}
    guest, *_ = quiet.actors(1, fields)
    held = hog.actors(4, fields, idle=AWAKE | {"awakeWhileAtWork": True})
    for actor in held:
        process = berth.call(actor).process
        if by == "work":
            process.condition = Condition(works_until=berth.world.now + 300)
        else:
            (hog.keep_awake if by == "keep-awake" else hog.connect)(actor)
    berth.wait(5)

    assert seconds_to_serve(berth, guest) < SERVED_WITHIN_S
    berth.wait(2)
    assert (len(running(held)), given_way(berth)) == (3, 1)

    [victim] = [each for each in held if not running([each])]
    berth.delete(guest)
    if by != "websocket":
        victim.becomes(State.RUNNING)
    assert (berth.call(victim).count, victim.status.rollbacks) == (2, 0)


def test_two_that_both_want_everything_come_to_rest_at_half_each(berth, hog, quiet):
    berth.pool(workers=5)
    first, second = hog.actors(5), quiet.actors(5)
    hog.keep_awake(*first)
    berth.wait(5)
    quiet.keep_awake(*second)
    berth.wait(200)

    assert (len(running(first)), len(running(second)), given_way(berth)) == (3, 2, 2)


def test_a_lesser_namespace_keeps_its_worker_between_requests_and_lends_it_when_they_end(berth, hog, quiet):
    berth.pool(workers=2)
    held, [guest] = hog.actors(3), quiet.actors(1)
    hog.keep_awake(*held)
    for _ in range(20):
        berth.wait(5)
        assert berth.call(guest).status == 200
    assert given_way(berth) == 1

    berth.until(lambda: len(running(held)) == 2, within_s=shares.TURN_S + 5)


def test_namespaces_take_turns_at_a_single_worker(berth, hog, quiet):
    berth.pool(workers=1)
    [held], [guest] = hog.actors(1), quiet.actors(1)
    hog.keep_awake(held)
    held.becomes(State.RUNNING)

    assert shares.TURN_S - 1 < seconds_to_serve(berth, guest) < shares.TURN_S + SERVED_WITHIN_S
    quiet.keep_awake(guest)
    berth.wait(5 * shares.REST_S)
    assert 4 <= given_way(berth) <= 11


def test_a_job_gets_its_share_of_a_full_node_and_no_more(berth, hog, quiet):
    held = hog.actors(4, GIB)
    hog.keep_awake(*held)
    berth.wait(5)

    jobs = [quiet.job(f"j{index}", fields=GIB) for index in range(4)]
    berth.wait(100)

    assert (len(running(held)), len(running(jobs))) == (2, 2)


def test_a_start_that_never_ends_gives_way_too(berth, node, hog, quiet):
    berth.pool(workers=2)
    held, [guest] = hog.actors(2, recovery={"startTimeout": "1d"}), quiet.actors(1)
    node.host.pull = Pull(10**5)
    hog.keep_awake(*held)
    berth.wait(shares.TURN_S)
    node.host.pull = None

    assert [each.state for each in held] == [State.RESUMING] * 2
    assert seconds_to_serve(berth, guest) < SERVED_WITHIN_S


def test_one_backlog_does_not_fill_the_line_for_others(berth, hog, quiet, monkeypatch):
    monkeypatch.setattr(wakes, "MAX_WAITING_ACTORS", 3)
    berth.pool(workers=2)
    (*held, refused), [guest] = hog.actors(6, priority=1000), quiet.actors(1)
    hog.keep_awake(*held)
    berth.wait(5)

    assert berth.call(refused).reason == Reason.NO_CAPACITY
    assert seconds_to_serve(berth, guest) < SERVED_WITHIN_S


def test_why_names_each_holder_and_its_cause_to_those_who_may_know(berth, hog, quiet):
    berth.pool(workers=4)
    socket, kept, working, waiting = hog.actors(4, idle=AWAKE | {"awakeWhileAtWork": True})
    [guest] = quiet.actors(1)
    quiet.keep_awake(guest)
    hog.connect(socket)
    hog.keep_awake(kept)
    berth.call(working).process.condition = Condition(works_until=berth.world.now + 100)
    berth.wait(5)
    berth.send(waiting)
    berth.wait(1)

    said = hog.why(waiting)
    assert 'Actor "hog/counter0" holds a worker, and has a request in flight, such as an open WebSocket' in said
    assert 'Actor "hog/counter1" holds a worker, and is kept awake for another 29d23h.' in said
    assert 'Actor "hog/counter2" holds a worker, and is at work: make (pid 7).' in said
    assert "Actors of other namespaces that hold a worker: 1." in said
    assert "quiet" not in said
    assert 'Actor "quiet/counter0" holds a worker, and is kept awake' in hog.why(waiting, as_admin=True)


def contend(seed):
    """Greedy namespaces do as they like. One that asks for no more than an equal part is always served in time."""
    berth = Berth(seed)
    pick, berth.server.lazy = berth.world.random.choice, bool(seed % 2)
    greedy = [Tenant(berth, f"hog{index}") for index in range(pick([1, 2]))]
    modest, share, by_pool = Tenant(berth, "quiet"), pick([1, 2]), pick([True, False])
    places = share * (len(greedy) + 1)
    sizes = pick([[places], [places // 2, places - places // 2]])
    for index, size in enumerate(sizes):
        berth.add_node(f"n{index}", memory="64Gi" if by_pool else f"{size}Gi")
    berth.pool(workers=places if by_pool else pick([None, 50]))
    guests = modest.actors(share, GIB)
    held = [(each, actor) for each in greedy for actor in each.actors(places + 2, GIB, priority=pick([0, 9]))]

    for _ in range(8):
        for _ in range(pick([3, 12])):
            tenant, actor = pick(held)
            if berth.world.chance(0.2):
                tenant.keep_awake(actor)
            else:
                pick(list(berth.nodes.values())).request(actor.key.host, pick([0.002, 0.5, 3, 10**6]), math.inf)
            berth.wait(pick([0.01, 0.3, 3]))
        assert seconds_to_serve(berth, pick(guests)) < SERVED_WITHIN_S, f"seed {seed}"
    assert not any(actor.status.rollbacks for _, actor in held)
    berth.clear_away()


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(each, marks=pytest.mark.slow) for each in range(4, 60))])
def test_a_waiting_namespace_below_its_share_is_served_within_a_bound(seed):
    contend(seed)


def test_without_shares_that_bound_is_missed(monkeypatch):
    monkeypatch.setattr(shares.Shares, "claim", lambda *_: None)
    with pytest.raises(AssertionError):
        contend(0)
