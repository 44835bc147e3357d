"""Volumes and host folders. The auditor fails any story in which a write is lost unreported, or two write at once."""

import pytest
from msgspec.structs import replace

from berth.agent.machine.effects import Destroy, Stop
from berth.agent.machine.events import LeaveAsked
from berth.agent.machine.table import TaskTable
from berth.core.admission import apply
from berth.core.events import DeleteAsked, DrainAsked
from berth.core.nodes.maintenance import left_to_drain
from berth.core.status.explain import explain
from berth.core.status.views import view
from berth.core.volumes.copies import EVERY_S
from berth.kinds.volume.requests import KeepCopiesAsked, LendAsked, RecoverAsked, ReturnAsked
from berth.model.api.status import Reason, State
from berth.model.disks import Disk
from berth.model.errors import BerthError, Conflict, Invalid
from berth.model.names import Key, Kind
from tests.sim.cluster.test_restoring import back_up, confirm, restore
from tests.sim.harness.cluster import LEASE_S, Berth, document, task

OWN = {"volumes": [{"path": "/data", "size": "1Gi"}]}
WRITES = {"volumes": [{"path": "/data", "volume": "v"}]}
READS = {"volumes": [{"path": "/data", "volume": "v", "readOnly": True}]}
FOLDER = {"mounts": [{"host": "/srv", "path": "/data"}]}


@pytest.fixture
def nodes(berth):
    return [berth.add_node("n1"), berth.add_node("n2")]


def program(data, script="serve", **resources):
    return task(script, **resources) | {"runtime": "gvisor"} | data


def service(berth, data=OWN, script="serve", name="db", **spec):
    return berth.apply(document("Service", name, task=program(data, script), **spec))


def job(berth, data=OWN, script="exit 0 1", name="job", **spec):
    return berth.apply(document("Job", name, task=program(data, script), **spec))


def volume(berth, size="1Gi"):
    return berth.apply(document("Volume", "v", size=size))


def node_of(berth, thing):
    return berth.nodes[thing.nodes[0]]


def writes_seen(berth, thing, index=0):
    instance = thing.status.instances[index]
    host = berth.nodes[instance.node].host
    return host.disks[host.processes[instance.attempt].launch.volumes[0].disk].files.writes


def write(berth, thing, times=1):
    host = node_of(berth, thing).host
    for _ in range(times):
        host.write(host.processes[thing.attempt])
    return writes_seen(berth, thing)


def recover(berth, key):
    losses = RecoverAsked(key).losses(berth.server.cluster)
    berth.server.step(RecoverAsked(key))
    return losses


def test_a_drain_moves_the_data_and_then_the_work(berth, nodes):
    db = service(berth).becomes(State.RUNNING)
    first, written = node_of(berth, db), write(berth, db, 5)

    berth.drain(first)

    assert berth.thing(Kind.VOLUME, "db-0-data").status.copied_at
    assert node_of(berth, db.becomes(State.RUNNING)) is not first
    assert writes_seen(berth, db) == written + 2, "one more as it stopped, and one as it started"
    berth.settle()
    assert not first.host.disks


def test_a_volume_whose_copy_does_not_restore_goes_back_to_the_disk_that_it_left(berth, nodes):
    db = service(berth).becomes(State.RUNNING)
    first, written = node_of(berth, db), write(berth, db, 5)
    service(berth, replicas=0)
    berth.drain(first)
    berth.server.snapshots.clear()
    service(berth)
    berth.until(lambda: Reason.SNAPSHOT_UNAVAILABLE in db.events)

    berth.uncordon(first)

    assert writes_seen(berth, db.becomes(State.RUNNING)) == written + 2


def test_work_waits_for_a_lost_node_and_goes_on_if_that_returns(berth, nodes):
    db = service(berth).becomes(State.RUNNING)
    home, attempt = node_of(berth, db), db.attempt
    home.cut_off = True
    berth.wait(100)

    assert db.status.reason is Reason.WAITING_FOR_VOLUME
    assert "`berth volume recover db-0-data`" in db.status.message
    assert berth.thing(Kind.VOLUME, "db-0-data").state is State.UNKNOWN
    home.cut_off = False
    assert db.becomes(State.RUNNING).attempts == [attempt]


