"""Each release's own code does work on this host and is replaced by today's, which goes on with all of it.

`stored/work.py` is that work. The release uses the gVisor of its day, and today's code the one that it would choose,
so with a newer one in BERTH_RUNSC both are upgraded at once.
"""

import json
import shutil
import subprocess

import pytest
import yaml

from berth.model.errors import Conflict
from berth.snapshots.directory import SnapshotDirectory
from tests import servers
from tests.e2e.harness import manifests
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.cluster import SHORT_NODE_TIMEOUT
from tests.e2e.harness.waiting import eventually
from tests.e2e.stored import work
from tests.e2e.stored.releases import RELEASES, Installed
from tests.e2e.stored.work import count, tally

pytestmark = [pytest.mark.gvisor, pytest.mark.timeout(600)]

# The count is a variable of the first process, which the web server asks through two named pipes.
COUNTER = """#!/bin/sh
mkfifo /tmp/ask /tmp/answer
exec 3<>/tmp/ask 4<>/tmp/answer
httpd -f -p $PORT -h /srv &
n=0
while read line <&3; do n=$((n + 1)); echo $n >&4; done
"""
PAGE = """#!/bin/sh
echo >/tmp/ask
read count </tmp/answer
printf 'Content-Type: application/json\\r\\n\\r\\n{"count": %s}' $count
"""


@pytest.fixture(params=RELEASES, ids=lambda release: release.version)
def earlier(request, tmp_path):
    return Installed(request.param, tmp_path / "earlier")


@pytest.fixture
def image(tmp_path):
    if missing := [tool for tool in ("busybox", "skopeo", "umoci") if not shutil.which(tool)]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    root, layout = tmp_path / "root", tmp_path / "layout"
    for folder in ("bin", "srv/cgi-bin"):
        (root / folder).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root / "bin")
    for name in ("sh", "httpd", "id", "mkfifo"):
        (root / "bin" / name).symlink_to("busybox")
    for name, script in {"bin/counter": COUNTER, "srv/cgi-bin/count": PAGE}.items():
        (root / name).write_text(script)
        (root / name).chmod(0o755)
    tag = ("--image", f"{layout}:v1")
    for step in [("init", "--layout", layout), ("new", *tag), ("insert", *tag, root, "/")]:
        subprocess.run(["umoci", *step], check=True)
    subprocess.run(["umoci", "config", *tag, "--config.cmd=/bin/counter"], check=True)
    return layout


def goes_on_counting(actor, *, reached=3, uid=0):
    assert count(actor) == reached + 1
    assert actor.exec(["id", "-u"]).stdout == f"{uid}\n"
    actor.suspend()
    assert count(actor) == reached + 2
    actor.rollback("first")
    assert count(actor) == 2
    actor.suspend()


def background_command(box, *, after):
    (running,) = (each for each in box.commands() if each.running)
    return box.attach(running.id, offset=len(after))


def goes_on_as_a_sandbox(box):
    command = background_command(box, after="1 a\n2 b\n")
    assert tally(command, "c") == "3 c"
    assert (box.read_file("/project/link"), box.read_range("/project/link", 97, 3)) == (work.EVERY_BYTE, b"abc")
    assert box.exec("stat -c %a bytes; python3 -c 'print(6 * 7)'", cwd="/project").stdout == "750\n42\n"
    for newer in (lambda: box.exec("true", user="nobody"), lambda: box.read_file("/project/note", user="nobody")):
        with pytest.raises(Conflict, match="earlier release"):
            newer()
    box.suspend()
    assert (tally(command, "d"), box.read_text("/project/note")) == ("4 d", "late\n")
    box.rollback("first")
    command = background_command(box, after="1 a\n")
    assert (tally(command, "e"), box.read_text("/project/note")) == ("2 e", "early\n")


