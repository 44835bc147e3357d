"""Users' files go into and out of volumes with nothing awake, and backups bring them back."""

import io
import os
import shutil
import tarfile

import pytest

from berth.agent.volumes import support
from berth.model.errors import Conflict, Forbidden, Invalid, NotFound
from tests.e2e.harness import manifests
from tests.e2e.harness.cluster import SHORT_NODE_TIMEOUT
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.skipif(bool(support.obstacle()), reason="this host cannot mount disks")

MOUNTED = [{"path": "data", "volume": "data"}]


def volume(name="data", size="16Mi"):
    return manifests.document("Volume", name, {"size": size})


def writer(script):
    task = {"runtime": "process", "command": ["sh", "-c", f"{script}; sleep 600"], "volumes": MOUNTED}
    return manifests.document("Service", "writer", {"task": task | {"ready": {"exec": ["true"]}, "stopGrace": "0s"}})


def contents(root):
    return {
        str(path.relative_to(root)): path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in root.rglob("*")
    }


def archive_of(*entries):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, target in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE if target else tarfile.REGTYPE, target
            archive.addfile(entry)
    return data.getvalue()


def read_if_there(files, path):
    try:
        return files.read_text(path)
    except NotFound:
        return None


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project/src/empty").mkdir(parents=True)
    (tmp_path / "project/src/large").write_bytes(os.urandom(1_300_000))
    (tmp_path / "project" / os.fsdecode(b"odd \xff name")).write_text("odd")
    (tmp_path / "project/link").symlink_to("src/large")
    return tmp_path / "project"


def test_files_go_in_and_come_out_of_the_copy_and_of_the_disk(berth, project, tmp_path):
    berth.apply(volume())
    files = berth.client.volume("data")
    assert files.list_files("/") == []

    berth.cli("volume", "cp", project, "data:")
    eventually(lambda: files.source()["node"] is None)
    assert "link -> src/large" in berth.cli("volume", "ls", "data", "project").stdout
    berth.cli("volume", "cp", "data:project", tmp_path / "from-copy")

    berth.apply(writer("cat data/project/odd* >data/seen"))
    eventually(lambda: read_if_there(files, "seen") == "odd")
    assert files.source()["node"] == "n1"
    assert files.download("project", tmp_path / "from-disk") == []
    assert contents(tmp_path / "from-copy") == contents(tmp_path / "from-disk") == contents(project)
    with pytest.raises(Conflict, match="one writer at a time"):
        files.upload(project, "again")
    berth.delete("service", "writer")

    eventually(lambda: files.source()["node"] is None)
    berth.cli("volume", "cp", "-", "data:seen", stdin="piped")
    assert files.read_text("seen") == "piped"
    with pytest.raises(Conflict, match="no room"):
        files.write_file("seen", os.urandom(20 << 20))
    assert (files.read_text("seen"), [each.name for each in files.list_files(".")]) == ("piped", ["project", "seen"])