def test_recovering_goes_on_from_the_last_copy_and_says_what_is_lost(berth, nodes):
    db = service(berth).becomes(State.RUNNING)
    home, copied = node_of(berth, db), write(berth, db, 5)
    berth.wait(EVERY_S + 20)
    write(berth, db, 3)
    with pytest.raises(Conflict, match=r"is well\. To move it and lose nothing, run `berth node drain"):
        recover(berth, db.key)
    home.cut_off = True
    berth.until(lambda: db.status.reason is Reason.WAITING_FOR_VOLUME)

    [loss] = recover(berth, db.key)

    assert "goes on from its last copy. It loses what was written after" in loss
    assert writes_seen(berth, db.becomes(State.RUNNING)) == copied + 1
    home.cut_off = False
    berth.settle()
    assert (home.host.processes, home.host.disks) == ({}, {})


@pytest.mark.parametrize("data", [OWN, FOLDER])
def test_a_writer_that_was_replaced_is_killed_when_its_node_returns(berth, nodes, data):
    db = service(berth, data).becomes(State.RUNNING)
    home, old = node_of(berth, db), db.attempt
    home.cut_off = True
    berth.until(lambda: db.status.reason is Reason.WAITING_FOR_VOLUME)
    recover(berth, db.key)
    db.becomes(State.RUNNING)
    actions, begin = [], home.host.begin
    home.host.begin = lambda attempt, action: actions.append(type(action)) or begin(attempt, action)

    home.cut_off = False
    berth.until(lambda: old not in home.host.processes)

    assert actions == [Destroy]


def test_a_node_with_unsaved_writes_is_deleted_only_by_force(berth, nodes):
    db = service(berth).becomes(State.RUNNING)
    home = node_of(berth, db)
    with pytest.raises(Conflict, match=r'alone has the latest data of Volume "db-0-data".*lose all that it holds'):
        berth.delete_node(home)

    home.crash()
    [loss] = apply.losses(berth.server.cluster, DeleteAsked(Key.of(Kind.NODE, home.name), force=True))
    berth.delete_node(home, force=True)

    assert loss.startswith('Volume "db-0-data" goes on empty. It loses all that it holds')
    assert node_of(berth, db.becomes(State.RUNNING)) is not home
    assert "VolumeRecovered" in berth.thing(Kind.VOLUME, "db-0-data").events


def test_a_disk_that_has_gone_is_never_made_afresh(berth, node):
    db = service(berth).becomes(State.RUNNING)
    node.crash()
    node.host.reboot()
    node.host.disks.clear()
    node.start()

    berth.until(lambda: db.status.reason is Reason.WAITING_FOR_VOLUME)
    assert "no longer has the disk" in db.status.message
    assert berth.thing(Kind.VOLUME, "db-0-data").status.reason is Reason.VOLUME_LOST
    assert "goes on empty" in recover(berth, db.key)[0]
    db.becomes(State.RUNNING)


def test_a_node_that_shuts_down_has_its_volumes_copied_first(berth, nodes):
    db = service(berth).becomes(State.RUNNING)
    home, written = node_of(berth, db), write(berth, db, 5)

    home.tell(LeaveAsked())
    berth.until(lambda: home.machine is None, within_s=10)

    assert writes_seen(berth, db.becomes(State.RUNNING)) == written + 2


def test_a_drain_says_when_copies_keep_failing(berth, nodes):
    db = service(berth).becomes(State.RUNNING)
    home = node_of(berth, db)
    home.host.fail_next("copy", message="the disk is full.", times=6)

    with pytest.raises(BerthError, match=r"could not be copied .* the disk is full"):
        berth.drain(home)

    assert db.status.reason is Reason.WAITING_FOR_VOLUME
    assert berth.thing(Kind.VOLUME, "db-0-data").events.count("CopyFailed") == 1
    db.becomes(State.RUNNING, within_s=200)


def test_a_drain_ends_although_a_service_can_run_nowhere_else(berth, node):
    db = service(berth, node="n1").becomes(State.RUNNING)
    berth.drain(node)
    berth.uncordon(node)
    assert writes_seen(berth, db.becomes(State.RUNNING)) == 3


