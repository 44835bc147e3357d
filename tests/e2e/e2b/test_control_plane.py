"""E2B's newest Python client manages sandboxes. Berth's own SDK looks inside them."""

from datetime import timedelta

import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException, SandboxQuery, SandboxState, Volume

from tests.e2e.harness.e2b import E2b
from tests.e2e.harness.waiting import eventually

pytestmark = [pytest.mark.gvisor, pytest.mark.shares_berth]

SERVER = "cd /tmp && exec python3 -S -m http.server 3000"


def inside(berth, sandbox):
    return berth.client.actors.named(sandbox.sandbox_id)


def listed(limit=None, order=None, **query):
    pages, ids = Sandbox.list(SandboxQuery(**query), limit=limit, order=order), []
    while pages.has_next:
        ids.append([each.sandbox_id for each in pages.next_items()])
    return ids


def test_a_sandbox_is_paused_resumed_forked_and_kept_as_a_snapshot(berth, e2b):
    odd = {'a "b"': "ü %_&=\\"}
    asked = {"metadata": odd, "envs": {"TOKEN": "hidden"}, "network": {"allow_public_traffic": False}}
    asked |= {"lifecycle": {"on_timeout": "pause", "auto_resume": True}, "idempotency_key": "once"}
    first = Sandbox.create(**asked)
    assert Sandbox.create(**asked).sandbox_id == first.sandbox_id
    with pytest.raises(SandboxException, match="another request"):
        Sandbox.create(idempotency_key="once")
    assert "hidden" not in str(berth.client.get("actor", first.sandbox_id))
    inside(berth, first).write_file("/tmp/index.html", "served")
    inside(berth, first).start(["sh", "-c", SERVER])
    token = {"E2B-Traffic-Access-Token": first.traffic_access_token}
    assert (e2b.visit(first, 3000).status, e2b.visit(first, 3000, token).body) == (403, b"served")

    first.set_timeout(0)
    eventually(lambda: berth.status("actor", first.sandbox_id)["state"] == "Suspended")
    assert (e2b.visit(first, 3000).status, first.get_info().state) == (403, SandboxState.PAUSED)
    assert e2b.visit(first, 3000, token).body == b"served"
    info = first.get_info()
    assert (info.state, info.metadata, info.template_id) == (SandboxState.RUNNING, odd, "base")
    assert info.end_at - info.started_at > timedelta(seconds=300)

    snapshot = first.create_snapshot("ready")
    assert [each.names for each in first.list_snapshots().next_items()] == [["ready"]]
    assert (first.kill(), first.kill(), first.is_running()) == (True, False, False)
    second = Sandbox.create(snapshot.snapshot_id, metadata=odd, lifecycle={"paused_retention": 7200})
    assert (Sandbox.delete_snapshot("ready"), Sandbox.delete_snapshot("ready")) == (True, False)
    (third,) = second.fork()
    assert e2b.visit(third, 3000).body == b"served"

    assert (second.pause(mode="filesystem"), second.pause(), second.is_running()) == (True, False, False)
    assert e2b.visit(second, 3000).status == 502
    assert second.get_info().paused_expires_at == second.get_info().end_at + timedelta(hours=2)
    assert listed(limit=1, metadata=odd) == [[third.sandbox_id], [second.sandbox_id]]
    assert listed(order="asc", template="ready") == [[second.sandbox_id, third.sandbox_id]]
    assert listed(state=[SandboxState.RUNNING]) == [[third.sandbox_id]]
    assert listed(metadata={'a "b"': "ü"}) == [[]]
    second.connect()
    assert inside(berth, second).read_text("/tmp/index.html") == "served"
    assert [each.exit_code for each in inside(berth, second).commands()] == [137]

    third.set_timeout(0)
    with pytest.raises(SandboxNotFoundException):
        third.connect()


def test_a_volume_is_filled_mounted_by_one_sandbox_and_read_back(berth, e2b):
    volume = Volume.create("Data")
    volume.make_dir("/a/b", force=True, mode=0o750)
    written = volume.write_file("/a/b/in.txt", "in", mode=0o600)
    assert (written.size, written.mode, written.uid) == (2, 0o600, 1000)
    assert volume.update_metadata("/a/b/in.txt", gid=7, mode=0o6644).mode == 0o644

    sandbox = Sandbox.create(volume_mounts={"/mnt/data": volume}, memory_mb=512, cpu_count=1)
    info = sandbox.get_info()
    assert (info.memory_mb, info.cpu_count, info.volume_mounts) == (512, 1, [{"name": "Data", "path": "/mnt/data"}])
    volume.write_file("/late.txt", "late")
    inside(berth, sandbox).exec(["sh", "-c", "cd /mnt/data; cat a/b/in.txt late.txt >a/out.txt; ln -s /etc a/link"])
    assert volume.read_file("/a/out.txt") == "inlate"
    for refused in (lambda: Sandbox.create(volume_mounts={"/x": "data"}), lambda: Volume.destroy(volume.volume_id)):
        with pytest.raises(Exception, match="one sandbox at a time"):
            refused()

    sandbox.kill()
    volume.remove("/a/b")
    with pytest.raises(Exception, match="No link in a volume is followed"):
        volume.write_file("/a/link/escaped", "x")
    found = [(each.path, each.type.value) for each in Volume.connect(volume.volume_id).list("/", depth=2)]
    assert found == [("/a", "directory"), ("/late.txt", "file"), ("/a/link", "symlink"), ("/a/out.txt", "file")]
    assert [each.name for each in Volume.list()] == ["Data"]
    assert (Volume.destroy(volume.volume_id), Volume.destroy(volume.volume_id)) == (True, False)


@pytest.mark.slow
def test_a_create_says_at_once_that_no_node_has_gvisor(cluster, monkeypatch):
    cluster.up(env={"BERTH_RUNSC": "/nowhere/runsc"})
    E2b(cluster).point_clients_here(monkeypatch)

    with pytest.raises(SandboxException, match=r"No node can run a sandbox.*BERTH_RUNSC"):
        Sandbox.create()
