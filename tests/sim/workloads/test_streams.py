from collections import Counter

import pytest

from berth.agent.machine.effects import AwaitReady, Start
from berth.agent.machine.events import LeaveAsked, LivenessFailed, Sampled
from berth.core.events import DrainAsked
from berth.core.workloads import quarantine
from berth.kinds.stream.handlers import ResubmitAsked
from berth.kinds.stream.status import discovery
from berth.model.api.status import Reason, State
from berth.model.api.streams import Counters, Figures, Sample
from berth.model.errors import Invalid, NotFound
from berth.model.names import Kind

HASTY = {"recovery": {"acceptTimeout": "1s", "startTimeout": "2s", "maxFailures": 3}}


def workers(stream):
    return {(each.stage, each.index): each.attempt for each in stream.status.instances}


def discovered(berth, stream):
    """By generation: the attempts that are listed."""
    found = discovery(berth.server.cluster, berth.server.cluster.objects[stream.key])
    return {each.generation: {w.attempt for stage in each.stages for w in stage.workers} for each in found.versions}


def kill(berth, attempt):
    for node in berth.nodes.values():
        node.host.kill(attempt)


def test_a_replaced_worker_keeps_its_index_and_the_others_run_on(berth, node):
    stream = berth.stream(read=1, count=2).becomes(State.RUNNING)
    before = workers(stream)
    kill(berth, before["count", 1])
    berth.until(lambda: stream.state is State.RUNNING and workers(stream) != before)
    assert {place for place, attempt in workers(stream).items() if attempt != before[place]} == {("count", 1)}
    assert node.host.processes[workers(stream)["count", 1]].launch.task.env["BERTH_INDEX"] == "1"


def test_with_no_capacity_it_spends_nothing_and_starts_when_a_node_joins(berth):
    stream = berth.stream(spec=HASTY, a=2)
    berth.wait(600)
    assert (stream.state, stream.status.reason, stream.status.resubmits) == (State.PENDING, Reason.NO_CAPACITY, 0)
    berth.add_node("late")
    stream.becomes(State.RUNNING)


@pytest.mark.parametrize("resubmit", [True, False])
def test_a_worker_that_a_node_never_starts_goes_elsewhere_unless_told_not_to(berth, node, resubmit):
    berth.add_node("n2")
    node.cut_off = True
    stream = berth.stream(spec={"recovery": {"acceptTimeout": "1s", "maxFailures": 1, "resubmit": resubmit}}, a=2)
    stream.becomes(State.RUNNING if resubmit else State.FAILED, within_s=3)
    assert (stream.nodes, stream.status.reason) == ((["n2", "n2"], None) if resubmit else ([], Reason.ACCEPT_TIMEOUT))


def test_broken_programs_fail_after_their_budget_and_no_node_is_blamed(berth, node):
    berth.add_node("n2")
    streams = [berth.stream(f"s{n}", HASTY, a={"script": "missing"}) for n in range(6)]
    for stream in streams:
        assert stream.becomes(State.FAILED).events.count("StartFailed") == 3
    assert [berth.thing(Kind.NODE, name).events for name in berth.nodes] == [["Connected"]] * 2


def test_a_node_that_cannot_start_several_workloads_is_quarantined_for_a_while(berth, node):
    berth.add_node("n2")
    node.host.fail_next(Start, times=100)
    for n in range(quarantine.WORKLOADS):
        berth.service(f"s{n}").becomes(State.RUNNING)
    shown, tried = berth.thing(Kind.NODE, "n1"), len(node.host.starts)
    assert shown.status.reason is Reason.SET_ASIDE
    assert (berth.stream(a=4).becomes(State.RUNNING).nodes, len(node.host.starts)) == (["n2"] * 4, tried)
    berth.until(lambda: shown.status.reason is None, quarantine.QUARANTINE_S + 1)
    node.host._failures.clear()


