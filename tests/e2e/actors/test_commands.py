"""The command line against a real Berth: the steps that the docs give, exit codes, and `check`."""

import json
import socket

import pytest

from tests.e2e.harness import manifests
from tests.e2e.harness.actors import Actor
from tests.e2e.harness.cases import slow_on_gvisor
from tests.e2e.harness.machine import Machine
from tests.paths import EXAMPLES

pytestmark = pytest.mark.shares_berth


BAD_MANIFEST = """\
apiVersion: berth/v1
kind: WorkerPool
metadata: {name: fine}
---
apiVersion: berth/v1
kind: %s
metadata: {name: wrong}
spec:
  %s
"""


@slow_on_gvisor
def test_the_counter_example_from_apply_to_delete(berth, runtime):
    example = EXAMPLES / {"gvisor": "counter.yaml", "process": "counter-process.yaml"}[runtime]
    c1 = Actor(berth, "c1")

    assert "created" in berth.cli("apply", "-f", example).stdout
    assert c1.request("GET", "/").json == {"actor": "c1", "count": 1}
    assert "Suspended" in berth.cli("actor", "suspend", "c1").stdout
    assert c1.request("GET", "/").json == {"actor": "c1", "count": 2}

    berth.cli("actor", "create", "c4", "--template", "counter")
    rows = [line.split() for line in berth.cli("get", "actors").stdout.splitlines()[1:]]
    assert {row[0]: "Running" in row for row in rows} == {"c1": True, "c2": False, "c3": False, "c4": False}
    assert "History:" in berth.cli("describe", "actor", "c1").stdout
    exported = berth.cli("get", "templates", "-o", "yaml").stdout
    assert "unchanged" in berth.cli("apply", "-f", "-", stdin=exported).stdout

    berth.cli("delete", "actor", "c4")
    berth.cli("delete", "-f", example)
    assert (berth.names("actor"), berth.names("template"), berth.names("pool")) == ([], [], ["default"])


def test_the_job_example_succeeds(berth):
    berth.cli("apply", "-f", EXAMPLES / "job.yaml")
    (name,) = berth.names("job")
    berth.cli("wait", "job", name, "--for", "Succeeded")
    assert berth.cli("logs", "job", name).stdout


def test_get_watches_for_changes(berth):
    watcher = berth.follow("get", "pools", "-w", "-o", "json")
    assert json.loads(watcher.stdout.readline())["metadata"]["name"] == "default"
    berth.apply(manifests.pool("new", 1))
    assert json.loads(watcher.stdout.readline())["metadata"]["name"] == "new"


def test_a_bad_manifest_is_located_and_changes_nothing(berth, tmp_path):
    file = tmp_path / "bad.yaml"
    before = list(berth.client.events())
    for kind, field, mend in (
        ("Job", "task: {comand: [true]}", '"command"'),
        ("Job", "task: {command: [true], resources: {memory: 4GB!}}", "4Gi"),
        ("Actor", "template: absent", "Apply it first"),
    ):
        file.write_text(BAD_MANIFEST % (kind, field))
        complaint = berth.cli("apply", "-f", file, code=2).stderr
        assert "bad.yaml:9:" in complaint
        assert mend in complaint
    berth.cli("apply", "-f", EXAMPLES / "job.yaml", "--dry-run")
    assert list(berth.client.events()) == before


def test_exit_codes_tell_a_failure_from_wrong_input(berth):
    too_big = json.dumps(manifests.job("huge", "true", resources={"cpu": "100000"}))
    assert "NoCapacity" in berth.cli("apply", "-f", "-", "--timeout", "100ms", stdin=too_big, code=1).stderr
    for command, code in {
        "status": 0,
        "delete job absent --ignore-not-found": 0,
        "get job absent": 1,
        "actor suspend absent": 1,
        "wait job huge --for Running --timeout 100ms": 1,
        "get teapots": 2,
        "delete pool default": 2,
        "actor create a.b --template counter": 2,
        "up --capacity cpu=lots": 2,
    }.items():
        result = berth.cli(*command.split(), code=code)
        assert bool(result.stderr) == bool(code), command


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "other"), [("--port", "--router-port"), ("--router-port", "--port")])
def test_a_port_in_use_is_named_with_the_flag_that_changes_it(tmp_path, flag, other):
    machine = Machine(tmp_path / "data", tmp_path / "log", ("up",))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        complaint = machine.run("up", flag, port, other, 0, code=1).stderr.splitlines()[-1]
    assert str(port) in complaint
    assert flag in complaint


def problems(berth):
    found = json.loads(berth.cli("check", "-o", "json", code=1).stdout)["problems"]
    return {each["message"]: each["promise"] for each in found}


def test_check_finds_what_belongs_to_nothing(berth):
    planted = [berth.node.snapshot("STRAYSNAPSHOT"), berth.node.node_folder / "process/STRAYTASK"]
    for folder in planted:
        folder.mkdir(parents=True)

    found = problems(berth)

    assert list(found.values()) == ["leaked", "leaked"]
    for folder in planted:
        assert any(folder.name in message for message in found)
        folder.rmdir()


@pytest.mark.slow
def test_check_finds_a_missing_snapshot(berth, tmp_path):
    (a,) = berth.actors("process", "a")
    a.count()
    image, packed = berth.node.forms(a.suspend())
    image.rename(tmp_path / "image")
    (packed / "layout").rename(tmp_path / "layout")
    ((message, promise),) = problems(berth).items()
    assert (promise, f"chunks of snapshot {image.name} are missing" in message) == ("stale", True)

    packed.rename(tmp_path / "packed")
    ((message, promise),) = problems(berth).items()
    assert (promise, f"snapshot {image.name} is on record, but is missing" in message) == ("stale", True)
    (tmp_path / "layout").rename(tmp_path / "packed/layout")
    (tmp_path / "packed").rename(packed)
