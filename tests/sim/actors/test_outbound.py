"""Outbound rules that change while work runs, and namespaces whose network is closed."""

import random

import pytest
from msgspec.structs import replace

from berth.core.status.explain import explain
from berth.model.api.status import State
from berth.model.destinations import closed_mark
from berth.model.errors import Forbidden
from berth.model.names import Kind
from berth.model.spec.tasks import PUBLIC, Outbound
from tests.sim.harness.cluster import AWAKE, Berth, document, task

ALLOW, DENY = Outbound(allow=(PUBLIC,)), Outbound()
CLOSED = document("Quota", "limits", network="closed")
LEAVE = document("Quota", "leave", privateNetworks=["10.0.0.0/8"])
SANDBOX = task("serve") | {"image": "host", "outbound": "allow"}


def template(berth, fields=SANDBOX, idle=AWAKE):
    return berth.apply(document("ActorTemplate", "counter", task=fields, idle=idle)).becomes(State.READY)


def launch_of(node, thing):
    return node.host.processes[thing.attempt].launch


def rule_of(node, thing):
    return launch_of(node, thing).task.outbound


def change(berth, **spec):
    actor = berth.actor(**spec)
    berth.until(lambda: actor.status.outbound_pending is None)
    return actor


def why(berth, thing):
    cluster = berth.server.cluster
    return " ".join(explain(cluster, berth.server.view(thing.key), cluster.objects[thing.key]).lines)


def test_an_actors_own_rule_changes_while_it_is_awake_and_then_gives_way_to_its_templates(berth, node):
    template(berth)
    attempt = berth.call(actor := berth.actor()).attempt

    assert berth.actor(outbound="deny").status.outbound_pending
    assert rule_of(node, change(berth, outbound="deny")) == DENY
    assert rule_of(node, change(berth, outbound=["a.test"])) == Outbound(allow=("a.test",))
    assert rule_of(node, change(berth)) == ALLOW
    assert actor.attempt == attempt


def test_a_frozen_actor_is_cut_off_without_a_thaw_and_is_thawed_for_a_relay(berth, node):
    template(berth, idle={"freezeAfter": "1s", "suspendAfter": "never"})
    berth.call(actor := berth.actor())
    process = node.host.processes[actor.attempt]
    berth.until(lambda: process.frozen and process.still_since)
    save = process.still_since

    assert (rule_of(node, change(berth, outbound="deny")), process.still_since) == (DENY, save)
    assert rule_of(node, change(berth, outbound="allow")) == ALLOW
    assert "OutboundFailed" not in actor.events
    berth.until(lambda: process.frozen)


def test_a_change_that_fails_says_why_until_it_succeeds(berth, node):
    template(berth)
    berth.call(actor := berth.actor(outbound="deny"))
    node.outbound_problem = "There is no slirp4netns."
    berth.actor(outbound="allow")
    berth.until(lambda: "OutboundFailed" in actor.events)
    assert "There is no slirp4netns." in why(berth, actor)

    node.outbound_problem = None
    assert rule_of(node, change(berth, outbound="allow")) == ALLOW


@pytest.mark.parametrize(
    ("fields", "own", "warm", "warm_outbound"),
    [
        (SANDBOX, "deny", 2, ALLOW),
        (SANDBOX, ["a.test"], 2, ALLOW),
        (SANDBOX, ["10.0.0.0/8"], 0, ALLOW),
        ({"passive": True}, "allow", 2, None),
    ],
)
def test_an_actor_with_its_own_rule_takes_a_warm_instance_that_has_missed_nothing(
    berth, node, fields, own, warm, warm_outbound
):
    berth.apply(LEAVE)
    template(berth, fields)
    berth.call(actor := berth.actor(outbound=own))

    assert (launch_of(node, actor).actor.warm, launch_of(node, actor).actor.warm_outbound) == (warm, warm_outbound)


def test_closing_a_namespace_cuts_off_all_that_runs_and_starts_there_until_it_is_opened(berth, node):
    template(berth)
    berth.call(actor := berth.actor())
    service = berth.apply(document("Service", "web", task=SANDBOX)).becomes(State.RUNNING)
    other = document("Service", "web", task=SANDBOX) | {"metadata": {"name": "web", "namespace": "other"}}
    elsewhere = berth.apply(other).becomes(State.RUNNING)

    quota = berth.apply(CLOSED)
    assert quota.state is State.PENDING
    quota.becomes(State.READY)
    berth.call(newcomer := berth.actor("b"))
    assert [rule_of(node, each) for each in (actor, service, newcomer, elsewhere)] == [DENY, DENY, DENY, ALLOW]
    assert 'closed the network of the namespace "default"' in why(berth, newcomer)
    assert closed_mark("default") in node.retained

    berth.server.crash()
    berth.server.start()
    berth.wait(10)
    assert (rule_of(node, newcomer), quota.state) == (DENY, State.READY)
    berth.delete(quota)
    berth.until(lambda: [rule_of(node, each) for each in (actor, service, newcomer)] == [ALLOW] * 3)
    assert closed_mark("default") not in node.retained


def test_a_closed_namespace_refuses_a_new_rule_and_lets_an_old_one_stand(berth, node):
    berth.apply(document("Service", "web", task=SANDBOX), CLOSED)
    template(berth)
    berth.apply(document("Service", "web", task=SANDBOX, replicas=2))
    berth.actor(outbound="deny")

    for refused in (document("Job", "j", task=SANDBOX), document("Actor", "a", template="counter", outbound="allow")):
        with pytest.raises(Forbidden, match='closed the network of the namespace "default", by Quota "limits"'):
            berth.apply(refused)


