"""Services' stories, on the real cores and fake hosts."""

import pytest

from berth.agent.machine.effects import AwaitReady, Start
from berth.agent.machine.events import LeaveAsked
from berth.core.events import DeleteAsked
from berth.core.state.outcome import Send
from berth.model.api.status import Reason, State
from berth.model.errors import Conflict, Invalid
from berth.model.link.messages import Orders
from berth.model.names import Kind
from tests.sim.harness.cluster import LEASE_S, document, task


def commands(node):
    return sorted(" ".join(each.launch.task.command) for each in node.host.processes.values() if each.alive)


def record(berth, look):
    """Every different value that `look` gives from now on, in order."""
    seen, check = [], berth.world.after_each_step

    def observe():
        check()
        if berth.server.engine and (value := look()) not in seen[-1:]:
            seen.append(value)

    berth.world.after_each_step = observe
    return seen


def test_replicas_spread_over_zones_then_nodes(berth):
    for name, zone in (("a1", "a"), ("a2", "a"), ("a3", "a"), ("b1", "b")):
        berth.add_node(name, {"zone": zone})

    service = berth.service(replicas=4, spreadBy="zone").becomes(State.RUNNING)

    assert service.nodes == ["a1", "a2", "b1", "b1"]


def test_a_request_at_any_node_is_balanced_over_ready_replicas(berth, node):
    berth.add_node("n2")
    service = berth.service(replicas=2).becomes(State.RUNNING)
    entry = berth.add_node("n3")

    assert {berth.call(service, via=entry).attempt for _ in range(20)} == set(service.attempts)

    [unready] = node.host.processes
    node.set_ready(unready, False)
    assert service.becomes(State.STARTING).status.reason is Reason.NOT_READY
    assert unready not in {berth.call(service, via=entry).attempt for _ in range(20)}


def test_a_replaced_instance_is_never_shown_again_and_never_fails(berth, node):
    service = berth.service().becomes(State.RUNNING)
    old = service.attempt
    seen = record(berth, lambda: (service.exists and service.state, tuple(commands(node))))

    berth.service(script="serve v2").becomes(State.RUNNING)

    assert old not in service.attempts
    assert not [state for state, running in seen if state is State.FAILED or len(running) > 1]
    assert service.status.restarts == 0


def test_a_rolling_update_keeps_every_slot_serving(berth, node):
    service = berth.service(replicas=3, update="rolling").becomes(State.RUNNING)
    ready = record(berth, lambda: service.exists and service.status.ready)

    berth.service(script="serve v2", replicas=3, update="rolling").becomes(State.RUNNING)

    assert commands(node) == ["serve v2"] * 3
    assert min(ready) == 3


def test_broken_versions_take_no_traffic_and_the_good_one_keeps_serving(berth, node):
    rolling = {"replicas": 2, "update": "rolling", "recovery": {"startTimeout": "2s", "maxFailures": 2}}
    service = berth.service(**rolling).becomes(State.RUNNING)
    good = service.attempts

    for n in range(20):
        berth.service(script=f"hang {n}", resources={"cpu": "100" if n % 3 else "1"}, **rolling)
        assert berth.call(service).attempt in good
    berth.service(script="hang", **rolling)

    assert "keeps serving" in service.becomes(State.FAILED).status.message
    node.host.kill(good[0])
    berth.until(lambda: service.status.ready == 2 and good[0] not in service.attempts, within_s=2)
    assert commands(node) == ["serve", "serve"]

    kept = service.attempts
    assert berth.service(**rolling).becomes(State.RUNNING).attempts == kept


def test_scaling_and_an_identical_apply_restart_nothing(berth, node):
    service = berth.service(replicas=2).becomes(State.RUNNING)
    first, _ = service.attempts
    rows = dict(berth.server.rows)

    berth.service(replicas=2)
    berth.wait(0.5)
    assert berth.server.rows == rows

    status = berth.service(replicas=1).becomes(State.RUNNING).status
    assert [(each.attempt, each.generation) for each in status.instances] == [(first, 2)]


@pytest.mark.parametrize(
    ("restart", "code", "end"),
    [("never", 0, State.SUCCEEDED), ("never", 3, State.FAILED), ("onFailure", 0, State.SUCCEEDED)],
)
def test_a_replica_that_is_not_to_restart_ends_the_service(berth, node, restart, code, end):
    service = berth.service(script=f"exit {code} 2", restart=restart).becomes(end)

    assert (service.status.exit_code, len(node.host.starts)) == (code, 1)
    assert berth.call(service).status == 502