def test_the_last_usable_node_is_never_quarantined(berth, node):
    node.host.fail_next(Start, times=4)
    for job in [berth.job(f"j{n}") for n in range(4)]:
        job.becomes(State.SUCCEEDED, within_s=10)


def test_none_starts_until_all_can(berth):
    node = berth.add_node("n1", cpu="3")
    stream = berth.stream(a={"workers": 2, "cpu": "1"}, b={"workers": 2, "cpu": "1"})
    berth.wait(300)
    assert (node.host.starts, stream.status.reason) == ([], Reason.NO_CAPACITY)
    berth.add_node("n2", cpu="1")
    stream.becomes(State.RUNNING)


def test_fifty_at_once_for_ten_places_run_exactly_ten(berth):
    berth.add_node("n1", cpu="10", tasks="100")
    streams = [berth.stream(f"s{n}", a={"cpu": "1"}) for n in range(50)]
    berth.settle()
    assert Counter(stream.state for stream in streams) == {State.RUNNING: 10, State.PENDING: 40}


def test_a_hung_worker_spends_the_budget(berth, node):
    stream = berth.stream(spec={"recovery": {"maxFailures": 1}}, a={"heartbeat": {}}).becomes(State.RUNNING)
    node.tell(LivenessFailed(stream.attempt, heartbeat=True))
    assert "gave no heartbeat for 15s" in stream.becomes(State.FAILED).status.message


def test_a_first_heartbeat_just_inside_the_limit_costs_no_resubmit(berth, node):
    node.host.fail_next(AwaitReady, reason=None)
    stream = berth.stream(spec={"recovery": {"startTimeout": "30s"}}, a={"heartbeat": {}})
    berth.until(lambda: node.host.starts)
    berth.wait(29.99)
    node._finish(node._actions, stream.attempt, node._actions[stream.attempt])
    berth.wait(60)
    assert (stream.state, len(node.host.starts)) == (State.RUNNING, 1)


def test_a_steady_run_clears_the_budget(berth, node):
    stream = berth.stream(spec=HASTY, a={"script": "exit 1 20"})
    berth.wait(200)
    assert stream.state is not State.FAILED
    assert stream.status.resubmits > 3


def test_the_server_may_die_during_a_replacement(berth, node):
    stream = berth.stream(a=2).becomes(State.RUNNING)
    old = workers(stream)["a", 0]
    kill(berth, old)
    berth.until(lambda: workers(stream).get(("a", 0), old) != old)
    newer = workers(stream)
    berth.server.crash(2)
    berth.settle()
    assert (workers(stream), set(node.host.processes)) == (newer, set(newer.values()))


def test_a_place_is_usable_after_a_cancel_during_a_cut_link(berth):
    node = berth.add_node("n1", cpu="2")
    bystander = berth.stream("bystander", a={"cpu": "1"}).becomes(State.RUNNING)
    attempt, node.cut_off = bystander.attempt, True
    berth.delete(berth.stream("cancelled", HASTY, a={"cpu": "1"}))
    node.cut_off = False
    berth.stream("next", a={"cpu": "1"}).becomes(State.RUNNING)
    assert bystander.becomes(State.RUNNING).attempt == attempt


def test_a_version_gets_no_request_until_all_its_workers_run_and_then_takes_over(berth, node):
    stream = berth.stream(a=1, b=1).becomes(State.RUNNING)
    old = workers(stream)
    berth.stream(a={"script": "hang"}, b={"script": "serve v2"})
    berth.wait(30)
    assert set(node.router.serving()) == {old["b", 0]}
    assert [len(each) for each in discovered(berth, stream).values()] == [2, 1]
    berth.stream(a={"script": "serve v2"}, b={"script": "serve v2"})
    while stream.state is not State.RUNNING:
        assert berth.call(stream).status == 200
    assert (stream.status.serving_generation, set(node.router.serving())) == (3, {workers(stream)["b", 0]})


