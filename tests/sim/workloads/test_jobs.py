"""Jobs' stories, on the real cores and fake hosts."""

from berth.agent.machine.effects import Start
from berth.agent.machine.events import LeaveAsked
from berth.kinds.job.policy import JobPolicy
from berth.model.api.status import Reason, State


def test_a_job_runs_each_member_once(berth, node):
    job = berth.job(count=3).becomes(State.SUCCEEDED)

    assert (job.status.succeeded, len(node.host.starts)) == (3, 3)
    assert job.key not in berth.server.cluster.objects


def test_members_start_together_or_not_at_all(berth, node):
    job = berth.job(count=5, resources={"cpu": "1"})
    berth.wait(600)

    assert (job.state, job.status.reason, job.status.failures) == (State.PENDING, Reason.NO_CAPACITY, 0)
    assert "room for 4" in job.status.message
    assert node.host.starts == []

    berth.add_node("n2")
    job.becomes(State.SUCCEEDED)


def test_a_waiting_job_starts_when_another_ends(berth, node):
    first = berth.job("first", "exit 0 5", {"cpu": "4"})
    second = berth.job("second", resources={"cpu": "1"})

    assert "It needs cpu=1, and the most that a node has free is 0" in second.status.message
    second.becomes(State.RUNNING, within_s=6)
    assert first.state is State.SUCCEEDED


def test_a_failing_job_backs_off_and_then_fails_with_its_code(berth, node):
    began = berth.world.now

    status = berth.job(script="exit 3 0", recovery={"maxFailures": 6}).becomes(State.FAILED).status

    assert (status.reason, status.exit_code, len(node.host.starts)) == (Reason.EXITED, 3, 6)
    assert berth.world.now - began > 0.25 + 0.5 + 1 + 2


def test_a_hosts_fault_spends_no_budget_and_is_retried_elsewhere(berth, node):
    other = berth.add_node("n2")
    node.host.fail_next(Start)

    berth.job(recovery={"maxFailures": 1}).becomes(State.SUCCEEDED)

    assert len(node.host.starts) == len(other.host.starts) == 1


def test_a_node_that_does_not_accept_is_passed_over(berth, node):
    berth.add_node("n2")
    node.cut_off = True

    job = berth.job(recovery={"acceptTimeout": "1s"}).becomes(State.RUNNING, within_s=2)

    assert job.status.instances[0].node == "n2"
    assert Reason.ACCEPT_TIMEOUT in job.events


def test_without_resubmit_a_platform_fault_is_final(berth, node):
    node.cut_off = True

    job = berth.job(recovery={"acceptTimeout": "1s", "resubmit": False}).becomes(State.FAILED)

    assert job.status.reason is Reason.ACCEPT_TIMEOUT


def test_a_job_that_ends_while_its_node_is_away_is_not_run_again(berth, node):
    job = berth.job(script="exit 0 3").becomes(State.RUNNING)

    node.crash(restart_after_s=30)

    job.becomes(State.SUCCEEDED)
    assert len(node.host.starts) == 1


def test_nor_is_one_whose_start_the_server_never_heard_of(berth, node):
    job = berth.job(script="exit 0 1")
    berth.world.run(1, until=lambda: node.host.starts)
    node.cut_off = True
    job.becomes(State.UNKNOWN)

    node.cut_off = False

    job.becomes(State.SUCCEEDED)
    assert len(node.host.starts) == 1


def test_a_replaced_member_is_removed_when_its_node_returns(berth, node):
    job = berth.job(script="exit 0 100").becomes(State.RUNNING)
    other = berth.add_node("n2")
    node.cut_off = True
    berth.until(lambda: other.host.processes)

    node.cut_off = False
    berth.settle()

    assert (node.host.processes, job.status.instances[0].node) == ({}, "n2")


def test_shutting_a_node_down_spends_no_budget(berth, node):
    job = berth.job(script="exit 0 100", recovery={"maxFailures": 1}).becomes(State.RUNNING)

    node.tell(LeaveAsked())
    job.becomes(State.PENDING)
    berth.heal()

    job.becomes(State.RUNNING)


def test_without_resubmit_a_job_is_not_run_again_after_a_shutdown(berth, node):
    job = berth.job(script="exit 0 100", recovery={"resubmit": False}).becomes(State.RUNNING)

    node.tell(LeaveAsked())

    assert job.becomes(State.FAILED).status.reason is Reason.NODE_LEFT


def test_a_changed_job_runs_again_and_an_unchanged_one_does_not(berth, node):
    berth.job().becomes(State.SUCCEEDED)

    assert berth.job().state is State.SUCCEEDED
    berth.job(script="exit 0 2").becomes(State.SUCCEEDED)
    assert len(node.host.starts) == 2


def test_a_bug_in_planning_one_job_fails_that_job_alone(berth, node, monkeypatch):
    plan, berth.referee.expects_bugs = JobPolicy.plan, True
    monkeypatch.setattr(
        JobPolicy, "plan", lambda self, at, job: 1 / 0 if job.key.name == "bad" else plan(self, at, job)
    )

    bad, good = berth.job("bad"), berth.job("good")

    good.becomes(State.SUCCEEDED)
    assert (bad.state, bad.status.reason) == (State.FAILED, Reason.INTERNAL_ERROR)