def test_a_quota_is_pending_while_a_node_that_runs_its_service_is_out_of_reach(berth, node):
    service = berth.apply(document("Service", "web", task=SANDBOX)).becomes(State.RUNNING)
    process, node.cut_off = node.host.processes[service.attempt], True
    node.crash(restart_after_s=1)
    quota = berth.apply(CLOSED)
    berth.wait(60)
    assert (quota.state, process.launch.task.outbound) == (State.PENDING, ALLOW)

    node.cut_off = False
    quota.becomes(State.READY)
    assert rule_of(node, service.becomes(State.RUNNING)) == DENY


def test_a_private_range_needs_an_admins_leave_which_can_shrink_and_go_while_work_runs(berth, node):
    private = SANDBOX | {"outbound": ["10.0.0.0/8", "db.corp.test"]}
    for kind in ("Service", "ActorTemplate"):
        with pytest.raises(Forbidden, match=r"kind: Quota.*privateNetworks: \[10.0.0.0/8\]"):
            berth.apply(document(kind, "web", task=private))
    service = berth.apply(LEAVE, document("Service", "web", task=private)).becomes(State.RUNNING)
    template(berth, private)
    berth.call(actor := berth.actor())
    attempts = actor.attempt, service.attempt

    def allowed():
        quota.becomes(State.READY)
        return {frozenset(rule_of(node, each).allow) for each in (actor, service)}

    quota = berth.thing(Kind.QUOTA, "leave")
    assert allowed() == {frozenset(private["outbound"])}
    berth.apply(document("Quota", "leave", privateNetworks=["10.1.0.0/16", "192.168.0.0/16"]))
    assert allowed() == {frozenset({"10.1.0.0/16", "db.corp.test"})}
    berth.apply(document("Quota", "leave"), document("Service", "web", task=private, update="rolling"))
    assert allowed() == {frozenset({"db.corp.test"})}
    assert (actor.attempt, service.attempt) == attempts
    assert all("privateNetworks: [10.0.0.0/8]" in why(berth, each) for each in (actor, service))


def on_standby(berth, node):
    """A replica that has ended, and whose successor waits for a dependency."""
    needed = berth.service("needed")
    spec = {"task": SANDBOX, "node": node.name, "dependsOn": {"needed": "running"}}
    attempt = berth.apply(document("Service", "web", **spec)).becomes(State.RUNNING).attempt
    berth.delete(needed)
    node.host.kill(attempt)
    berth.until(lambda: node.machine.tasks[attempt].restart.on_standby)
    return attempt


@pytest.mark.parametrize("agent_restarts", [False, True])
def test_a_standby_that_its_node_restarts_with_the_server_away_stays_closed(berth, node, agent_restarts):
    attempt = on_standby(berth, node)
    berth.apply(CLOSED).becomes(State.READY, within_s=2)

    berth.server.crash()
    if agent_restarts:
        node.crash(restart_after_s=1)
    berth.wait(20)

    assert node.host.processes[attempt].launch.task.outbound == DENY
    berth.server.start()


def test_a_quota_is_pending_while_a_node_that_has_a_standby_is_out_of_reach(berth, node):
    on_standby(berth, node)
    node.cut_off = True
    node.crash(restart_after_s=1)
    quota = berth.apply(CLOSED)
    berth.wait(60)
    assert quota.state is State.PENDING
    assert "could restart it" in why(berth, quota)

    node.cut_off = False
    quota.becomes(State.READY)


def test_an_old_agent_is_given_only_the_part_of_a_rule_that_it_can_enforce(berth, node):
    node.crash()
    node.info = replace(node.info, changes_outbound=False)
    node.start()
    berth.until(lambda: node.machine.joined)
    berth.apply(LEAVE)
    template(berth)
    berth.call(actor := berth.actor(outbound={"allow": [PUBLIC, "10.0.0.0/8", "a.test"], "deny": ["203.0.113.7"]}))

    assert rule_of(node, actor) == Outbound(allow=("10.0.0.0/8",), dns=False)


@pytest.mark.parametrize("seed", range(10))
def test_a_rule_that_is_shown_to_be_in_force_is_so_whatever_crashes(seed):
    berth, choose = Berth(seed), random.Random(seed).choice
    node = berth.add_node("n1")
    template(berth, idle={"freezeAfter": "1s", "suspendAfter": "8s"})
    berth.call(berth.actor(outbound="deny"))
    for _ in range(20):
        actor = berth.actor(outbound=choose(["deny", "allow"]))
        berth.send(actor)
        berth.wait(choose([0, 0.001, 0.01, 0.1, 3]))
        if choose([True, False, False]):
            node.crash(restart_after_s=choose([0.1, 2]))
        elif choose([True, False, False]):
            berth.server.crash()
            berth.server.start()
        if choose([True, False]):
            berth.until(lambda: berth.server.engine and actor.status.outbound_pending is None)  # noqa: B023
            stored = berth.server.view(actor.key).spec.outbound  # A crash may have lost the last apply.
            for process in filter(None, map(node.host.processes.get, actor.attempts)):
                assert process.launch.task.outbound == stored
        berth.until(lambda: berth.server.engine and node.machine)
