"""A copy has its tree as it was at one instant, and stores only what its base lacks."""

import os
import random
import shutil
import stat
import subprocess
import tracemalloc
from contextlib import suppress

import pytest

from berth.snapshots.chunks import packs
from berth.snapshots.chunks.writer import MAX_SMALL_PACKS
from berth.snapshots.local import Damaged
from berth.snapshots.trees import copying, index, reading, restoring, scanning, walking
from berth.snapshots.trees.index import BLOCK_BYTES, SEGMENT_BYTES, Entry, Segment
from berth.snapshots.trees.walking import Restless
from tests.unit.snapshots.trees.stores import Store, Writers, overwrite, picture

MIB = 1 << 20
NAMES = ["a", "a.b", "a b", "b", "-", "\n", '["s"', "é", os.fsdecode(b"\xff\xfe"), "...", "x" * 255]
SIZES = [0, 1, 100, BLOCK_BYTES, BLOCK_BYTES + 1, 5 * BLOCK_BYTES, SEGMENT_BYTES, SEGMENT_BYTES + BLOCK_BYTES + 7]


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "tree").mkdir()
    return tmp_path / "tree"


@pytest.fixture
def small_packs(monkeypatch):
    monkeypatch.setattr(packs, "PACK_BYTES", 16 * BLOCK_BYTES)
    monkeypatch.setattr(reading, "WINDOW_BYTES", 8 * BLOCK_BYTES)


def change(root, rng):
    """One change of any sort, or none if the names that it picks do not suit it."""
    paths = sorted(root.rglob("*"))
    real = [path for path in paths if not path.is_symlink()]
    new = rng.choice([root, *(path for path in real if path.is_dir())]) / rng.choice(NAMES)
    old = rng.choice(paths or [new])
    file = rng.choice([path for path in real if path.is_file()] or [root / "first"])

    def create():
        with new.open("xb") as created:
            created.write(rng.randbytes(rng.choice(SIZES)))

    def write_in_disguise():
        before = file.stat()
        overwrite(file, rng.randrange(before.st_size + 1), b"!" * min(1, before.st_size))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    with suppress(OSError):
        rng.choice(
            [
                *[create, new.mkdir] * 3,
                write_in_disguise,
                lambda: overwrite(file, rng.choice(SIZES), rng.randbytes(rng.choice(SIZES[:6]))),
                lambda: overwrite(file, rng.choice(SIZES), bytes(rng.choice(SIZES))),
                lambda: os.truncate(file, rng.choice(SIZES) * rng.choice([1, 3])),
                lambda: new.symlink_to(rng.choice(["nowhere", "/no/where", "../nowhere"])),
                lambda: os.link(old, new, follow_symlinks=False),
                lambda: os.mknod(new, rng.choice([stat.S_IFIFO, stat.S_IFSOCK]) | 0o664),
                lambda: old.rename(new),
                lambda: shutil.rmtree(old) if old.is_dir() else old.unlink(),
                lambda: rng.choice([root, *real]).chmod(rng.choice([0o700, 0o755, 0o4755, 0o1777])),
                lambda: os.chown(old, rng.randrange(3), rng.randrange(3), follow_symlinks=False),
                lambda: os.setxattr(rng.choice([root, file]), f"user.{rng.randrange(2)}", rng.randbytes(9)),
                lambda: os.utime(old, ns=(0, rng.randrange(-(10**18), 10**18)), follow_symlinks=False),
            ]
        )()


@pytest.mark.parametrize("seed", range(6))
def test_every_copy_in_a_chain_restores_as_its_tree_was(store, root, small_packs, seed):
    rng, base, owner = random.Random(seed), None, "o"
    for number in range(10):
        for _ in range(rng.choice([1, 3, 30])):
            change(root, rng)
        if store.copy(name := f"{owner}-{number}", root, base):
            if base:
                store.directory.remove(base)
            base = name
        restored = store.restore(base)
        assert picture(restored) == picture(root)
        if rng.random() < 0.3:  # It moves, or is forked.
            root, owner = restored, rng.choice([owner, f"o{number}"])
    store.directory.remove(base)
    assert not [*store.directory.path.rglob("pack-*"), *store.packed.partial_ids()]