def test_a_drain_waits_for_the_copy_of_a_finished_job_which_then_leaves_memory(berth, node):
    node.host.fail_next("copy", times=2)
    done = job(berth).becomes(State.SUCCEEDED)
    berth.server.step(DrainAsked(key := Key.of(Kind.NODE, "n1")))
    assert 'Volume "job/job/data" has not been copied' in left_to_drain(berth.server.cluster, key)

    berth.settle()

    assert left_to_drain(berth.server.cluster, key) is None
    assert done.key not in berth.server.cluster.objects
    assert [(each.name, each.unsaved_since) for each in done.status.volumes] == [("job/job/data", None)]
    berth.delete_node(node)


@pytest.mark.parametrize("data", [OWN, FOLDER], ids=["volume", "folder"])
def test_a_rolling_update_replaces_one_replica_at_a_time_in_place(berth, nodes, data):
    db = service(berth, data, replicas=3, update="rolling").becomes(State.RUNNING)
    places, fewest = [each.node for each in db.status.instances], []

    service(berth, data, "serve v2", replicas=3, update="rolling")
    berth.until(lambda: fewest.append(db.status.ready) or db.state is State.RUNNING)

    assert min(fewest) == 2
    assert (db.status.updated, [each.node for each in db.status.instances]) == (3, places)


def test_the_old_version_returns_to_its_volume_if_an_update_fails(berth, node):
    db = service(berth, update="rolling").becomes(State.RUNNING)
    service(berth, script="missing", update="rolling").becomes(State.FAILED)
    berth.until(lambda: db.status.ready == 1)
    assert writes_seen(berth, db) == 3


def test_a_streams_new_revision_takes_over_its_workers_volumes(berth, nodes):
    def apply(script):
        return berth.apply(document("Stream", "f", stages=[{"name": "a", "workers": 2, "task": program(OWN, script)}]))

    flow = apply("serve").becomes(State.RUNNING)
    before = {each.index: (each.node, each.attempt) for each in flow.status.instances}
    apply("serve v2")
    berth.settle()

    assert {each.index: each.node for each in flow.status.instances} == {at: its[0] for at, its in before.items()}
    assert [writes_seen(berth, flow, index) for index in (0, 1)] == [3, 3]
    assert sorted(each.name for each in flow.status.volumes) == ["f-a-0-data", "f-a-1-data"]