def test_a_service_that_was_once_ready_restarts_for_ever_with_back_off(berth, node):
    service = berth.service(script="exit 1 1", recovery={"maxFailures": 2})

    berth.wait(300)

    assert service.state is not State.FAILED
    assert 10 < service.status.restarts < 20


def test_a_service_that_cannot_start_fails_and_a_mended_one_runs_once(berth, node):
    assert berth.service(script="missing").becomes(State.FAILED).status.reason is Reason.START_FAILED

    berth.service().becomes(State.RUNNING)

    assert commands(node) == ["serve"]


def test_a_longer_start_timeout_is_a_mend(berth, node):
    node.host.fail_next(AwaitReady, None)
    berth.service(recovery={"startTimeout": "1s", "maxFailures": 1}).becomes(State.FAILED)

    berth.service(recovery={"startTimeout": "5m"}).becomes(State.RUNNING)


def test_a_rolling_update_with_no_room_says_what_would_do(berth, node):
    berth.service(resources={"cpu": "4"}, update="rolling").becomes(State.RUNNING)

    service = berth.service(script="serve v2", resources={"cpu": "4"}, update="rolling")
    assert "`update: replace`" in service.status.message

    berth.service(script="serve v2", resources={"cpu": "4"}).becomes(State.RUNNING)


def test_a_service_for_a_node_that_never_joined_says_so_and_is_deleted_at_once(berth):
    service = berth.service(node="edge")
    assert "is not in the cluster" in service.status.message

    berth.server.step(DeleteAsked(service.key))

    assert not service.exists


def test_deleting_while_the_agent_is_down_mid_start_leaves_nothing(berth, node):
    node.host.fail_next(Start, None)
    service = berth.service()
    berth.until(lambda: node.host.processes)
    node.crash()

    berth.delete(service)
    node.start()
    berth.settle()

    assert (node.host.processes, node.journal) == ({}, {})


def test_a_move_just_after_a_server_restart_leaves_one_copy(berth, node):
    other = berth.add_node("n2")
    berth.service(node="n1").becomes(State.RUNNING)
    copies = record(berth, lambda: len(commands(node) + commands(other)))

    berth.server.crash()
    berth.server.start()
    service = berth.service(node="n2").becomes(State.RUNNING)

    assert (service.nodes, max(copies)) == (["n2"], 1)


def test_with_the_server_down_any_router_serves_a_service_that_it_was_never_asked_for(berth, node):
    berth.add_node("n2")
    service = berth.service(node="n2").becomes(State.RUNNING)
    joined_later = berth.add_node("n3")
    berth.server.crash()

    requests = [berth.send(service, via=each) for each in (node, joined_later)]
    berth.wait(2 * LEASE_S)

    assert [request.status for request in requests] == [200, 200]


def test_two_services_never_get_one_port_or_one_gpu(berth):
    node = berth.add_node("n1", gpu="3")
    first = berth.service("first", resources={"gpu": "2"}, env={"PORT": "8000"}).becomes(State.RUNNING)
    second = berth.service("second", resources={"gpu": "1"}).becomes(State.RUNNING)

    visible = [node.host.processes[each.attempt].launch.task.env["CUDA_VISIBLE_DEVICES"] for each in (first, second)]

    assert visible == ["0,1", "2"]
    assert "Port 8000 is held" in berth.service("third", env={"PORT": "8000"}).status.message


def test_a_taint_keeps_off_all_but_those_who_tolerate_it(berth):
    berth.add_node("n1", taints={"gpu": "only"})

    assert "has the taint gpu=only" in berth.service("plain").status.message
    berth.service("special", tolerations=["gpu"]).becomes(State.RUNNING)


def test_actors_and_services_share_one_set_of_names(berth, node):
    berth.actor("taken")
    berth.settle()

    with pytest.raises(Invalid, match="share one set of names"):
        berth.service("Taken")