def test_todays_code_goes_on_with_all_that_a_release_left(cluster, earlier, image, tmp_path, subtests):
    def steps():
        return (results / "steps").read_text().split()

    (results := tmp_path / "results").mkdir()
    node = cluster.up("--capacity", "cpu=16,memory=16Gi", env=earlier.env)
    cluster.cli("apply", "-f", "-", "--no-wait", stdin=earlier.manifests)
    left = json.loads(earlier.run(node, "everything", f"oci:{image}:v1", results))
    steps_taken = len(steps())
    shutil.rmtree(image)

    node.terminate()
    earlier.upgrade(node)
    node.start()

    client, actor = cluster.client, cluster.client.actors.named
    with subtests.test("what was applied is unchanged"):
        outcomes = client.apply([*yaml.safe_load_all(earlier.manifests), *left["documents"]], dry_run=True)
        assert [each for each in outcomes if each["outcome"] != "unchanged"] == []
    with subtests.test("what was running is adopted"):
        assert (count(actor("awake")), count(actor("frozen"))) == (4, 4)
        assert work.attempts(client) == left["attempts"]
        assert fetch(node.router, "GET", "/cgi-bin/count", None, {"Host": "web.default.localhost"}).json["count"] == 1
        assert "Hello, only-for-tests" in cluster.logs("service", "idler")
        assert "tick from say" in cluster.logs("stream", "ticks")
    for name in ("awake", "frozen"):
        with subtests.test("an adopted actor sleeps and wakes", actor=name):
            goes_on_counting(actor(name), reached=4)
    for name, uid in {"host-user": 65534, "oci": 0, "oci-user": 1000, "c1": 0}.items():
        with subtests.test("a sleeping actor goes on", actor=name):
            goes_on_counting(actor(name), uid=uid)
    for name in ("box", "awake-box"):
        with subtests.test("a sandbox has its files and its commands", actor=name):
            goes_on_as_a_sandbox(actor(name))
    with subtests.test("an actor has its secret and its way to the API"):
        granted = actor("granted")
        assert granted.exec("echo $WORD; test -s /run/berth/token", check=True).stdout == "only-for-tests\n"
        goes_on_counting(granted)
    with subtests.test("companions go on, and init programs do not run again"):
        assert count(actor("pod"), port=work.SECOND_PORT) == 8
        goes_on_counting(actor("pod"))
        assert actor("pod").read_text("/common/seeded") == "once\n"
    with subtests.test("a durable folder has its files"):
        forks = [actor("desk").fork(snapshot=name) for name in (None, "first")]
        assert [each.read_text("/work/note") for each in forks] == ["late\n", "early\n"]
        (desk := actor("desk")).exec("echo later >>/work/note", check=True)
        desk.suspend()
        assert desk.read_text("/work/note") == "late\nlater\n"
        desk.rollback("first")
        assert desk.read_text("/work/note") == "early\n"
    with subtests.test("earlier snapshots and their forks"):
        actor("parent").resume(source="previous")
        assert [count(actor(name)) for name in ("parent", "twin", "young-twin")] == [4, 4, 2]
        assert count(actor("parent").fork("new-twin", snapshot="first")) == 2
    with subtests.test("templates give new actors"):
        assert (count(actor("unwoken")), count(client.actors.create("new", template="oci-user"))) == (1, 1)
        assert client.actors.create("new-box").exec(["python3", "-c", "print(6 * 7)"]).stdout == "42\n"
        assert [bool(cluster.status("actor", name)["volumes"]) for name in ("new-box", "box")] == [True, False]
    with subtests.test("a checkpointed job takes no step twice"):
        client.stop_queue("paused", "none")
        eventually(lambda: len(steps()) > steps_taken)
        (results / "enough").touch()
        assert cluster.wait("job", "steps", "Succeeded")["failures"] == 0
        assert steps() == [str(number + 1) for number in range(len(steps()))]
    with subtests.test("jobs, queues, schedules and tokens"):
        assert cluster.status("job", "hello")["exitCode"] == 0
        assert "Hello from process" in cluster.logs("job", "hello", index=1)
        assert "Succeeded" in [event["reason"] for event in client.events(kind="job", name="hello")]
        assert cluster.status("job", "held")["reason"] == "QueueStopped"
        client.stop_queue("research", "none")
        cluster.wait("job", "held", "Succeeded")
        cluster.wait("cronjob", "leap", "Ready")
        assert cluster.client_with(left["token"]).get("service", "container", namespace="shop")["spec"]["replicas"] == 0
    assert [each["metadata"]["name"] for each in client.objects("actor") if each["status"]["rollbacks"]] == []


@pytest.fixture
def seaweed():
    pytest.importorskip("obstore")
    with servers.seaweed() as server:
        yield server


@pytest.mark.slow
def test_todays_code_opens_a_releases_postgresql_object_store_and_backup(database, seaweed, cluster, earlier, tmp_path):
    def lose_the_nodes_snapshots():
        for snapshot in node.snapshots():
            SnapshotDirectory(node.node_folder / "snapshots").remove(snapshot)

    def check_the_work():
        assert cluster.client_with(left["token"]).get("actor", "box")["status"]["state"] == "Suspended"
        goes_on_as_a_sandbox(cluster.client.actors.named("box"))
        cluster.apply(manifests.job("reader", "echo $WORD", env={"WORD": {"secret": "keys", "key": "word"}}))
        cluster.wait("job", "reader", "Succeeded")
        assert cluster.logs("job", "reader") == "only-for-tests\n"

    stores = ("--database", database.new_database(), "--snapshots", seaweed.new_bucket())
    server = cluster.server(*stores, env=earlier.env | seaweed.env, node_timeout=SHORT_NODE_TIMEOUT)
    node = cluster.agent(env=earlier.env)
    left = json.loads(earlier.run(server, "one-sandbox"))
    eventually(lambda: (cluster.status("template", "python")["snapshot"] or {}).get("stored"))
    cluster.cli("backup", backup := tmp_path / "cluster.backup")
    node.terminate()
    server.terminate()
    earlier.upgrade(server, node)

    lose_the_nodes_snapshots()
    server.start()
    node.start()
    check_the_work()

    assert node.interrupt() == 0
    server.terminate()
    lose_the_nodes_snapshots()
    shutil.rmtree(server.folder)
    cluster.cli("restore", backup)
    server.arguments = server.arguments[: -len(stores)]
    server.start()
    node.launch()
    eventually(lambda: not cluster.client.survey_restore()["away"])
    cluster.cli("restore", "--confirm", "--yes")
    cluster.cli("token", "reinstate", "--all")
    node.wait_until_ready()
    check_the_work()