def test_a_gang_that_needs_one_rack_keeps_its_volumes_through_a_requeue(berth):
    for n in range(4):
        berth.add_node(f"n{n}", {"rack": f"r{n // 2}"}, tasks="1")
    berth.apply(document("Topology", "default", levels=["rack"]))
    gang = job(berth, script="serve", count=2, repair="gang", topology={"required": "rack"}).becomes(State.RUNNING)
    racks = {int(name[1]) // 2 for name in gang.nodes}

    berth.drain(node_of(berth, gang))
    berth.until(lambda: gang.state is State.RUNNING and len(gang.nodes) == 2)

    assert {int(name[1]) // 2 for name in gang.nodes} == {0, 1} - racks
    assert min(writes_seen(berth, gang, index) for index in (0, 1)) == 3


def test_volumes_outlive_their_service_and_its_scaling_unless_asked(berth, node):
    db = service(berth, replicas=2).becomes(State.RUNNING)
    first, second = (berth.thing(Kind.VOLUME, f"db-{index}-data") for index in (0, 1))
    with pytest.raises(Conflict, match='is used by Service "db"'):
        berth.delete(first)
    service(berth, replicas=1)
    berth.settle()
    berth.delete(db)
    assert (first.status.users, second.status.owner) == ([], "service/db")

    service(berth, replicas=2).becomes(State.RUNNING)
    assert writes_seen(berth, db, 1) == 3

    berth.server.step(DeleteAsked(db.key, volumes=True))
    berth.settle()
    assert (first.exists, second.exists, node.host.files(), berth.server.snapshots) == (False, False, set(), {})


def test_a_service_does_not_take_a_volume_that_only_has_the_name(berth, node):
    berth.apply(document("Volume", "db-0-data", size="1Gi"))
    assert [each.name for each in service(berth).becomes(State.RUNNING).status.volumes] == ["db-0-data-2"]


def test_a_volume_grows_and_never_shrinks(berth, node):
    def sized(size):
        return service(berth, {"volumes": [{"path": "/data", "size": size}]})

    sized("1Gi").becomes(State.RUNNING)
    sized("2Gi")
    berth.settle()
    assert [disk.size_bytes for disk in node.host.disks.values()] == [2 * 2**30]
    with pytest.raises(Invalid, match="has 2Gi already, and cannot shrink"):
        sized("1500Mi")
    with pytest.raises(Invalid, match="cannot shrink"):
        berth.apply(document("Volume", "db-0-data", size="1Gi"))


def at(path, **fields):
    return {"volumes": [{"path": path, "size": "1Gi"} | fields]}


@pytest.mark.parametrize("deleted", [False, True])
@pytest.mark.parametrize("changed", [at("/pgdata"), at("/data", name="pg")])
def test_a_new_key_does_not_leave_the_data_behind(berth, node, changed, deleted):
    db = service(berth).becomes(State.RUNNING)
    written = write(berth, db, 5)
    if deleted:
        berth.delete(db)

    with pytest.raises(Invalid, match=r'"db-0-data" would be left behind.*`name: data`.*To start empty'):
        service(berth, changed)
    service(berth, at("/pgdata", name="data"))
    berth.settle()

    assert writes_seen(berth, db.becomes(State.RUNNING)) == written + 2


@pytest.mark.parametrize("deleted", [False, True])
def test_a_service_can_start_empty_on_purpose(berth, node, deleted):
    db = service(berth).becomes(State.RUNNING)
    write(berth, db, 5)
    if deleted:
        berth.delete(db)
        berth.delete(berth.thing(Kind.VOLUME, "db-0-data"))
    else:
        service(berth, {})
    berth.settle()

    service(berth, at("/pgdata"))
    berth.settle()

    assert writes_seen(berth, db.becomes(State.RUNNING)) == 1


def test_a_renamed_stage_does_not_leave_its_data_behind(berth, node):
    def stream(stage):
        return berth.apply(document("Stream", "flow", stages=[{"name": stage, "task": program(OWN)}]))

    stream("count").becomes(State.RUNNING)

    with pytest.raises(Invalid, match='call the stage "count"'):
        stream("tally")


def test_the_volume_of_a_deleted_service_does_not_shrink(berth, node):
    berth.delete(service(berth).becomes(State.RUNNING))

    with pytest.raises(Invalid, match="has 1Gi already, and cannot shrink"):
        service(berth, at("/data", size="500Mi"))


@pytest.mark.parametrize(
    ("data", "name", "advice"),
    [(OWN, "db-0-data", 'raise its `size` in Service "db"'), (WRITES, "v", "a larger `size`")],
)
def test_a_volume_that_is_nearly_full_says_so_and_so_does_its_workload(berth, node, data, name, advice):
    def warnings(thing):
        cluster = berth.server.cluster
        lines = explain(cluster, view(cluster, thing.key), cluster.objects[thing.key]).lines
        return [line for line in lines if "nearly full" in line]

    volume(berth)
    db, its = service(berth, data).becomes(State.RUNNING), berth.thing(Kind.VOLUME, name)
    berth.wait(EVERY_S + 20)
    assert warnings(db) == warnings(its) == []

    [disk] = node.host.disks.values()
    real, disk.files = disk.files, disk.files._replace(writes=2**30 - 2**20)  # A simulated write takes one byte.
    berth.wait(EVERY_S)
    disk.files = real

    [warning] = warnings(db)
    assert "99% of 1Gi in use at its last copy" in warning
    assert advice in warning
    assert (its.status.reason, warnings(its)) == (Reason.NEARLY_FULL, [warning])


@pytest.mark.parametrize("deleted", [False, True])
def test_deleting_a_service_with_its_volumes_names_them_even_if_it_is_gone(berth, node, deleted):
    db = service(berth, replicas=2).becomes(State.RUNNING)
    service(berth, {"volumes": [{"path": "/d", "volume": "db-1-data", "readOnly": True}]}, name="reader")
    if deleted:
        berth.delete(db)
    event = DeleteAsked(db.key, volumes=True)

    told = apply.losses(berth.server.cluster, event)
    berth.server.step(event)
    berth.settle()

    assert told == [
        'Volume "db-0-data" is deleted, with its files.',
        'Volume "db-1-data" is kept, as Service "reader" uses it.',
    ]
    assert [berth.thing(Kind.VOLUME, f"db-{index}-data").exists for index in (0, 1)] == [False, True]


def test_work_goes_where_its_volumes_can_be_made_and_have_room(berth):
    berth.add_node("rootless", no_volumes="it is not root.")
    db = service(berth)
    assert "cannot make volumes (it is not root)" in db.status.message

    small = berth.add_node("small")
    service(berth, replicas=0)
    small.disks = [Disk(path="/data", device=1, size_bytes=2**33, free_bytes=3 * 2**29)]
    berth.settle()
    berth.wait(LEASE_S)
    service(berth, replicas=3)
    berth.until(lambda: db.status.ready == 1)
    assert "Its volumes need 1Gi of a node's disk, and the most that one can spare is 512Mi" in db.status.message

    small.disks = [replace(small.disks[0], free_bytes=2**32)]
    assert db.becomes(State.RUNNING).nodes == ["small"] * 3


def test_a_named_volume_has_one_writer_after_another(berth, nodes):
    shared = volume(berth)
    first, second = job(berth, WRITES, "exit 0 5", "first"), job(berth, WRITES, "exit 0 5", "second")
    first.becomes(State.RUNNING)

    assert second.status.reason is Reason.WAITING_FOR_VOLUME
    assert 'that is Job "first"' in second.status.message
    assert shared.status.writer == "job/first"
    assert writes_seen(berth, second.becomes(State.RUNNING)) == 2


def test_readers_spread_over_nodes_and_follow_what_is_written(berth, nodes):
    volume(berth)
    job(berth, WRITES).becomes(State.SUCCEEDED)
    berth.settle()
    readers = [service(berth, READS, name=f"r{node.name}", node=node.name).becomes(State.RUNNING) for node in nodes]
    assert [writes_seen(berth, each) for each in readers] == [1, 1]

    update = job(berth, WRITES, "exit 0 3", "update").becomes(State.RUNNING)
    [far] = [each for each in readers if each.nodes != update.nodes]
    assert far.status.reason is Reason.VOLUME_CHANGED
    update.becomes(State.SUCCEEDED)
    berth.settle()

    assert [(writes_seen(berth, each), each.status.reason) for each in readers] == [(2, None)] * 2


def test_a_reader_joins_the_writer(berth, nodes):
    volume(berth)
    db = service(berth, WRITES).becomes(State.RUNNING)
    assert service(berth, READS, name="web", replicas=2).becomes(State.RUNNING).nodes == db.nodes * 2


def test_no_writer_starts_while_files_are_copied_in(berth, node):
    shared = volume(berth)
    berth.server.step(LendAsked(shared.key, loan="cp"))
    waiting = job(berth, WRITES)
    berth.wait(EVERY_S + 5)
    assert waiting.status.reason is Reason.WAITING_FOR_VOLUME
    assert shared.status.unsaved_since

    berth.server.step(ReturnAsked(shared.key, loan="cp", written=False))
    waiting.becomes(State.SUCCEEDED)


def test_a_replica_that_its_node_restarted_unseen_has_stopped_before_the_next_starts(berth, nodes):
    db = service(berth).becomes(State.RUNNING)
    home, old = node_of(berth, db), db.attempt
    home.host.fail_next(Stop, reason=None)
    home.host.kill(old)
    berth.world.run(5, lambda: old not in berth.server.cluster.attempts)
    home.cut_off = True
    berth.until(lambda: home.host.starts.count(old) == 2 and home.host.processes[old].alive)

    home.cut_off = False
    berth.until(lambda: db.state is State.RUNNING and db.attempt != old)


def test_that_story_fails_without_the_nodes_own_lock(monkeypatch):
    monkeypatch.setattr(TaskTable, "_is_locked_out", lambda self, task: False)
    (berth := Berth()).add_node("n1")
    with pytest.raises(AssertionError, match="two writers"):
        test_a_replica_that_its_node_restarted_unseen_has_stopped_before_the_next_starts(berth, None)


def test_writes_after_a_backup_outlive_its_restore(berth, nodes):
    db = service(berth).becomes(State.RUNNING)
    home = node_of(berth, db)
    service(berth, replicas=0)
    berth.settle()
    backup = back_up(berth)
    written = write(berth, service(berth).becomes(State.RUNNING), 5)

    restore(berth, backup)
    berth.wait(LEASE_S + 1)
    confirm(berth)
    berth.drain(home)

    assert writes_seen(berth, service(berth).becomes(State.RUNNING)) == written + 2


def test_a_node_that_is_out_of_reach_is_lost_as_soon_as_a_restore_is_confirmed(berth, nodes):
    db = service(berth).becomes(State.RUNNING)
    home = node_of(berth, db)
    [other] = [node for node in nodes if node is not home]
    web = berth.service(node=other.name).becomes(State.RUNNING)
    backup = back_up(berth)
    write(berth, db, 5)
    home.cut_off = True
    restore(berth, backup)
    berth.wait(3 * LEASE_S)

    confirm(berth)

    assert (db.state, db.status.ready, web.state) == (State.UNKNOWN, 0, State.RUNNING)
    assert "has not been heard from since the database was restored" in db.status.message
    [loss] = recover(berth, db.key)
    assert loss.endswith("(its node may have gone on writing after the backup).")


def test_a_restored_volume_whose_node_is_gone_is_as_the_backup_has_it(berth, nodes):
    db = service(berth).becomes(State.RUNNING)
    home = node_of(berth, db)
    service(berth, replicas=0)
    berth.settle()
    home.crash()
    home.cut_off = True

    restore(berth, back_up(berth))
    berth.wait(LEASE_S + 1)
    confirm(berth)

    assert writes_seen(berth, service(berth).becomes(State.RUNNING)) == 3


# Host folders.


def test_a_service_with_a_host_folder_stays_and_is_not_replaced_while_it_may_run(berth, nodes):
    db = service(berth, FOLDER).becomes(State.RUNNING)
    home = node_of(berth, db)
    berth.service("busy", replicas=3, node=home.name).becomes(State.RUNNING)
    service(berth, FOLDER, "serve v2")
    berth.settle()
    assert db.nodes == [home.name]

    home.cut_off = True
    berth.wait(100)
    assert db.status.reason is Reason.WAITING_FOR_VOLUME
    assert "`berth volume recover service/db`" in db.status.message

    assert "stays behind" in recover(berth, db.key)[0]
    assert node_of(berth, db.becomes(State.RUNNING)) is not home


@pytest.mark.parametrize("mount", [{"shared": True}, {"readOnly": True}])
def test_a_folder_that_is_shared_or_only_read_holds_nothing_back(berth, nodes, mount):
    db = service(berth, {"mounts": [FOLDER["mounts"][0] | mount]}).becomes(State.RUNNING)
    (home := node_of(berth, db)).cut_off = True
    berth.until(lambda: db.state is State.RUNNING and db.nodes != [home.name])


@pytest.mark.parametrize("running", [True, False])
def test_a_service_from_before_homes_were_recorded_stays_where_it_ran(berth, nodes, running):
    db = service(berth, FOLDER).becomes(State.RUNNING)
    home = node_of(berth, db)
    if not running:
        berth.drain(home)
    berth.server.cluster.workload(db.key).homes.clear()

    berth.drain(home)
    berth.wait(30)

    assert "which is cordoned" in db.status.message
    berth.uncordon(home)
    assert db.becomes(State.RUNNING).nodes == [home.name]


def test_a_copy_that_a_backup_is_to_read_outlasts_its_successors_until_the_backup_ends(berth, nodes):
    db, server = service(berth).becomes(State.RUNNING), berth.server

    def next_copy():
        write(berth, db)
        berth.world.run(2 * EVERY_S)
        return server.cluster.objects[Key.of(Kind.VOLUME, "db-0-data")].state.copy_id

    first = next_copy()
    server.step(KeepCopiesAsked(backup="b", before=berth.world.new_id()))
    second, third = next_copy(), next_copy()
    assert [each in server.snapshots for each in (first, second, third)] == [True, False, True]

    server.step(KeepCopiesAsked(backup="b", before=None))
    berth.world.run(5)
    assert first not in server.snapshots
    assert not any(node.tombstones for node in server.cluster.nodes.values())
