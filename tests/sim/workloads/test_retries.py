"""What a setback costs: how long the pause after it is, what is held meanwhile, and who else notices."""

from itertools import pairwise

import pytest

from berth.agent.machine.effects import Start
from berth.core.snapshots.replication import COPY_TIMEOUT_S
from berth.core.workloads import quarantine
from berth.kinds.actor import wakes
from berth.model.api.status import Reason, State
from berth.model.names import Kind
from tests.sim.harness.cluster import LEASE_S, document, task

ROUND_S = 0.45
"""The longest that a start, its failure and the clearing up take on a fake host."""


def start_times(berth, node, count):
    """When each of the node's next starts happens."""
    times, before = [], len(node.host.starts)
    for started in range(1, count + 1):
        berth.until(lambda started=started: len(node.host.starts) >= before + started)
        times.append(berth.world.now)
    return times


def test_a_worker_that_cannot_start_is_tried_at_doubling_intervals_until_its_budget_is_spent(berth, node):
    stream = berth.stream(spec={"recovery": {"maxFailures": 7}}, a={"script": "missing"})

    pauses = [later - earlier for earlier, later in pairwise(start_times(berth, node, 7))]

    assert pauses == pytest.approx([each + ROUND_S / 2 for each in (0, 0.25, 0.5, 1, 2, 4)], abs=ROUND_S / 2)
    assert "no such program" in stream.becomes(State.FAILED).status.message
    berth.settle()
    assert (len(node.host.starts), node.host.processes) == (7, {})


def test_a_gang_that_is_never_ready_holds_no_quota_during_ever_longer_pauses(berth, node):
    queue = berth.queue(cpu="4")
    never_ready = task("hang", cpu="2") | {"ready": {"tcp": True}}
    recovery = {"startTimeout": "5s", "maxFailures": 100}
    gang = berth.apply(document("Job", "gang", task=never_ready, count=2, queue="q", recovery=recovery))

    pauses = []
    for _ in range(4):
        berth.until(lambda: len(node.host.processes) == 2)
        berth.until(lambda: not gang.status.instances)
        assert (gang.status.reason, queue.status.usage[0].used, node.host.processes) == (Reason.REQUEUED, "0", {})
        emptied_at = berth.world.now
        pauses.append(start_times(berth, node, 1)[0] - emptied_at)

    assert pauses == pytest.approx([1, 2, 4, 8], abs=0.12)


def test_a_job_with_nowhere_else_to_go_outlasts_its_nodes_silence_and_is_not_started_twice(berth, node):
    job = berth.job(script="exit 0 100").becomes(State.RUNNING)
    attempt = job.attempt

    node.cut_off = True
    job.becomes(State.UNKNOWN, within_s=LEASE_S + 1)
    berth.wait(3 * LEASE_S)
    node.cut_off = False

    assert (job.becomes(State.RUNNING).attempts, job.nodes) == ([attempt], ["n1"])
    job.becomes(State.SUCCEEDED, within_s=100)
    assert node.host.starts == [attempt]


def test_an_overflowing_pool_costs_the_actors_of_another_pool_no_request(berth, node, monkeypatch):
    monkeypatch.setattr(wakes, "MAX_WAITING_ACTORS", 2)
    berth.pool(workers=1)
    berth.pool("other", workers=1)
    berth.template("aside", pool="other").becomes(State.READY)
    bystander = berth.actor("bystander", "aside")
    berth.count_to(bystander, 1)
    holder, *waiting, late = (berth.actor(name) for name in "abcd")
    berth.send(holder, takes_s=100)
    holder.becomes(State.RUNNING)
    for actor in waiting:
        berth.send(actor)
        actor.becomes(State.PENDING)

    answers = [(berth.call(late).status, berth.call(bystander).count) for _ in range(5)]

    assert answers == [(503, count) for count in range(2, 7)]


def test_a_job_whose_checkpoint_cannot_be_copied_goes_on_where_the_checkpoint_is(berth, node):
    berth.add_node("spare")
    berth.queue(cpu="1", within="lowerPriority")
    saving = task("exit 0 10000", cpu="1") | {"runtime": "gvisor"}
    job = berth.apply(document("Job", "low", task=saving, queue="q", onPreemption="checkpoint")).becomes(State.RUNNING)
    (home,) = job.nodes
    berth.server.take_copy = lambda *_: False

    berth.job("high", "exit 0 2", {"cpu": "1"}, queue="q", priority=1).becomes(State.SUCCEEDED)
    assert "being copied" in job.status.message

    assert job.becomes(State.RUNNING, COPY_TIMEOUT_S).nodes == [home]
    assert berth.nodes[home].host.processes[job.attempt].launch.restore
    del berth.server.take_copy


def test_a_template_whose_snapshot_cannot_be_copied_becomes_ready_and_says_what_is_lost(berth, node):
    berth.server.take_copy = lambda *_: False

    template = berth.template(start="clone").becomes(State.READY)

    assert "start cold" in template.status.message
    assert berth.call(berth.actor()).status == 200
    del berth.server.take_copy
    berth.until(lambda: template.status.message is None)


def test_an_init_program_that_hangs_spends_its_workloads_budget(berth, node):
    node.host.fail_next(Start, reason=None, times=2)
    prepared = task("exit 0 1") | {"init": [{"name": "migrate", "command": ["hang"]}]}

    job = berth.apply(document("Job", "job", task=prepared, recovery={"maxFailures": 2, "startTimeout": "5s"}))

    assert job.becomes(State.FAILED).status.reason is Reason.START_FAILED
    assert "init programs" in job.status.message


@pytest.mark.parametrize("asks", [{"cpu": "3"}, {"gpu": "1"}])
def test_a_node_on_its_own_restarts_a_service_only_once_the_room_that_it_lost_is_free_again(berth, asks):
    node = berth.add_node("n1", gpu="2")
    service = berth.service(resources=asks, node="n1").becomes(State.RUNNING)
    replica = service.attempt
    berth.job(script="exit 0 40", resources=asks | ({"gpu": "2"} if "gpu" in asks else {}), priority=1)
    node.host.kill(replica)
    berth.thing(Kind.JOB, "job").becomes(State.RUNNING)

    node.cut_off = True
    berth.wait(30)
    assert replica not in node.host.processes

    berth.until(lambda: replica in node.host.processes)
    berth.heal()


@pytest.mark.parametrize(("reason", "blamed"), [(Reason.HOST_ERROR, True), (Reason.SNAPSHOT_UNAVAILABLE, False)])
def test_failed_wakes_set_their_node_aside_unless_the_store_is_at_fault(berth, node, reason, blamed):
    berth.pool(workers=quarantine.WORKLOADS)
    actors = [berth.actor(f"a{n}") for n in range(quarantine.WORKLOADS)]
    for actor in actors:
        berth.count_to(actor, 1)
        berth.suspend(actor)
    berth.add_node("spare")
    node.host.fail_next(Start, reason, times=100)

    for actor in actors:
        berth.send(actor)
    berth.until(lambda: all(actor.state is State.RUNNING for actor in actors))

    assert (Reason.SET_ASIDE in berth.thing(Kind.NODE, "n1").events) is blamed
    assert [berth.call(actor).count for actor in actors] == [3] * len(actors)
