"""Services while their server or their agent is killed and started again."""

import json
import os
import signal

import pytest

from tests.e2e.harness.puppets import Puppet, diary
from tests.e2e.harness.waiting import eventually


@pytest.mark.slow
def test_a_restart_of_server_or_agent_restarts_no_task_and_loses_no_exit_code(cluster):
    server, agent = cluster.server(), cluster.agent()
    web = Puppet(cluster).start("v1").start("v2")
    once, again = Puppet(cluster, "once", restart="never").start(), Puppet(cluster, "again").start()
    before = web.get()
    assert before["version"] == "v2"

    for daemon, victim in ((server, once), (agent, again)):
        pid = victim.get()["pid"]
        daemon.kill()
        os.kill(pid, signal.SIGUSR1)
        eventually(lambda pid=pid: pid not in agent.processes())
        if daemon is server:
            assert web.get() == before
        daemon.start()

        eventually(lambda victim=victim: victim.status["exitCode"] == 7)
        web.wait("Running")
        assert (web.get(), web.attempts, web.status["restarts"]) == (before, [before["attempt"]], 0)

    assert once.condition == ("Failed", "Exited")
    assert again.wait("Running")["restarts"] == 1
    assert cluster.client.get("service", "web")["spec"]["task"]["env"]["VERSION"] == "v2"
    assert [diary(cluster).count(f"{each.name} starts") for each in (web, once, again)] == [2, 1, 2]


@pytest.mark.slow
def test_a_service_deleted_while_its_agent_is_down_mid_start_leaves_nothing(cluster):
    cluster.server()
    agent, web = cluster.agent(), Puppet(cluster)

    with web.flagged("unready"):
        web.apply()
        eventually(lambda: diary(cluster))
        agent.kill()
        cluster.cli("delete", "service", "web", "--no-wait")
        assert agent.processes()
        agent.start()
        cluster.wait("service", "web", "deleted")

    assert (cluster.names("service"), agent.leftovers()) == ([], [])


@pytest.mark.slow
def test_a_watch_outlasts_its_server_and_tells_only_what_is_new(cluster):
    server = cluster.server()
    for name in ("kept", "changed", "dropped"):
        Puppet(cluster, name).apply()
    watch = cluster.follow("get", "services", "-w", "-o", "json")
    told = ((item["metadata"]["name"], item.get("deleted", False)) for item in map(json.loads, watch.stdout))
    assert {next(told) for _ in range(3)} == {("kept", False), ("changed", False), ("dropped", False)}

    # The watch is held still, so that it cannot be back before the changes are made.
    watch.send_signal(signal.SIGSTOP)
    server.kill()
    server.start()
    cluster.client.scale("changed", 2)
    cluster.delete("service", "dropped")
    watch.send_signal(signal.SIGCONT)

    assert {next(told) for _ in range(2)} == {("changed", False), ("dropped", True)}
    Puppet(cluster, "added").apply()
    assert next(told) == ("added", False)
