import json

import pytest

from tests import placement_cases
from tests.unit.cli.test_commands import EXAMPLES

EXAMPLE = str(EXAMPLES / "plan.yaml")


def document(kind, name, labels=None, **spec):
    return {"apiVersion": "berth/v1", "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec}


def node(name, cpu, labels=None, **spec):
    return document("Node", name, labels, **{"capacity": {"cpu": cpu}} | spec)


def job(name, count=1, **spec):
    return document("Job", name, count=count, **{"task": {"command": ["true"], "resources": {"cpu": 1}}} | spec)


def queue(name, cpu, **spec):
    return document("Queue", name, quota=[{"resources": {"cpu": {"nominal": cpu}}}], **spec)


@pytest.fixture
def file_of(tmp_path):
    def write(*documents):
        """One document a line, with `---` between."""
        (path := tmp_path / "plan.yaml").write_text("\n---\n".join(map(json.dumps, documents)))
        return str(path)

    return write


@pytest.fixture
def plan(berth, file_of):
    def run(*documents):
        code, out, err = berth("plan", "-f", file_of(*documents), "-o", "json")
        assert (code, err) == (0, "")
        return json.loads(out)["items"]

    return run


def places(items):
    return [item["nodes"] for item in items]


def test_the_example_goes_as_its_comment_says(berth):
    code, out, _ = berth("plan", "-f", EXAMPLE)
    _, train, tune, sweep = (line.split() for line in out.splitlines())
    assert code == 0
    assert train == ["train", "yes", "b=4", "c=2"]
    assert tune[:2] == ["tune", "no"]
    assert "r1" in " ".join(tune)
    assert sweep == ["sweep", "yes", "a=4", "c=1"]


def test_later_jobs_find_the_room_that_earlier_ones_left(plan):
    first, second, third = plan(job("z", 2), job("y", 2), job("x"), node("a", 3))
    assert first == {"name": "z", "fits": True, "nodes": {"a": 2}, "message": None}
    assert (second["fits"], second["nodes"]) == (False, {})
    assert "room for 1" in second["message"]
    assert third["nodes"] == {"a": 1}


def test_later_jobs_find_the_quota_that_earlier_ones_left(plan):
    first, second = plan(node("a", 8), job("one", 2, queue="team"), job("two", 2, queue="team"), queue("team", 3))
    assert (first["fits"], second["fits"]) == (True, False)
    assert "team" in second["message"]


def test_a_preemption_is_played_to_its_end(plan):
    team = queue("team", 2, preemption={"withinQueue": "lowerPriority"})
    low, high = plan(node("a", 2), team, job("low", 2, queue="team"), job("high", 2, queue="team", priority=1))
    assert places([low, high]) == [{}, {"a": 2}]
    assert low["message"]


def test_services_take_their_room_first(plan):
    web = document("Service", "web", dependsOn={"db": "running"}, task=job("any")["spec"]["task"])
    assert places(plan(node("a", 2), job("two", 2), job("one"), web)) == [{}, {"a": 1}]


def test_dependencies_and_suspension_do_not_hide_the_answer(plan):
    items = plan(node("a", 2), job("first", suspend=True), job("second", dependsOn={"first": "succeeded"}))
    assert places(items) == [{"a": 1}, {"a": 1}]


def test_nodes_that_are_tainted_or_not_ready_are_passed_over(plan):
    nodes = node("down", 8, ready=False), node("kept", 8, taints={"team": "ml"})
    assert places(plan(*nodes, job("plain"), job("ml", tolerations=["team=ml"]))) == [{}, {"kept": 1}]


def test_a_node_is_its_own_hostname_unless_it_is_given_one(plan):
    label = "kubernetes.io/hostname"
    jobs = [job(f"on-{name}", nodeSelector={label: name}) for name in "abx"]
    assert places(plan(node("a", 1), node("b", 2, {label: "x"}), *jobs)) == [{"a": 1}, {}, {"b": 1}]


def test_a_node_holds_no_more_tasks_than_it_says(plan):
    assert places(plan(node("a", 8, capacity={"cpu": 8, "tasks": 2}), job("three", 3), job("two", 2))) == [{}, {"a": 2}]


def test_every_runtime_is_present(plan):
    jobs = [job(name, task={"runtime": name, "image": "busybox", "command": ["true"]}) for name in ("gvisor", "podman")]
    assert places(plan(node("a", 8, capacity={"cpu": 8, "memory": "8Gi"}), *jobs)) == [{"a": 1}, {"a": 1}]


def test_files_without_jobs_say_so(berth, file_of):
    assert berth("plan", "-f", file_of(node("a", 1))) == (0, "", "There is no Job to place. Add one to the files.\n")


@pytest.mark.parametrize(
    ("faulty", "words"),
    [
        (node("b", "lots"), 'spec.capacity.cpu: "lots" is not a quantity'),
        (node("b", -1), "is negative"),
        (node("b", 1, capacity={"cpus": 1}), 'Did you mean "cpu"?'),
        (node("A", 1), "an earlier document has this name"),
        (job("j", task={"command": ["true"], "env": {"A": {"config": "gone", "key": "k"}}}), "does not exist"),
    ],
)
def test_a_faulty_document_is_refused_with_its_line(berth, file_of, faulty, words):
    code, _, err = berth("plan", "-f", file_of(node("a", 1), job("fine"), faulty))
    assert code == 2
    assert "plan.yaml:5: " in err
    assert words in err


def test_a_node_still_cannot_be_applied(berth):
    code, _, err = berth("apply", "-f", EXAMPLE)
    assert code == 2
    assert "a Node is made by Berth and cannot be applied" in err


@pytest.mark.parametrize("case", placement_cases.cases())
def test_gangs_go_where_kueue_puts_them(plan, case):
    nodes = [
        document(
            "Node",
            each["name"],
            each["labels"],
            capacity={"tasks" if name == "pods" else name: text for name, text in each["allocatable"].items()},
            ready=each["ready"],
        )
        for each in case["nodes"]
    ]
    gang = job(
        "gang",
        case["count"],
        task={"command": ["true"], "resources": case["requests"]},
        nodeSelector=case["node_labels"],
        topology={case["mode"]: case["level"] or True},
    )

    [item] = plan(document("Topology", "default", levels=case["levels"]), *nodes, gang)

    assert (placement_cases.by_domain(case, item["nodes"]) if item["fits"] else None) == placement_cases.expected(case)