def test_twenty_bad_versions_leave_the_good_one_serving_and_no_backlog(berth, node):
    stream = berth.stream(spec=HASTY, a=2).becomes(State.RUNNING)
    good = set(stream.attempts)
    for n in range(20):
        berth.stream(spec=HASTY, a={"workers": 2, **({"script": f"missing {n}"} if n % 2 else {"cpu": str(10 + n)})})
        berth.wait(0.3)
        assert good <= set(stream.attempts)
        assert len(node.host.processes) <= 4
    assert "keeps serving" in stream.becomes(State.FAILED).status.message
    versions = berth.server.cluster.objects[stream.key].revisions
    assert (len(versions), versions[0].generation, berth.call(stream).status) == (10, 1, 200)
    assert set(berth.stream(spec=HASTY, a=2).becomes(State.RUNNING).attempts) == good


def test_a_version_that_fits_nowhere_does_not_hold_up_a_repair_nor_the_other_way_round(berth, node):
    stream = berth.stream(a=1).becomes(State.RUNNING)
    berth.stream(a={"cpu": "99"})
    kill(berth, old := stream.attempt)
    berth.until(lambda: discovered(berth, stream)[1] - {old})
    berth.stream(a={"workers": 2, "onePerNode": True, "script": "serve v2"})
    assert "needs a node to itself" in stream.status.message
    other = berth.add_node("n2")
    assert stream.becomes(State.RUNNING).nodes == ["n1", "n2"]
    berth.drain(other)
    assert berth.stream(a={"script": "serve v3"}).becomes(State.RUNNING).nodes == ["n1"]


def test_scaling_restarts_nothing_and_discovery_lists_only_started_workers(berth):
    node = berth.add_node("n1", tasks="30")
    stream = berth.stream(a=2).becomes(State.RUNNING)
    before = workers(stream)
    berth.stream(a=20)
    while stream.state is not State.RUNNING:
        assert all(node.host.processes[each].alive for each in discovered(berth, stream)[1])
        berth.wait(0.02)
    assert len(discovered(berth, stream)[1]) == 20
    assert workers(berth.stream(a=2).becomes(State.RUNNING)) == before


def test_workers_are_spread_by_label_at_first_and_when_they_grow(berth):
    for name, zone in zip("abcd", "xxxy", strict=True):
        berth.add_node(name, {"zone": zone})
    for count in (4, 6):
        stream = berth.stream(a={"workers": count, "spreadBy": "zone"}, b=1).becomes(State.RUNNING)
        assert [each.node for each in stream.status.instances if each.stage == "a"].count("d") == count // 2


def test_a_drain_keeps_its_pace_and_spends_no_budget(berth, node):
    stream = berth.stream(spec=HASTY | {"drain": {"workers": "50%", "every": "20s"}}, a=4).becomes(State.RUNNING)
    other = berth.add_node("n2")
    berth.server.step(DrainAsked(berth.thing(Kind.NODE, "n1").key))
    berth.wait(19)
    assert stream.nodes == ["n1", "n1", "n2", "n2"]
    for leaving in (node, other, node, other, node):
        berth.drain(leaving)
        stream.becomes(State.RUNNING)
        berth.uncordon(leaving)
    assert stream.status.resubmits == 0


def test_workers_of_a_node_that_is_shut_down_are_replaced_at_once(berth, node):
    stream = berth.stream(a=2).becomes(State.RUNNING)
    berth.add_node("n2")
    node.tell(LeaveAsked())
    berth.until(lambda: stream.nodes == ["n2", "n2"], within_s=2)


def test_resubmitting_by_hand(berth, node):
    stream = berth.stream(spec={"recovery": {"maxFailures": 1, "resubmit": False}}, a=1, b=2).becomes(State.RUNNING)
    before = workers(stream)
    with pytest.raises(Invalid, match="Name one of: a, b"):
        berth.server.step(ResubmitAsked(stream.key, None, 0))
    with pytest.raises(NotFound, match="no index 2"):
        berth.server.step(ResubmitAsked(stream.key, "b", 2))
    berth.server.step(ResubmitAsked(stream.key, "b", 1))
    berth.until(lambda: stream.state is State.RUNNING and workers(stream)["b", 1] != before["b", 1])