@pytest.mark.parametrize("seed", range(16))
def test_a_tree_that_changes_meanwhile_is_copied_as_it_was_at_one_instant(store, root, small_packs, seed, monkeypatch):
    monkeypatch.setattr(copying, "FEW_NAMES", 1000 * (seed % 3 == 0))
    rng = random.Random(seed)
    for _ in range(40):
        change(root, rng)
    store.copy("o-1", root)
    change(root, rng)
    writers, instants = Writers(), [picture(root)]

    def meanwhile(_bytes):
        if not writers.is_paused and len(instants) < 3 * seed and rng.random() < 0.3:
            change(root, rng)
            instants.append(picture(root))

    made = store.copy("o-2", root, "o-1", writers=writers, advanced=meanwhile)

    assert picture(store.restore("o-2" if made else "o-1")) in instants
    made = store.copy("o-3", root, "o-2" if made else "o-1") or made
    assert picture(store.restore(made.id if made else "o-1")) == picture(root)


def test_a_tree_at_rest_is_copied_without_a_pause_and_then_not_read_again(store, root):
    (root / "a").write_text("one")
    writers, read = Writers(), []

    assert store.copy("o-1", root, writers=writers, notes={"seal": "x"})
    assert store.copy("o-2", root, "o-1", writers=writers, notes={"seal": "x"}, advanced=read.append) is None

    assert (writers.pauses, sum(read), store.directory.ids()) == (0, 0, {"o-1"})


def test_new_notes_alone_make_a_new_copy(store, root):
    store.copy("o-1", root, notes={"seal": "x"})
    store.copy("o-2", root, "o-1", notes={"seal": "y"})
    store.restore("o-2")
    assert store.notes == {"seal": "y"}


def test_the_pause_reads_only_what_has_changed_again(store, root):
    (root / "still").write_bytes(os.urandom(2 * MIB))
    writers, read_in_pause = Writers(), []

    def meanwhile(count):
        read_in_pause.append(count) if writers.is_paused else (root / "busy").write_bytes(os.urandom(10))

    store.copy("o-1", root, writers=writers, advanced=meanwhile)

    assert (writers.pauses, sum(read_in_pause)) == (1, 10)


def test_nobody_is_paused_for_a_scan_that_cannot_end_in_time(store, root):
    (root / "busy").write_bytes(os.urandom(10))
    (writers := Writers()).max_pause_s = 0

    with pytest.raises(Restless, match="cannot be read within 0 s"):
        store.copy("o-1", root, writers=writers, advanced=lambda _: overwrite(root / "busy", 0, os.urandom(3)))

    assert writers.pauses == 0


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_pause_in_a_large_tree_looks_only_where_it_was_busy_unless_that_is_not_enough(
    store, root, monkeypatch, elsewhere
):
    monkeypatch.setattr(copying, "FEW_NAMES", 10)
    for path in ("busy/db", *(f"still/deep/{number}" for number in range(20))):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text("old")
    store.copy("o-1", root)
    writers, in_pause, instants = Writers(), [], []

    def meanwhile(count):
        in_pause.append(count) if writers.is_paused else overwrite(root / "busy/db", 0, os.urandom(3))

    def at_pause():
        if elsewhere and not instants:
            overwrite(root / "still/deep/7", 0, b"new")
        instants.append(picture(root))

    writers.at_pause = at_pause
    store.copy("o-2", root, "o-1", writers=writers, advanced=meanwhile)

    assert picture(store.restore("o-2")) == instants[-1]
    assert (writers.pauses, len(in_pause) > 10) == (1 + elsewhere, elsewhere)


def test_a_write_in_the_same_tick_as_the_copy_is_in_the_next(store, root, monkeypatch):
    """The clock that stamps files stands still here."""
    (root / "a").write_text("one")
    stamp = (root / "a").stat().st_ctime_ns
    monkeypatch.setattr(scanning, "next_tick_ns", lambda: stamp)
    monkeypatch.setattr(Entry, "has_stamp_of", lambda entry, _: entry.ctime_ns is not None)
    store.copy("o-1", root)

    overwrite(root / "a", 0, b"two")
    store.copy("o-2", root, "o-1")

    assert (store.restore("o-2") / "a").read_text() == "two"