def test_nothing_outside_a_volume_is_reached_and_tokens_apply(berth, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("the host's")
    berth.apply(volume())
    files, route = berth.client.volume("data"), "/v1/volumes/data/volume/archive?path=/"

    for entries, status in (([("out", str(outside)), ("out/planted", "")], 409), ([("../planted", "")], 400)):
        assert berth.api("PUT", route, archive_of(*entries)).status == status
    berth.apply(writer("true"))
    berth.wait("service", "writer", "Running")
    for _place in ("disk", "copy"):
        for path, error in (("out/secret", Conflict), ("out", Conflict), ("../ballast", Invalid), ("no", NotFound)):
            with pytest.raises(error):
                files.read_file(path)
        if files.source()["node"]:
            berth.delete("service", "writer")
            eventually(lambda: files.source()["node"] is None)
    assert contents(outside) == {"secret": b"the host's"}

    for token in (berth.token("viewer"), berth.token("editor", "other")):
        with pytest.raises(Forbidden):
            berth.client_with(token).volume("data", namespace="default").list_files("/")
    berth.apply(manifests.job("once", "echo out >data/result", volumes=[{"path": "data", "size": "8Mi"}]))
    berth.wait("job", "once", "Succeeded")
    own = berth.client_with(berth.token("editor", "default")).volume("job/once")
    assert own.read_text("result") == "out\n"
    with pytest.raises(Forbidden, match="--allow process"):
        own.write_file("result", "in")

    named = berth.client_with(berth.token("editor", "default")).volume("data")
    named.write_file("script", "while nothing on the host runs it")
    berth.apply(writer("true"))
    with pytest.raises(Forbidden, match=r'Service "writer".* is not in a sandbox'):
        named.write_file("script", "but not now")


@pytest.mark.slow
def test_a_lost_nodes_volume_is_read_from_its_copy_and_comes_back_from_a_backup(cluster, tmp_path):
    server, old = cluster.server(node_timeout=SHORT_NODE_TIMEOUT), cluster.agent("old")
    fresh, behind, files = tmp_path / "fresh.backup", tmp_path / "behind.backup", cluster.client.volume("data")
    cluster.apply(volume(), volume("idle"), writer("echo row >>data/rows"))
    cluster.client.volume("idle").write_file("note", "kept")
    eventually(lambda: read_if_there(files, "rows"))
    cluster.wait("service", "writer", "Running")

    said = cluster.cli("backup", fresh).stdout
    assert ("2 volumes" in said, "Not in" in said) == (True, False)
    old.kill()
    eventually(lambda: files.source()["stale"])
    with pytest.raises(Conflict, match="Its last copy is of"):
        files.read_text("rows")
    shown = cluster.cli("volume", "cp", "data:rows", "-")
    assert (shown.stdout, "This is from that copy, which is" in shown.stderr) == ("row\n", True)
    assert 'Volume "data" in "default" is as of' in cluster.cli("backup", behind).stdout

    old.scrub()
    old.retired = True
    server.kill()
    for machine in (old, server):
        shutil.rmtree(machine.folder)
    cluster.cli("restore", fresh)
    server.start()
    cluster.cli("restore", "--confirm", "--yes")
    cluster.agent("new")
    cluster.cli("delete", "node", "old", "--force")

    eventually(lambda: cluster.client.volume("data", allow_stale=True).read_text("rows") == "row\nrow\n")
    assert cluster.client.volume("idle").read_text("note") == "kept"


@pytest.mark.slow
def test_check_finds_a_disk_that_has_gone_and_one_that_belongs_to_nothing(berth):
    berth.apply(volume(), writer("true"))
    berth.wait("service", "writer", "Running")
    [name] = (berth.node.node_folder / "volumes/names").iterdir()

    stray = name.rename(name.with_name("stray"))
    problems = {(each["promise"], each["message"].partition(",")[0]) for each in berth.client.check()}
    stray.rename(name)

    assert problems == {
        ("leaked", "The disk stray belongs to nothing."),
        ("stale", f"Its disk {name.name} is on record"),
    }


@pytest.mark.shares_berth
def test_files_and_folders_are_removed_and_no_link_is_followed(berth, tmp_path):
    berth.apply(volume())
    (tmp_path / "top/full/deep").mkdir(parents=True)
    for name in ("file", "kept", "full/deep/file"):
        (tmp_path / "top" / name).touch()
    (tmp_path / "top/full/link").symlink_to("../kept")
    (tmp_path / "top/way").symlink_to("full")
    (files := berth.client.volume("data")).upload(tmp_path / "top", ".")

    for path, error in {"full": Conflict, "way/deep": Conflict, "missing": NotFound, ".": Invalid}.items():
        with pytest.raises(error):
            files.remove(path)
    files.remove("file"), files.remove("way", recursive=True)
    berth.cli("volume", "rm", "-r", "data:full")

    assert [each.name for each in files.list_files(".")] == ["kept"]


@pytest.mark.gvisor
@pytest.mark.slow
def test_a_sleeping_sandbox_is_read_as_it_sleeps_and_loses_only_its_commands_to_what_is_copied_in(berth):
    box, files = berth.client.actors.create("box"), berth.client.volume("actor/box")
    box.write_file("/app/a", "one")
    box.write_file("/tmp/in-layer", "kept")
    command = box.start(["sleep", "600"])
    box.suspend(durable=True)

    assert (files.read_text("app/a"), berth.status("actor", "box")["state"]) == ("one", "Suspended")
    for write in (lambda: files.write_file("app/a", "two"), lambda: files.make_folder("app/b")):
        with pytest.raises(Conflict, match="berth actor cp"):
            write()
    berth.cli("volume", "cp", "--discard-memory", "-", "actor/box:app/a", stdin="two")

    assert (box.read_text("/app/a"), box.read_text("/tmp/in-layer"), command.wait()) == ("two", "kept", 137)
