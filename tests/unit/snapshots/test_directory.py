"""Packing snapshots into chunks, and assembling them again."""

import errno
import os
import random
from pathlib import Path

import pytest

from berth.model.attempts import RestoreNeeds
from berth.model.runtimes import RuntimeName
from berth.snapshots.chunks import packs, writer
from berth.snapshots.chunks.cutting import PAGE_BYTES
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import Damaged


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return SnapshotDirectory(tmp_path / "snapshots")


def save(directory, name, files, *parents, namespace="shop"):
    draft = directory.images.begin(name)
    for file, data in files.items():
        (draft / file).write_bytes(data)
    directory.images.commit(name, RestoreNeeds(runtime=RuntimeName.GVISOR))
    directory.packed.begin(name)
    for parent in parents:
        directory.packed.inherit(name, parent, "actor")
    directory.pack(name, Owner(namespace, "actor"))
    directory.images.remove(name)


def load(directory, name):
    directory.assemble(name)
    directory.images.check_contents(name)
    files = {
        file: (directory.images.folder(name) / file).read_bytes() for file in directory.images.manifest(name).files
    }
    directory.images.remove(name)
    return files


def stored_bytes(directory):
    return sum(
        {each.stat().st_ino: each.stat().st_size for each in directory.path.rglob("*") if each.is_file()}.values()
    )


def edited(dice, data, unit):
    """With a few stretches of whole units overwritten, inserted, deleted, repeated or zeroed."""
    for _ in range(dice.randrange(6)):
        at, size = dice.randint(0, len(data) // unit) * unit, dice.choice([1, 1, 3, 70]) * max(unit, 700) // unit * unit
        new = dice.choice([dice.randbytes(size), bytes(size), b"", data[:unit] * 9, data[at : at + size] * 2])
        data = data[:at] + new + data[at + dice.choice([0, size]) :]
    return data


@pytest.mark.parametrize("seed", range(6))
def test_any_history_of_saves_reads_back_stays_compact_and_leaves_nothing(directory, monkeypatch, seed):
    monkeypatch.setattr(packs, "PACK_BYTES", 256 * 1024)
    dice, kept = random.Random(seed), {}
    files = {"pages.img": dice.randbytes(dice.choice([0, 5, 400]) * PAGE_BYTES + dice.choice([0, 7])), "work.tar": b""}
    for name in map(str, range(25)):
        files = {file: edited(dice, data, PAGE_BYTES if file == "pages.img" else 1) for file, data in files.items()}
        save(directory, name, files, *list(kept)[-1:], *dice.sample(sorted(kept), min(1, len(kept))))
        kept[name] = files
        if len(kept) > 3:
            directory.remove(victim := dice.choice(sorted(kept)))
            del kept[victim]
        name = dice.choice(sorted(kept))
        assert load(directory, name) == kept[name]
        held = [packs.read_index(pack) for pack in directory.packed.folder(name).glob("pack-*")]
        size = sum(map(len, kept[name].values()))
        assert sum(sum(index.sizes) for index in held) <= 3 * size
        assert len(held) <= writer.MAX_SMALL_PACKS + 2 + 4 * size / packs.PACK_BYTES
        assert directory.packed.unused_packs() == []
    for name in kept:
        directory.remove(name)
    assert stored_bytes(directory) == 0


@pytest.mark.parametrize(
    ("file", "change", "most_bytes"),
    [
        ("pages.img", lambda data: data[:9000] + b"!" + data[9001:], PAGE_BYTES),
        ("pages.img", lambda data: b"!" * PAGE_BYTES + data, 0),
        ("pages.img", lambda data: data + bytes(64 << 20), 0),
        ("work.tar", lambda data: data[:9000] + b"!" + data[9000:], 64 * 1024),
    ],
    ids=["a byte of a page", "pages that moved", "zeros", "bytes that moved"],
)
def test_a_save_costs_about_what_has_changed(directory, file, change, most_bytes):
    save(directory, "first", {file: (data := random.Random(0).randbytes(4 << 20))})
    before = stored_bytes(directory)
    save(directory, "second", {file: change(data)}, "first")
    assert stored_bytes(directory) - before < most_bytes + 2000
    directory.remove("first")
    assert load(directory, "second") == {file: change(data)}


def test_no_chunk_is_taken_from_another_namespace(directory):
    save(directory, "ours", files := {"pages.img": random.Random(0).randbytes(1 << 16)})
    save(directory, "theirs", files, "ours", namespace="bank")
    assert stored_bytes(directory) > 2 << 16


def test_equal_packs_are_one_file_even_between_strangers(directory):
    for name in "ab":
        save(directory, name, {"pages.img": random.Random(0).randbytes(1 << 16)})
    assert stored_bytes(directory) < 2 << 16


@pytest.mark.parametrize("seed", range(30))
def test_damage_is_found_and_never_passed_on(directory, seed):
    dice = random.Random(seed)
    save(directory, "first", files := {"pages.img": dice.randbytes(5 * PAGE_BYTES) + bytes(PAGE_BYTES)})
    victim = dice.choice(sorted(path for path in directory.packed.folder("first").iterdir() if not path.suffix))
    data = bytearray(victim.read_bytes())
    data[dice.randrange(dice.choice([min(150, len(data)), len(data)]))] ^= 1 << dice.randrange(8)
    victim.write_bytes(data)

    assert not directory.is_sound_packed("first")
    try:
        assert load(directory, "first") == files  # Its index is not needed for that.
    except Damaged:
        assert [*directory.images.ids(), *directory.images.partial_ids()] == []
    save(directory, "second", files, "first")
    assert (load(directory, "second"), directory.is_sound_packed("second")) == (files, True)


def test_a_damaged_image_is_not_packed(directory):
    (directory.images.begin("s") / "pages.img").write_bytes(b"memory")
    directory.images.commit("s", RestoreNeeds(runtime=RuntimeName.GVISOR))
    (directory.images.folder("s") / "pages.img").write_bytes(b"MEMORY")
    directory.packed.begin("s")
    with pytest.raises(Damaged, match=r"pages\.img does not match"):
        directory.pack("s", Owner("shop", "actor"))


def test_an_image_is_assembled_without_the_hosts_files_which_can_be_had_apart(directory, tmp_path):
    save(directory, "s", {"pages.img": b"memory", "copy-1": b"libc"})
    directory.assemble("s")
    directory.extract("s", {"copy-1": tmp_path / "libc"})
    assert sorted(path.name for path in directory.images.folder("s").iterdir()) == ["manifest.json", "pages.img"]
    assert (tmp_path / "libc").read_bytes() == b"libc"


@pytest.mark.parametrize("error", [errno.EPERM, errno.EMLINK])
def test_a_file_system_that_makes_no_more_links_costs_only_room(directory, monkeypatch, error):
    def refuse(*_):
        raise OSError(error, os.strerror(error))

    save(directory, "first", files := {"pages.img": random.Random(0).randbytes(1 << 16)})
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    save(directory, "second", files, "first")
    directory.remove("first")
    assert load(directory, "second") == files
    directory.remove("second")
    assert stored_bytes(directory) == 0
