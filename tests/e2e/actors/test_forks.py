"""Forks, named snapshots, durable folders, limits and lifetimes, as a user of the SDK meets them."""

from pathlib import Path

import pytest

import berth as sdk
from berth.model.errors import Forbidden, NotFound
from tests.e2e.actors.test_images import build_image
from tests.e2e.harness.manifests import document
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.gvisor


def template(cluster, name, spec=None, **task):
    cluster.apply(document("ActorTemplate", name, {"task": {"image": "host", "passive": True} | task} | (spec or {})))
    cluster.wait("template", name, "Ready")


@pytest.mark.slow
def test_forks_and_named_snapshots_move_to_another_node_and_outlive_their_source(cluster):
    cluster.up()
    box = cluster.client.actors.create("box")
    box.write_file("/a", "early")
    box.snapshot("early")
    box.write_file("/a", "late")
    cluster.agent("n2")
    twins = [box.fork("late"), box.fork("early", snapshot="early")]
    cluster.cli("node", "drain", "n1")

    box.rollback("early")
    assert (box.read_text("/a"), cluster.places("actor", "box")) == ("early", ["n2"])
    cluster.delete("actor", "box")
    assert [twin.read_text("/a") for twin in twins] == ["late", "early"]

    for kind, name in (("actor", "late"), ("actor", "early"), ("template", "python")):
        cluster.delete(kind, name)
    eventually(lambda: not any(machine.snapshots() for machine in cluster.machines))


@pytest.mark.shares_berth
@pytest.mark.slow
def test_a_durable_folder_and_its_named_snapshot_outlast_their_image(berth, tmp_path):
    edition = ["/bin/busybox", "grep", "-oE", "first|second", "/srv/cgi-bin/count"]
    template(berth, "desk", image=build_image(tmp_path / "one", "first"), durable="/work")
    box = berth.client.actors.create("box", template="desk")
    box.write_file("/work/a", "early")
    box.snapshot("early")
    box.write_file("/work/a", "late")

    template(berth, "desk", image=build_image(tmp_path / "two", "second"), durable="/work")
    box.suspend()

    assert (box.exec(edition).stdout, box.read_text("/work/a")) == ("second\n", "late")
    box.rollback("early")
    assert (box.exec(edition).stdout, box.read_text("/work/a")) == ("second\n", "early")


@pytest.mark.shares_berth
@pytest.mark.slow
def test_a_command_still_keeps_its_actor_awake_after_a_fork(berth):
    template(berth, "drowsy", {"idle": {"freezeAfter": "500ms", "suspendAfter": "1s"}})
    box = berth.client.actors.create("box", template="drowsy")
    build = box.start("sleep 600", keep_awake=True)

    twin = box.fork("twin")

    twin.resume()
    berth.wait("actor", "twin", "Suspended")  # It woke later, so as much idle time has passed for both.
    assert box.info().state == "Running"
    build.kill()
    berth.wait("actor", "box", "Suspended")


@pytest.mark.shares_berth
def test_a_command_that_passes_a_limit_is_told_so(berth):
    template(berth, "small", limits={"processes": 20})
    client = berth.clean_ups.enter_context(sdk.connect(berth.api_url, berth.token("editor")))  # It attaches again.
    box = client.actors.create("box", template="small")

    with pytest.raises(NotFound, match=r"TooManyProcesses.*more than its 20 processes"):
        box.exec("for i in $(seq 40); do sleep 60 & done; wait")

    assert box.info().reason == "TooManyProcesses"
    assert box.exec(["true"]).ok


@pytest.mark.shares_berth
@pytest.mark.slow
def test_a_fork_reaches_the_api_with_its_templates_role(berth):
    template(berth, "curious", api={"role": "viewer"})
    box = berth.client.actors.create("box", template="curious")
    box.upload(Path(sdk.__file__).parent, "/lib-of-mine/berth")
    code = "import berth; actors = berth.connect().actors; print(len(actors.list())); actors.named('box').exec('id')"

    result = box.fork("twin").exec(["python3", "-c", code], cwd="/lib-of-mine")

    assert (result.stdout, Forbidden.__name__ in result.stderr) == ("2\n", True)


@pytest.mark.shares_berth
def test_actors_go_when_their_time_is_up(berth):
    berth.client.actors.create("brief", lifetime="1s")
    berth.client.actors.create("unused", delete_after_idle="1s")
    eventually(lambda: berth.names("actor") == [])
