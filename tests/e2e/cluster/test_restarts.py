"""Ending Berth in each way, and starting it again."""

import shutil

import pytest

from berth.model.errors import Unavailable
from tests.e2e.harness import manifests
from tests.e2e.harness.cases import on_gvisor
from tests.e2e.harness.cluster import SHORT_NODE_TIMEOUT
from tests.e2e.harness.machine import Machine
from tests.e2e.harness.waiting import eventually

FOR_EVER = "trap 'exit 1' TERM; echo begun; sleep 600 & wait"


@pytest.mark.parametrize(
    ("runtime", "end"), [pytest.param("process", Machine.terminate, marks=pytest.mark.slow), on_gvisor(Machine.kill)]
)
def test_tasks_run_on_without_berth_and_are_adopted(berth, runtime, end):
    (running,) = berth.actors(runtime, "running")
    (frozen,) = berth.actors(runtime, "frozen", template="drowsy", idle={"freezeAfter": "100ms"})
    berth.apply(manifests.job("long", FOR_EVER, runtime=runtime))
    job = berth.wait("job", "long", "Running")["instances"]
    running.count(2)
    frozen.count(3)
    frozen.wait("Frozen")
    attempts = running.attempt, frozen.attempt

    end(berth.node)
    berth.node.start()

    assert (running.ask()["inMemory"], frozen.ask()["inMemory"]) == (3, 4)
    assert (running.attempt, frozen.attempt) == attempts
    assert berth.status("job", "long")["instances"] == job


@pytest.mark.parametrize(("runtime", "end"), [("process", Machine.kill), on_gvisor(Machine.terminate)])
@pytest.mark.slow
def test_a_job_that_ends_while_berth_is_away_keeps_its_exit_code(berth, runtime, end):
    node = berth.node
    # Its log is the one file of the host that a sandboxed job can watch.
    script = "until [ -s /proc/$$/fd/1 ]; do sleep 0.05; done; echo over; exit 7"
    berth.apply(manifests.job("brief", script, runtime=runtime))
    (instance,) = berth.wait("job", "brief", "Running")["instances"]

    end(node)
    assert node.processes(instance["attempt"])
    (node.node_folder / "logs" / f"{instance['attempt']}.log").write_text("go\n")
    eventually(lambda: not node.processes(instance["attempt"]))
    node.start()

    assert berth.wait("job", "brief", "Failed")["exitCode"] == 7
    assert berth.logs("job", "brief").endswith("over\n")


def ctrl_c(node):
    assert node.interrupt() == 0


def down(node):
    assert "Berth is down" in node.run("down").stdout
    assert node.process.wait() == 0


def down_after_a_kill(node):
    node.kill()
    node.run("down")


@pytest.mark.parametrize(("runtime", "shut_down"), [on_gvisor(ctrl_c), ("process", down), on_gvisor(down_after_a_kill)])
@pytest.mark.slow
def test_a_shutdown_suspends_actors_stops_tasks_and_keeps_state(berth, runtime, shut_down):
    (a,) = berth.actors(runtime, "a")
    berth.apply(manifests.job("long", FOR_EVER, runtime=runtime))
    berth.wait("job", "long", "Running")
    a.count(3)

    shut_down(berth.node)
    assert berth.node.leftovers() == []
    assert "not running" in berth.cli("down").stdout
    berth.cli("status", code=1)
    berth.node.start()

    assert (a.state, a.status["rollbacks"]) == ("Suspended", 0)
    assert a.count() == 4
    assert berth.wait("job", "long", "Running")["failures"] == 0


@pytest.mark.gvisor
@pytest.mark.slow
def test_down_after_a_kill_removes_the_spare_sandboxes(berth):
    berth.template("gvisor")
    eventually(lambda: any("runsc-sandbox" in command for command in berth.node.processes().values()))
    down_after_a_kill(berth.node)
    assert berth.node.leftovers() == []


@pytest.mark.gvisor
@pytest.mark.parametrize("victim", ["server", "agent"])
@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_resume_leaves_one_instance(cluster, runsc, victim):
    machines = {"server": cluster.server(), "agent": cluster.agent(env=runsc.env)}
    (a,) = cluster.actors("gvisor", "a")
    a.count(5)
    a.suspend()

    with runsc.stalling("restore") as called:
        resuming = cluster.meanwhile(a.resume)
        called()
        machines[victim].kill()
    machines[victim].start()

    assert a.count() == 6
    a.wait("Running")
    assert list(cluster.node.sandboxes()) == [a.attempt]
    assert isinstance(resuming.exception(), Unavailable if victim == "server" else type(None))


@pytest.mark.slow
def test_running_actors_answer_while_their_server_is_away(cluster):
    server, _ = cluster.server(), cluster.agent()
    awake, asleep = cluster.actors("process", "awake", "asleep")
    awake.count()

    server.kill()
    assert awake.count(3) == 4
    waiting = cluster.meanwhile(asleep.count)
    server.start()

    assert waiting.result() == 1


@pytest.mark.slow
def test_an_actor_whose_node_dies_rolls_back_and_says_so(cluster):
    cluster.server(node_timeout=SHORT_NODE_TIMEOUT)
    node = cluster.agent()
    (a,) = cluster.actors("process", "a")
    a.count(5)
    a.suspend()

    with a.listening():  # An idle one would soon be saved.
        assert a.count(2) == 7
        node.lose_power()
    eventually(lambda: a.status["reason"] == "NodeLost")
    assert cluster.status("node", "n1")["state"] == "Unknown"
    assert "RolledBack" in a.events
    node.start()

    assert a.count() == 6
    assert a.status["rollbacks"] == 1


@pytest.mark.gvisor
@pytest.mark.slow
def test_an_actor_whose_agent_is_shut_down_loses_nothing(cluster):
    cluster.server()
    node = cluster.agent()
    (a,) = cluster.actors("gvisor", "a")
    a.count(5)
    a.suspend()
    assert a.count(2) == 7

    ctrl_c(node)
    assert (a.state, cluster.status("node", "n1")["reason"]) == ("Suspended", "NodeLeft")
    node.start()

    assert a.count() == 8


def move_database(source, target):
    target.mkdir(exist_ok=True)
    for file in source.glob("berth.db*"):
        shutil.move(file, target)


@pytest.mark.parametrize(("database", "complaint"), [("empty", "another cluster"), ("older", "is older than")])
@pytest.mark.slow
def test_a_node_refuses_the_wrong_database_and_leaves_its_tasks_alone(berth, tmp_path, database, complaint):
    node = berth.node
    (a,) = berth.actors("process", "a")
    node.terminate()
    (tmp_path / "empty").mkdir()
    (tmp_path / "older").mkdir()
    shutil.copy(node.folder / "berth.db", tmp_path / "older")
    node.start()
    a.count(2)
    node.terminate()
    move_database(node.folder, tmp_path / "right")
    move_database(tmp_path / database, node.folder)

    for _ in range(2):  # A supervisor would try again.
        assert complaint in node.run(*node.arguments, code=1, timeout_s=20).stderr

    move_database(node.folder, tmp_path / "wrong")
    move_database(tmp_path / "right", node.folder)
    node.start()
    assert a.ask()["inMemory"] == 3


@pytest.mark.slow
def test_a_second_up_in_one_data_folder_is_refused_and_harms_nothing(berth):
    (a,) = berth.actors("process", "a")
    a.count()

    complaint = berth.cli(*berth.node.arguments, code=1).stderr

    assert f"already running in {berth.node.folder} (process {berth.node.process.pid})" in complaint
    berth.cli("status")
    assert a.ask()["inMemory"] == 2
