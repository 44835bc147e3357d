"""An actor's own `env` and `resources`."""

import pytest

from berth.kinds.actor.record import Source
from berth.kinds.actor.requests import ForkAsked, NameAsked, RollBackAsked
from berth.model.api.status import Reason, State
from berth.model.errors import Invalid
from berth.model.names import Kind
from tests.sim.harness.cluster import AWAKE, document, task

KEY = {"secret": "keys", "key": "api"}


def template(berth, spec=(), **fields):
    manifest = document("ActorTemplate", "counter", task=task() | fields, idle=AWAKE, **dict(spec))
    return berth.apply(manifest).becomes(State.READY)


def launch_of(berth, actor):
    return berth.call(actor).process.launch


def test_they_are_laid_over_the_templates_and_secrets_stay_apart(berth, node):
    berth.config("keys", "Secret", api="sealed")
    usual = {"KEPT": "t", "TEXT": KEY, "HIDDEN": "t"}
    template(berth, env=usual, resources={"cpu": "1", "memory": "256Mi"}, limits={"memory": "512Mi"})

    launch = launch_of(berth, berth.actor(env={"TEXT": "own", "HIDDEN": KEY}, resources={"memory": "1Gi"}))

    assert (launch.task.env, launch.secrets.env) == ({"KEPT": "t", "TEXT": "own"}, {"HIDDEN": "sealed"})
    assert (launch.task.resources, launch.task.memory_limit) == ({"cpu": "1", "memory": "1Gi"}, "1Gi")
    assert berth.thing(Kind.NODE, "n1").status.used["memory"] == "1Gi"


@pytest.mark.parametrize("own", [{"env": {"A": "1"}}, {"resources": {"cpu": "2"}}])
def test_such_an_actor_takes_no_golden_snapshot_and_no_warm_instance(berth, node, own):
    template(berth, {"start": "clone"})

    launch = launch_of(berth, berth.actor(**own))

    assert (launch.restore, launch.actor.warm) == (None, 0)
    assert launch_of(berth, berth.actor("plain")).actor.golden


def test_memory_is_restored_with_what_it_was_taken_with_and_a_fresh_start_takes_the_change(berth, node):
    berth.count_to(actor := berth.actor(env={"A": "1"}), 2)
    berth.actor(env={"A": "2"})
    berth.suspend(actor)
    berth.until(lambda: actor.status.snapshot.stored)
    berth.server.step(NameAsked(actor.key, "early"))
    berth.server.step(ForkAsked(actor.key, "twin"))
    for each in (actor, berth.thing(Kind.ACTOR, "twin")):
        assert launch_of(berth, each).task.env == {"A": "1"}

    berth.suspend(actor)
    berth.resume(actor, Source.FRESH)
    assert launch_of(berth, actor).task.env == {"A": "2"}

    berth.server.step(RollBackAsked(actor.key, "early"))
    actor.becomes(State.SUSPENDED)
    assert launch_of(berth, actor).task.env == {"A": "1"}


def test_a_plain_process_takes_a_change_at_its_next_wake_and_old_values_are_not_kept(berth, node):
    template(berth, runtime="process")
    for value in "123456":
        actor = berth.actor(env={"A": value})
        assert launch_of(berth, actor).task.env == {"A": value}
        berth.suspend(actor)

    assert len(berth.server.stored(actor.key).overrides) == 2


@pytest.mark.parametrize(("runtime", "value"), [("gvisor", "new"), ("process", "old")])
def test_a_fresh_start_in_a_sandbox_reads_a_secret_again_and_outlives_it(berth, node, runtime, value):
    template(berth, runtime=runtime)
    secret = berth.config("keys", "Secret", api="old")
    actor = berth.actor(env={"KEY": KEY})
    berth.config("keys", "Secret", api="new")
    assert launch_of(berth, actor).secrets.env == {"KEY": value}

    berth.suspend(actor)
    berth.delete(secret)
    berth.resume(actor, Source.FRESH)

    assert launch_of(berth, actor).secrets.env == {"KEY": value}


def test_variables_for_a_sandbox_never_reach_a_plain_process(berth, node):
    berth.call(actor := berth.actor(env={"LD_PRELOAD": "own.so"}))
    berth.suspend(actor)
    template(berth, runtime="process")

    assert Reason.TEMPLATE_FAILED in berth.resume(actor, Source.FRESH).message
    assert berth.call(actor).count == 2


@pytest.mark.parametrize(
    ("own", "words"),
    [
        ({"env": {"PORT": "80"}}, "listens where its template says"),
        ({"env": {"1A": "x"}}, "not a variable's name"),
        ({"env": {"A": KEY}}, "does not exist"),
        ({"resources": {"memory": "lots"}}, "not a quantity"),
    ],
)
def test_bad_ones_are_refused(berth, node, own, words):
    with pytest.raises(Invalid, match=words):
        berth.actor(**own)


def test_its_own_limits_and_volumes_are_laid_over_the_templates(berth, node):
    template(berth, limits={"memory": "4Gi", "processes": 64})
    berth.apply(document("Volume", "v", size="1Gi"))

    launch = launch_of(berth, berth.actor(limits={"memory": "1Gi"}, volumes=[{"path": "//data/", "volume": "v"}]))

    assert (launch.task.limits.memory, launch.task.limits.processes) == ("1Gi", 64)
    assert ([each.path for each in launch.task.volumes], len(launch.volumes)) == (["/data"], 1)
    assert berth.call(berth.actor("b", volumes=[{"path": "/data", "volume": "v"}])).status == 200
    assert berth.thing(Kind.ACTOR, "a").state is State.SUSPENDED


@pytest.mark.parametrize(
    ("own", "words"),
    [
        ({"volumes": [{"path": "/data", "size": "1Gi"}]}, "Name a Volume"),
        ({"volumes": [{"path": "/data", "volume": "other"}]}, "does not exist"),
        ({"volumes": [{"path": "/kept/inner", "volume": "v"}]}, "with its template's task"),
        ({"limits": {"memory": "64Mi"}}, "is less than the 256Mi"),
    ],
)
def test_limits_and_volumes_that_do_not_suit_the_template_are_refused(berth, node, own, words):
    template(berth, resources={"memory": "256Mi"}, volumes=[{"path": "/kept", "size": "1Gi"}])
    berth.apply(document("Volume", "v", size="1Gi"))

    with pytest.raises(Invalid, match=words):
        berth.actor(**own)