def test_it_succeeds_when_every_worker_has_completed(berth, node):
    berth.stream(a={"script": "exit 0 2"}, b={"script": "exit 0 4"}).becomes(State.SUCCEEDED)
    assert len(node.host.starts) == 2


def test_a_schedule_runs_it_for_its_time_limit_again_and_again(berth, node):
    stream = berth.stream(spec={"schedule": "* * * * *", "timeLimit": "20s"}, a=1)
    for _ in range(3):
        assert stream.becomes(State.SUSPENDED).status.reason is Reason.WAITING_FOR_SCHEDULE
        stream.becomes(State.RUNNING, within_s=62)
    assert len(node.host.starts) == 3


@pytest.mark.parametrize(("overlap", "starts"), [("skip", 1), ("replace", 3)])
def test_a_tick_during_a_run_is_skipped_or_replaces_it(berth, node, overlap, starts):
    berth.stream(spec={"schedule": "* * * * *", "overlap": overlap}, a=1).becomes(State.RUNNING, within_s=62)
    berth.wait(130)
    assert (len(node.host.starts), len(node.host.processes)) == (starts, 1)


def test_a_transient_stream_ends_after_its_last_subscriber_has_left(berth, node):
    stream = berth.stream(spec={"endWhenUnwatched": "10s"}, a=1).becomes(State.RUNNING)
    berth.send(stream, takes_s=25)
    berth.wait(33)
    assert stream.state is State.RUNNING
    assert stream.becomes(State.SUCCEEDED, within_s=5).status.reason is Reason.UNWATCHED


def test_autoscaling_keeps_to_its_steps_bounds_smoothing_and_cool_down(berth, node):
    rule = {"metric": "cpu", "above": "80", "below": "20", "count": 3, "of": 4}
    stage = {"cpu": "100m", "autoscale": {"max": 4, "stepUp": 2, "every": "2s", "coolDown": "30s", "rules": [rule]}}
    stream = berth.stream(a=stage).becomes(State.RUNNING)

    def size_after(duration_s, cpu_millis):
        node.cpu_millis = cpu_millis
        berth.wait(duration_s)
        return stream.status.stages[0].workers

    assert [size_after(3, 95), size_after(20, 50)] == [1, 1]
    assert [size_after(10, 95), size_after(20, 95), size_after(100, 95)] == [3, 3, 4]
    assert len(berth.stream(a=stage | {"script": "serve v2"}).becomes(State.RUNNING).attempts) == 4
    assert [size_after(10, 5), size_after(200, 5)] == [3, 1]


def test_drops_stay_counted_when_their_worker_is_gone_and_rates_do_not_go_stale(berth, node):
    node.figures = Figures(counters=Counters(dropped=7))
    stream = berth.stream(a={"heartbeat": {}}).becomes(State.RUNNING)
    berth.wait(2)
    kill(berth, stream.attempt)
    berth.wait(3)
    assert (stream.status.stages[0].counters["dropped"], stream.status.stages[0].cpu) == (14, 0)
    node._monitored.clear()
    berth.wait(10)
    assert stream.status.stages[0].cpu is None


def test_a_stream_says_that_it_is_dropping_events_for_as_long_as_it_is(berth, node):
    stream = berth.stream(a={"heartbeat": {}}).becomes(State.RUNNING)
    berth.wait(2)

    node.tell(Sampled(Sample(attempt=stream.attempt, port=80, figures=Figures(), drop_rate=500)))
    berth.until(lambda: stream.status.reason is Reason.DROPPING)

    assert stream.state is State.RUNNING
    assert 'Stage "a" is dropping events' in stream.status.message
    berth.until(lambda: stream.status.reason is None)


def test_actors_services_and_streams_share_their_names(berth, node):
    berth.service("x")
    with pytest.raises(Invalid, match="share one set of names"):
        berth.stream("x", a=1)
