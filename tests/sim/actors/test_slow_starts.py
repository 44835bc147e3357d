"""A start's time counts from its last progress, on the node and on the server."""

import pytest

from berth.model.api.status import Reason, State
from tests.sim.harness.host import Pull

RECOVERY = {"startTimeout": "10s", "acceptTimeout": "5s"}


def start(berth, kind):
    match kind:
        case "job":
            return berth.job(script="serve", recovery=RECOVERY)
        case "gang":
            return berth.job(script="serve", count=2, recovery=RECOVERY)
        case "service":
            return berth.service(recovery=RECOVERY)
        case "stream":
            return berth.stream(spec={"recovery": RECOVERY}, a=1)
        case "template":
            return berth.template(recovery=RECOVERY)


@pytest.mark.parametrize("kind", ["job", "gang", "service", "stream", "template"])
def test_a_start_goes_on_while_it_makes_progress_and_shows_it(berth, node, kind):
    node.host.pull = Pull(takes_s=100)
    workload = start(berth, kind)

    berth.wait(50.5)
    assert (workload.state, workload.status.reason) == (State.STARTING, Reason.PREPARING)
    assert workload.status.message == 'On node "n1": Pulling its image: 50.0 MiB so far.'

    attempts = workload.attempts
    workload.becomes(State.READY if kind == "template" else State.RUNNING)
    assert (sorted(node.host.starts), workload.status.reason) == (attempts, None)


def test_a_slow_wake_tells_its_callers_and_outlasts_a_restart_of_the_server(berth, node):
    berth.template(recovery=RECOVERY).becomes(State.READY)
    actor = berth.actor()
    node.host.pull, node.host.starts = Pull(takes_s=100), []

    assert berth.call(actor).reason == Reason.PREPARING
    berth.server.crash(1)

    assert [actor.becomes(State.RUNNING, within_s=100).attempt] == node.host.starts


def test_a_start_that_stalls_ends_with_its_cause(berth, node):
    node.host.pull = Pull(takes_s=30, stalls=True)
    job = start(berth, "job")
    berth.wait(39)
    node.host.pull = None

    job.becomes(State.RUNNING, within_s=3)

    (past,) = berth.server.stored(job.key).slots[0].history
    assert past.ending.message == "Pulling its image made no progress for 10s, at 30.0 MiB."


def test_a_program_that_is_never_ready_has_one_period_after_its_slow_pull(berth, node):
    node.host.pull = Pull(takes_s=30)
    service = berth.service(script="hang", recovery=RECOVERY | {"maxFailures": 1})
    berth.wait(40)
    assert service.state is State.STARTING
    assert service.becomes(State.FAILED, within_s=5).status.message == "It was not ready within 10s."