def test_a_few_pages_of_a_large_file_cost_a_few_blocks_and_so_does_renaming_it(store, root):
    (root / "db").write_bytes(os.urandom(24 * MIB))
    store.copy("o-1", root)
    for page in (3, 2000, 6000):
        overwrite(root / "db", page * 4096, os.urandom(4096))
    store.copy("o-2", root, "o-1")
    (root / "db").rename(root / "renamed")
    store.copy("o-3", root, "o-2")

    assert store.added_bytes("o-2", "o-1") < 5 * BLOCK_BYTES
    assert store.added_bytes("o-3", "o-2") < 2 * BLOCK_BYTES
    assert picture(store.restore("o-3")) == picture(root)


def test_memory_does_not_grow_with_a_file(store, root, small_packs):
    def peak_bytes(name, size_bytes):
        (root / "db").write_bytes(os.urandom(size_bytes))
        tracemalloc.start()
        try:
            store.copy(name, root)
            store.restore(name)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes("b-1", 32 * MIB) < peak_bytes("a-1", 4 * MIB) + MIB


def test_holes_are_neither_read_nor_filled(store, root):
    (root / "sparse").touch()
    overwrite(root / "sparse", 2**39, b"middle")
    os.truncate(root / "sparse", 2**40)
    read = []

    store.copy("o-1", root, advanced=read.append)

    restored = store.restore("o-1") / "sparse"
    assert sum(read) == SEGMENT_BYTES
    assert (restored.stat().st_size, restored.stat().st_blocks * 512 <= 2 * BLOCK_BYTES) == (2**40, True)
    with restored.open("rb") as file:
        assert os.pread(file.fileno(), 8, 2**39 - 1) == b"\0middle\0"


def test_packs_and_dead_blocks_do_not_pile_up(store, root, small_packs):
    rng = random.Random(1)
    (root / "db").write_bytes(rng.randbytes(MIB))
    store.copy("o-0", root)
    added_bytes = 0
    for number in range(1, 100):
        overwrite(root / "db", rng.randrange(MIB - 8), rng.randbytes(8))
        (root / f"note-{number}").write_bytes(rng.randbytes(50))
        store.copy(f"o-{number}", root, f"o-{number - 1}")
        added_bytes += store.added_bytes(f"o-{number}", f"o-{number - 1}")
        store.directory.remove(f"o-{number - 1}")
        assert len(files := store.files(f"o-{number}")) <= 4 * MIB / packs.PACK_BYTES + 2 * MAX_SMALL_PACKS
        assert sum(files.values()) < 3 * MIB

    assert added_bytes < 100 * 6 * BLOCK_BYTES
    assert picture(store.restore("o-99")) == picture(root)


def test_forks_share_their_origins_packs_but_not_what_it_had_overwritten(store, root, small_packs):
    (root / "db").write_bytes((secret := os.urandom(BLOCK_BYTES)) + os.urandom(2 * MIB))
    store.copy("o-1", root)
    overwrite(root / "db", 0, os.urandom(BLOCK_BYTES))
    store.copy("o-2", root, "o-1")
    assert secret in store.chunks("o-2")

    for fork in ("f-1", "g-1"):
        overwrite((own := store.restore("o-2")) / "db", MIB, fork.encode())
        store.copy(fork, own, "o-2")
        assert picture(store.restore(fork)) == picture(own)
        assert secret not in store.chunks(fork)

    assert store.added_bytes("f-1", "o-2") < packs.PACK_BYTES + 2 * BLOCK_BYTES
    assert store.added_bytes("g-1", "f-1") < 2 * BLOCK_BYTES


def data_packs(store, name):
    of_index = packs.read_layout(store.packed.folder(name) / packs.LAYOUT).packs
    return [each for each in store.files(name) if packs.is_pack(each) and each not in of_index]


def test_a_copy_needs_only_its_bases_index_if_the_rest_is_stored_elsewhere(store, root, small_packs):
    (root / "db").write_bytes(os.urandom(MIB))
    store.copy("o-1", root)
    lost, *stored = data_packs(store, "o-1")
    for name in (lost, *stored):
        (store.packed.folder("o-1") / name).unlink()
    (root / "new").write_text("new")

    store.copy("o-2", root, "o-1", stored=stored)

    assert store.packed.elsewhere("o-2") == set(stored)
    for name in stored:
        (store.packed.folder("o-2") / name).hardlink_to(store.packed.path / ".packs" / name)
    assert picture(store.restore("o-2")) == picture(root)


