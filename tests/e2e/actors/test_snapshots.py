"""Snapshots that fail: to be written, to be restored, to suit their node, or to be deleted."""

import shutil

import pytest

from berth.model.errors import BerthError
from tests.e2e.harness import faults
from tests.e2e.harness.machine import kill_each
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.shares_berth


@pytest.mark.slow
@pytest.mark.gvisor
def test_a_failed_restore_crashes_the_actor_and_frees_its_worker(cluster, runsc):
    node = cluster.up(env=runsc.env)
    a, b = cluster.actors("gvisor", "a", "b", workers=1)
    a.count(3)
    snapshot = a.suspend()

    with runsc.before("restore", "echo 'the moon is in the wrong phase' >&2; exit 128"):
        with pytest.raises(BerthError, match="After"):
            cluster.client.resume("a", timeout_s=0)  # The caller leaves, so nothing prompts what follows.
        status = a.wait("Crashed")
        assert "wrong phase" in cluster.cli("actor", "resume", "a", code=1).stderr

    assert status["reason"] == "RestoreFailed"
    assert "128: the moon is in the wrong phase" in status["message"]
    assert (cluster.workers(), node.sandboxes()) == ([None], {})
    assert b.count() == 1
    assert snapshot in node.snapshots()

    refusal = a.request()
    assert (refusal.status, refusal.json["reason"]) == (502, "RestoreFailed")
    cluster.cli("actor", "resume", "a")
    assert a.count() == 4


def test_an_actor_whose_task_is_killed_rolls_back_and_says_so(berth, runtime):
    (a,) = berth.actors(runtime, "a")
    a.count(5)
    a.suspend()

    with a.listening():  # An idle one would soon be saved.
        assert a.count(2) == 7
        kill_each(berth.node.processes(a.attempt))
        status = a.wait("Suspended")

    assert (status["reason"], status["rollbacks"]) == ("RolledBack", 1)
    assert "RolledBack" in a.events
    assert a.count() == 6


@pytest.mark.gvisor
@pytest.mark.slow
def test_a_sandbox_that_dies_during_a_second_suspend_keeps_the_first(cluster, runsc):
    node = cluster.up(env=runsc.env)
    (a,) = cluster.actors("gvisor", "a")
    a.count(5)
    first = a.suspend()
    a.count(2)

    with runsc.stalling("pause") as called:
        suspending = cluster.meanwhile(cluster.client.suspend, "a")
        called()
        (kernel,) = (pid for pid, command in node.processes(a.attempt).items() if command.startswith("runsc-sandbox"))
        kill_each([kernel])

    with pytest.raises(BerthError, match="Rolled back"):
        suspending.result()
    assert a.status["snapshot"]["id"] == first
    assert a.count() == 6


@pytest.mark.parametrize("stuck", [lambda folder: folder, faults.largest_file], ids=["folder", "file"])
@pytest.mark.slow
def test_an_old_snapshot_that_cannot_be_deleted_goes_later(berth, stuck):
    node, (a,) = berth.node, berth.actors("process", "a")
    a.count()
    oldest = a.suspend()
    a.count()
    a.suspend()
    a.count()

    with faults.undeletable(stuck(node.snapshot(oldest)), within=node.node_folder / "snapshots"):
        a.suspend()
        eventually(lambda: f"Cannot delete the snapshot {oldest}" in node.output)
        node.terminate()
        node.start()
        assert a.count() == 4
        assert f"{oldest} could not be deleted yet" in berth.cli("check", code=1).stdout

    eventually(lambda: not list(node.node_folder.glob(f"snapshots/**/{oldest}")))


@pytest.mark.slow
def test_packs_that_a_crash_left_without_a_snapshot_are_reported_and_go_at_the_next_start(cluster):
    node = cluster.up()
    (a,) = cluster.actors("process", "a")
    a.count()
    _, packed = node.forms(a.suspend())
    shutil.rmtree(packed)
    assert {each["promise"] for each in cluster.client.check()} == {"leaked"}

    node.kill()
    node.start()
    eventually(lambda: not any(node.node_folder.glob("snapshots/.packed/.packs/*")))
    assert a.count() == 2


def test_only_the_last_two_snapshots_are_kept(berth):
    (a,) = berth.actors("process", "a")
    taken = [a.count() and a.suspend() for _ in range(5)]
    eventually(lambda: berth.node.snapshots() == set(taken[-2:]))


@pytest.mark.parametrize("damage", [faults.truncate, faults.flip_a_bit, faults.remove])
@pytest.mark.slow
def test_a_damaged_snapshot_gives_way_to_the_previous_one(berth, runtime, damage):
    (a,) = berth.actors(runtime, "a", workers=1)
    a.count(2)
    a.suspend()
    a.count(2)
    berth.node.damage(a.suspend(), damage)

    refusal = a.request()
    assert (refusal.status, refusal.json["reason"]) == (502, "RestoreFailed")
    assert (a.state, berth.workers()) == ("Crashed", [None])
    assert "--previous" in berth.client.why("actor", "a")["advice"]

    berth.cli("actor", "resume", "a", "--previous")
    assert a.count() == 3
    a.suspend()  # This replaces the damaged one, which `berth check` would report if it is missing.


@pytest.mark.slow
@pytest.mark.parametrize("damage", [faults.flip_a_bit, faults.truncate])
def test_a_damaged_image_is_assembled_again_from_its_packs(berth, runtime, damage):
    (a,) = berth.actors(runtime, "a")
    a.count(2)
    image, _ = berth.node.forms(a.suspend())
    damage(image)
    assert a.count() == 3


@pytest.mark.gvisor
@pytest.mark.slow
def test_with_no_cache_an_actor_wakes_from_its_packs_and_never_from_damaged_ones(cluster):
    def suspended_with_no_image():
        image, packed = node.forms(a.suspend())
        eventually(lambda: not image.exists())
        return {pack.name: pack for pack in packed.glob("pack-*")}

    node = cluster.up("--snapshot-cache", "0")
    (a,) = cluster.actors("gvisor", "a")
    a.count(2)
    first = suspended_with_no_image()
    assert a.count() == 3
    second = suspended_with_no_image()
    (new,) = (second[name] for name in second.keys() - first.keys())
    assert new.stat().st_size < 1 << 20

    data = bytearray(new.read_bytes())
    data[-100] ^= 1
    new.write_bytes(data)
    refusal = a.request()
    assert (refusal.status, refusal.json["reason"]) == (502, "RestoreFailed")
    assert f"{new.name} does not match its checksum" in a.status["message"]
    a.resume("previous")
    assert a.count() == 3


@pytest.mark.slow
def test_a_fresh_start_is_the_way_out_for_an_actor_with_no_good_snapshot(berth, runtime):
    (a,) = berth.actors(runtime, "a")
    a.count(2)
    berth.node.damage(a.suspend(), faults.truncate)

    assert "RestoreFailed" in berth.cli("actor", "resume", "a", code=1).stderr
    assert "no previous snapshot" in berth.cli("actor", "resume", "a", "--previous", code=1).stderr
    berth.cli("actor", "resume", "a", "--fresh")
    assert a.count() == 1
    assert "are missing" in berth.cli("check", code=1).stdout  # It is kept, as its previous snapshot.
    a.delete()


@pytest.mark.slow
@pytest.mark.gvisor
def test_a_damaged_golden_snapshot_does_not_doom_new_actors(berth):
    (a,) = berth.actors("gvisor", "a", spec={"start": "clone"})
    berth.node.damage(berth.status("template", "counter")["snapshot"]["id"], faults.truncate)
    a.request()  # The first to try it finds it out.
    assert berth.actor("b").count() == 1