class TestDependencies:
    def test_a_dependent_starts_after_a_job_and_a_ready_service(self, berth, node):
        app = berth.service("app", dependsOn={"db": "running", "init": "succeeded"})
        assert (app.status.reason, app.state) == (Reason.WAITING_FOR_DEPENDENCY, State.PENDING)
        berth.job("init").becomes(State.SUCCEEDED)
        assert '"db", which does not exist' in app.status.message

        db = berth.service("db")

        assert app.becomes(State.STARTING)
        assert db.state is State.RUNNING

    def test_a_job_that_finished_long_ago_still_counts_after_a_restart(self, berth, node):
        berth.job("init").becomes(State.SUCCEEDED)
        berth.settle()
        app = berth.service("app", dependsOn={"init": "succeeded"}).becomes(State.RUNNING)

        berth.server.crash(restart_after_s=1)
        node.host.kill(next(iter(node.host.processes)))
        berth.wait(2)

        assert app.becomes(State.RUNNING).status.restarts == 1

    def test_deleting_that_job_keeps_nothing_from_restarting(self, berth, node):
        init = berth.job("init")
        app = berth.service("app", dependsOn={"init": "succeeded"}).becomes(State.RUNNING)
        berth.delete(init)

        node.host.kill(app.attempt)

        berth.until(lambda: app.status.restarts == app.status.ready == 1)

    def test_a_version_whose_dependency_is_missing_stops_nothing(self, berth, node):
        attempt = berth.service().becomes(State.RUNNING).attempt

        service = berth.service(dependsOn={"mistyped": "running"})
        berth.wait(60)

        assert (service.attempts, service.status.reason) == ([attempt], Reason.WAITING_FOR_DEPENDENCY)

    def test_a_dependency_that_has_failed_is_named_as_such(self, berth, node):
        berth.job("init", "missing").becomes(State.FAILED)

        assert berth.service(dependsOn={"init": "succeeded"}).status.reason is Reason.DEPENDENCY_FAILED

    def test_a_dependent_reaches_another_node_for_the_first_time_with_the_server_away(self, berth, node):
        berth.add_node("n2")
        db = berth.service("db", node="n2")
        berth.service("app", node="n1", dependsOn={"db": "running"}).becomes(State.RUNNING)
        berth.server.crash()

        request = berth.send(db, via=node)
        berth.wait(1)

        assert request.status == 200

    def test_a_cycle_is_refused_and_named(self, berth):
        berth.service("a", dependsOn={"b": "running"})
        berth.service("b", dependsOn={"c": "running"})

        with pytest.raises(Invalid, match="c -> a -> b -> c"):
            berth.service("c", dependsOn={"a": "running"})

    def test_updating_a_dependency_neither_waits_for_nor_restarts_its_dependent(self, berth, node):
        berth.service("db")
        app = berth.service("app", dependsOn={"db": "running"}).becomes(State.RUNNING)
        attempt = app.attempt

        berth.service("db", "serve v2").becomes(State.RUNNING, within_s=2)

        assert app.attempts == [attempt]

    @pytest.mark.parametrize("how", ["delete", "leave"])
    def test_they_stop_in_reverse(self, berth, node, how):
        db = berth.service("db", "serve db")
        app = berth.service("app", "serve app", dependsOn={"db": "running"}).becomes(State.RUNNING)
        running = record(berth, lambda: commands(node))

        if how == "leave":
            node.tell(LeaveAsked())
        else:
            for thing in (app, db):
                berth.server.step(DeleteAsked(thing.key))
        berth.until(lambda: not node.host.processes)

        assert running == [["serve app", "serve db"], ["serve db"], []]


class TestConfigs:
    def test_a_change_restarts_just_those_that_use_the_value(self, berth, node):
        berth.config(mode="a", other="x")
        user, bystander = (
            berth.service(key, env={"V": {"config": "settings", "key": key}}).becomes(State.RUNNING)
            for key in ("mode", "other")
        )
        untouched = bystander.attempt

        berth.config(mode="b", other="x")

        assert node.host.processes[user.becomes(State.RUNNING).attempt].launch.task.env["V"] == "b"
        assert bystander.attempts == [untouched]

    def test_a_change_to_a_companions_value_restarts_its_task(self, berth, node):
        berth.config(mode="a")
        side = {"name": "side", "command": ["true"], "env": {"V": {"config": "settings", "key": "mode"}}}
        berth.apply(document("Service", "web", task=task() | {"companions": [side]}))
        berth.until(lambda: node.host.processes)

        berth.config(mode="b")

        running = node.host.processes
        berth.until(lambda: [each.launch.task.companions[0].env["V"] for each in running.values()] == ["b"])

    def test_a_value_in_use_cannot_be_taken_away(self, berth, node):
        config = berth.config(mode="a")
        berth.service(env={"V": {"config": "settings", "key": "mode"}})

        with pytest.raises(Invalid, match='"web" uses it'):
            berth.config(other="x")
        with pytest.raises(Conflict, match='used by Service "web"'):
            berth.delete(config)

    def test_a_reference_that_leads_nowhere_is_refused(self, berth):
        berth.config(kind="Secret", password="sealed")
        spec = task() | {"env": {"V": {"secret": "settings", "key": "pasword"}}}

        with pytest.raises(Invalid, match='Did you mean "password"'):
            berth.apply(document("Job", "job", task=spec))


