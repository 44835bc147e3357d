import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.model.attempts import RestoreNeeds
from berth.model.runtimes import RuntimeName
from berth.snapshots import local
from berth.snapshots.local import MANIFEST, Damaged, SnapshotFolder

NEEDS = RestoreNeeds(runtime=RuntimeName.GVISOR, runtime_version="1")


@pytest.fixture
def snapshots(tmp_path):
    return SnapshotFolder(tmp_path / "snapshots")


def written(snapshots, name, content=b"memory"):
    (snapshots.begin(name) / "pages").write_bytes(content)
    return snapshots.commit(name, NEEDS)


def test_a_snapshot_is_invisible_until_committed(snapshots):
    (snapshots.begin("a") / "pages").write_bytes(b"memory")
    assert (snapshots.find("a"), list(snapshots.ids())) == (None, [])
    snapshot = snapshots.commit("a", NEEDS)
    assert (snapshot.size_bytes, snapshot.needs) == (6, NEEDS)
    assert (snapshots.find("a"), list(snapshots.ids())) == (snapshot, ["a"])


def test_a_folder_that_does_not_exist_yet_is_empty(snapshots):
    snapshots.clear_partial()
    snapshots.remove("a")
    assert (snapshots.find("a"), list(snapshots.ids())) == (None, [])


def test_remove_takes_whole_and_partial_snapshots_and_can_be_repeated(snapshots):
    written(snapshots, "whole")
    snapshots.begin("half")
    for name in ("whole", "half", "whole"):
        snapshots.remove(name)
    assert [path.name for path in snapshots.path.rglob("*")] == [".partial"]


def test_clearing_up_spares_whole_snapshots(snapshots):
    whole = written(snapshots, "whole")
    half = snapshots.begin("half")
    snapshots.clear_partial()
    assert (half.exists(), snapshots.find("whole")) == (False, whole)
    snapshots.remove("whole")
    assert list(snapshots.ids()) == []


@pytest.mark.parametrize("name", ["", ".", "..", "../a", "a/b", ".partial"])
def test_an_id_cannot_name_another_folder(snapshots, name):
    with pytest.raises(ValueError, match="not a snapshot id"):
        snapshots.remove(name)


@pytest.mark.parametrize("manifest", [b"", b"{", b"[]", b"\xff\xfe"])
def test_a_snapshot_with_a_spoilt_manifest_is_not_found_but_can_be_collected(snapshots, manifest):
    written(snapshots, "a")
    (snapshots.folder("a") / MANIFEST).write_bytes(manifest)
    assert (snapshots.find("a"), list(snapshots.ids())) == (None, ["a"])


def test_a_later_format_is_refused_by_name(snapshots):
    written(snapshots, "a")
    manifest = snapshots.folder("a") / MANIFEST
    manifest.write_text(manifest.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(Damaged, match="format 2"):
        snapshots.check_sizes("a")


def test_a_snapshot_under_anothers_name_is_refused(snapshots):
    written(snapshots, "a")
    shutil.copytree(snapshots.folder("a"), snapshots.folder("b"))
    with pytest.raises(Damaged, match="another snapshot, a"):
        snapshots.check_sizes("b")


@settings(derandomize=True, max_examples=25, deadline=None)
@given(content=st.binary(min_size=1, max_size=200), data=st.data())
def test_any_flipped_bit_is_caught(tmp_path_factory, content, data):
    snapshots = SnapshotFolder(tmp_path_factory.mktemp("snapshots"))
    written(snapshots, "a", content)
    snapshots.check_contents("a")
    spoilt = bytearray(content)
    spoilt[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    (snapshots.folder("a") / "pages").write_bytes(spoilt)
    with pytest.raises(Damaged, match="checksum"):
        snapshots.check_contents("a")


def test_all_who_race_to_name_a_folder_agree(snapshots, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        (name,) = set(pool.map(lambda _: SnapshotFolder(snapshots.path).identity(), range(8)))
    assert name == snapshots.identity() != SnapshotFolder(tmp_path / "other").identity()
    assert list(snapshots.ids()) == []


def test_a_writer_that_was_paused_spares_the_copy_that_another_made_meanwhile(snapshots, monkeypatch):
    partial, sync = snapshots.begin("a"), local.sync
    (partial / "pages").write_bytes(b"memory")

    def overtaken(path):
        sync(path)
        if path == partial:
            monkeypatch.undo()
            written(SnapshotFolder(snapshots.path), "a")

    monkeypatch.setattr(local, "sync", overtaken)
    with pytest.raises(FileNotFoundError):
        snapshots.commit("a", NEEDS)

    snapshots.check_contents("a")
