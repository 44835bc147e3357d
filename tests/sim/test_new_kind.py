"""A kind takes a package and two lines of registration. The one in `daemon_set/` is known to nothing in Berth."""

import re
from pathlib import Path

import msgspec
import pytest

import berth as package
from berth.cli.render.columns import columns, row
from berth.core.events import DeleteAsked
from berth.core.status.explain import explain
from berth.kinds import REGISTRY, Registration, module_of
from berth.kinds.catalog import policies
from berth.model.api.status import Reason, State
from berth.model.errors import Conflict, Invalid
from berth.model.names import Kind
from tests.sim.harness.cluster import Berth, document, task

DAEMON_SET = str.__new__(Kind, "DaemonSet")
DAEMON_SET._name_, DAEMON_SET._value_ = "DAEMON_SET", "DaemonSet"
DAEMON_SET.__init__("DaemonSet", "daemonsets ds")


@pytest.fixture
def berth(monkeypatch):
    # The first line, in `Kind`: DAEMON_SET = "DaemonSet", "daemonsets ds". An enum can be extended only by force.
    monkeypatch.setattr(Kind, "DAEMON_SET", DAEMON_SET, raising=False)
    monkeypatch.setattr(Kind, "_member_map_", Kind._member_map_ | {"DAEMON_SET": DAEMON_SET})
    monkeypatch.setattr(Kind, "_member_names_", [*Kind._member_names_, "DAEMON_SET"])
    monkeypatch.setattr(Kind, "_missing_", {"DaemonSet": DAEMON_SET}.get)
    # The second line, in `REGISTRY`.
    monkeypatch.setitem(REGISTRY, DAEMON_SET, Registration("tests.sim.daemon_set"))
    berth = Berth()
    yield berth
    berth.clear_away()


def daemon_set(berth, script="serve", **fields):
    return berth.apply(document("DaemonSet", "agent", task=task(script, cpu="1") | fields))


def test_it_runs_on_each_node_as_nodes_come_and_go(berth):
    first = berth.add_node("n1")
    daemons = daemon_set(berth).becomes(State.RUNNING)

    berth.add_node("n2")
    assert daemons.becomes(State.RUNNING).nodes == ["n1", "n2"]

    first.crash()
    berth.delete_node(berth.nodes.pop("n1"), force=True)
    assert daemons.becomes(State.RUNNING).nodes == ["n2"]


def test_it_outlives_the_server_and_is_restarted_when_its_task_dies(berth):
    node = berth.add_node("n1")
    before = (daemons := daemon_set(berth).becomes(State.RUNNING)).attempt

    berth.server.crash(restart_after_s=1)
    berth.settle()
    assert daemons.attempt == before

    node.host.kill(before)
    berth.until(lambda: daemons.state is State.RUNNING and daemons.attempt != before)


def test_a_full_node_holds_up_no_other_and_the_cli_says_so(berth):
    berth.add_node("small", cpu="500m")
    berth.add_node("large")
    daemons = daemon_set(berth)
    berth.until(lambda: daemons.status.ready == 1)

    cluster, shown = berth.server.cluster, berth.server.view(daemons.key)
    why = explain(cluster, shown, cluster.objects[daemons.key])
    assert (why.reason, why.lines[-1]) == (Reason.NO_CAPACITY, "It runs on 1 of 2 nodes.")
    chosen = columns(Kind.parse("ds"), wide=True)
    cells = dict(zip(chosen, row(chosen, msgspec.to_builtins(shown)), strict=True))
    assert (cells["READY"], cells["NODES"]) == (1, "large")


def test_it_is_validated_and_follows_a_config_as_any_workload_does(berth):
    node, env = berth.add_node("n1"), {"MODE": {"config": "settings", "key": "mode"}}
    with pytest.raises(Invalid, match=r"spec\.task\.live"):
        daemon_set(berth, live={"tcp": True})
    with pytest.raises(Invalid, match='Config "settings" does not exist'):
        daemon_set(berth, env=env)

    config = berth.config(mode="a")
    daemons = daemon_set(berth, env=env).becomes(State.RUNNING)
    berth.config(mode="b")

    assert node.host.processes[daemons.becomes(State.RUNNING).attempt].launch.task.env["MODE"] == "b"
    with pytest.raises(Conflict, match='used by DaemonSet "agent"'):
        berth.server.step(DeleteAsked(config.key))


def test_every_kind_is_registered_with_all_its_parts():
    assert set(REGISTRY) == set(policies()) == set(Kind)
    assert [kind for kind in Kind if kind not in module_of(kind, "columns").DISPLAYS] == []


def test_the_core_never_asks_which_workload_it_has():
    kinds, launches = "ACTOR|ACTOR_TEMPLATE|JOB|CRON_JOB|SERVICE|STREAM", "actor|service|worker|resumable"
    identity = re.compile(rf"(Kind\.({kinds})|(launch|profile)\.({launches}))\b")
    files = list(Path(package.__file__).with_name("core").rglob("*.py"))

    assert files
    assert [file.name for file in files if identity.search(file.read_text())] == []