class TestWithoutTheServer:
    def test_a_cut_off_service_is_unknown_and_keeps_its_restart_policy(self, berth, node):
        service = berth.service(node="n1").becomes(State.RUNNING)
        attempt, heard_at = service.attempt, berth.world.now
        node.cut_off = True

        status = service.becomes(State.UNKNOWN).status
        assert status.reason is Reason.NODE_LOST
        assert abs(status.observed_at.timestamp() - heard_at) < 2

        node.host.kill(attempt, 9)
        berth.wait(5)
        assert berth.call(service).status == 200

        node.cut_off = False
        status = service.becomes(State.RUNNING).status
        assert (service.attempts, status.restarts, status.exit_code) == ([attempt], 1, 9)

    def test_a_replica_that_was_replaced_goes_when_its_node_returns(self, berth, node):
        service = berth.service().becomes(State.RUNNING)
        other = berth.add_node("n2")
        node.cut_off = True
        berth.until(lambda: commands(other), within_s=LEASE_S + 1)
        assert commands(node) == ["serve"]

        node.cut_off = False
        berth.settle()

        assert (service.nodes, commands(node)) == (["n2"], [])

    def test_after_a_reboot_fixed_node_services_start_again_in_order(self, berth, node):
        berth.service("floating", "serve floating")
        berth.service("db", "serve db", node="n1")
        berth.service("app", "serve app", node="n1", dependsOn={"db": "running"}).becomes(State.RUNNING)
        berth.server.crash()
        node.crash(restart_after_s=1)
        node.host.reboot()
        running, check = [], berth.world.after_each_step
        berth.world.after_each_step = lambda: (check(), running.append(commands(node)))

        berth.wait(20)

        assert running[-1] == ["serve app", "serve db"]
        assert ["serve app"] not in running

    def test_an_update_during_a_partition_does_not_hide_what_still_runs(self, berth, node):
        attempt = berth.service(node="n1").becomes(State.RUNNING).attempt
        node.cut_off = True
        berth.thing(Kind.SERVICE, "web").becomes(State.UNKNOWN)

        for change in ({"script": "serve v2"}, {"replicas": 0}):
            service = berth.service(node="n1", **change)
            assert (service.state, service.attempts) == (State.UNKNOWN, [attempt])

    def test_a_fixed_node_service_that_loses_the_server_between_restarts_goes_on(self, berth, node):
        service = berth.service(script="exit 1 3", node="n1")
        berth.until(lambda: service.status.restarts == 6)
        berth.wait(0.5)
        assert commands(node) == []

        node.cut_off = True

        berth.until(lambda: commands(node))

    @pytest.mark.parametrize("how", ["shut down", "rebooted while starting"])
    def test_a_fixed_node_service_starts_at_a_boot_with_no_server(self, berth, node, how):
        service = berth.service(node="n1")
        if how == "shut down":
            service.becomes(State.RUNNING)
            node.tell(LeaveAsked())
        berth.until(lambda: node.machine is None if how == "shut down" else node.host.starts)
        berth.server.crash()
        node.crash()
        node.host.reboot()

        node.start()
        berth.wait(5)

        assert commands(node) == ["serve"]

    def test_a_nodes_own_back_off_ends_with_a_steady_run(self, berth, node):
        attempt = berth.service(node="n1").becomes(State.RUNNING).attempt
        node.cut_off = True

        for _ in range(10):
            berth.wait(20)
            node.host.kill(attempt)
            berth.until(lambda: commands(node), within_s=3)


def test_a_replicas_change_tells_nodes_of_that_service_alone_and_lists_nothing_anew(berth, node):
    berth.add_node("n2")
    for n in range(5):
        berth.service(f"s{n}", node="n1")
    berth.settle()
    told, check = [], berth.server.on_commit

    def note(outcome):
        sent = (each.frame.message for each in outcome.effects if isinstance(each, Send))
        told.extend(name for each in sent if isinstance(each, Orders) for name in (*each.endpoints, *each.listings))
        check(outcome)

    berth.server.on_commit = note
    berth.service("s0", node="n1", replicas=2)
    berth.settle()

    assert told == ["s0.default"]