@pytest.mark.parametrize("part", ["data", "index", "layout"])
def test_damage_to_a_base_is_found_and_not_passed_on(store, root, part):
    (root / "db").write_bytes(os.urandom(1000))
    store.copy("o-1", root)
    [data], folder = data_packs(store, "o-1"), store.packed.folder("o-1")
    path = folder / {"data": data, "index": packs.read_layout(folder / "layout").packs[0], "layout": "layout"}[part]
    overwrite(path, path.stat().st_size - 20, b"rot")

    with pytest.raises(Damaged):
        store.restore("o-1")
    store.copy("o-2", root, "o-1")

    assert picture(store.restore("o-2")) == picture(root)


def test_no_link_is_followed_even_if_it_takes_a_names_place_meanwhile(store, root, tmp_path, monkeypatch):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("the host's secret")
    (root / "file").write_text("own")
    (root / "folder").mkdir()
    (root / "link").symlink_to(outside)
    swaps, real_stat = {b"file": outside / "file", b"folder": outside}, os.stat

    def stat_and_swap(name, **options):
        status = real_stat(name, **options)
        if target := swaps.pop(name, None):
            (path := root / name.decode()).rename(tmp_path / f"old-{name.decode()}")
            path.symlink_to(target)
        return status

    with monkeypatch.context() as patch:
        patch.setattr(walking.os, "stat", stat_and_swap)
        store.copy("o-1", root)

    assert b"secret" not in store.chunks("o-1")
    assert [path.is_symlink() for path in store.restore("o-1").iterdir()] == [True] * 3


def test_depth_costs_neither_descriptors_nor_stack(store, root, tmp_path):
    def bottom(top, depth, make):
        folder = os.open(top, os.O_RDONLY)
        for _ in range(depth):
            make(folder)
            folder, outer = os.open("deeper", os.O_RDONLY, dir_fd=folder), folder
            os.close(outer)
        return folder

    (root / "z").write_text("linked")
    try:
        os.link(root / "z", "a", dst_dir_fd=(deep := bottom(root, 1500, lambda at: os.mkdir("deeper", dir_fd=at))))
        os.close(deep)
        open_at_once, descriptors = [], b"/proc/self/fd"
        store.copy("o-1", root, advanced=lambda _: open_at_once.append(len(walking.names_in(descriptors))))
        restored = store.restore("o-1")

        assert max(open_at_once) - min(open_at_once) < walking.MAX_OPEN_FOLDERS + 10
        deep = bottom(restored, 1500, bool)
        assert os.stat("a", dir_fd=deep).st_ino == (restored / "z").stat().st_ino
        os.close(deep)
    finally:
        subprocess.run(["rm", "-rf", *tmp_path.iterdir()], check=True)


def entry(depth, name, mode, size_bytes=0, target=b""):
    return Entry(depth, name, mode | 0o700, 0, 0, 0, size_bytes, 1, None, False, target)


@pytest.mark.parametrize(
    "records",
    [
        [entry(1, b"..", stat.S_IFDIR)],
        [entry(1, b"../out", stat.S_IFREG)],
        [entry(1, b"link", stat.S_IFLNK, target=b".."), entry(2, b"out", stat.S_IFREG)],
        [entry(0, b"", stat.S_IFDIR)],
        [entry(1, b"device", stat.S_IFBLK)],
        [entry(1, b"short", stat.S_IFREG, 1), Segment(0, b"", b"", [(index.HOLE, 0, 2**40)])],
    ],
)
def test_an_index_that_is_no_tree_is_refused(root, records):
    head = index.Head(format=index.FORMAT, namespace="shop", packs={}, notes={})
    stream = reading.with_data(reading.checked([entry(0, b"", stat.S_IFDIR), *records]), head, bytes)
    with pytest.raises(Damaged):
        restoring.write(stream, root)
    assert list(root.parent.iterdir()) == [root]
