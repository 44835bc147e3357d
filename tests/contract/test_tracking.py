"""Copies of large files that never rest, which read again only the blocks that were written."""

import ctypes
import mmap
import os
import random
from contextlib import contextmanager

import pytest

from berth.agent.linux import block_writes
from berth.agent.linux.block_writes import BlockWrites
from berth.agent.volumes.tracking import Tracker
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.trees.copying import copying
from tests.contract.test_disks import MIB, agent
from tests.unit.snapshots.trees.stores import Store, picture

__all__ = ["agent"]

PAGE, PUNCH, ZERO, COLLAPSE, INSERT = 4096, 3, 0x10, 8, 0x20
libc = ctypes.CDLL(None)


class Writers:
    """Changes the files after each freeze, and now and then while they are read."""

    def __init__(self, disk, tracker, change):
        self._disk, self._tracker, self._change = disk, tracker, change
        self.is_paused, self.read_in_pause, self.instant = False, 0, None

    def flush(self):
        self._change()
        with self._disk.image.frozen():
            self._tracker.frozen()

    @contextmanager
    def paused(self):
        self._change()
        with self._disk.image.frozen():
            self._tracker.frozen()
            self.is_paused, self.instant = True, picture(self._disk.files)
            yield

    def advanced(self, count):
        if self.is_paused:
            self.read_in_pause += count
        elif not count:
            self._change()


@pytest.fixture
async def disk(agent):
    if agent.disks.store.why_not:
        pytest.skip(agent.disks.store.why_not)
    return await agent.start("a", size_mib=256, implied=True)


def copied(disk, tmp_path, change):
    """How much was read in the pause, once the copy has been found to be of that instant."""
    try:
        writes = BlockWrites(disk.root.stat().st_dev)
    except OSError as error:
        pytest.skip(f"this kernel shows no writes: {error}")
    store = Store(tmp_path)
    writers = Writers(disk, tracker := Tracker(writes), change)
    with writes, copying(store.packed, "o-1", disk.files, Owner("shop", "o"), None, writers.advanced) as copy:
        copy.take(writers, tracker=tracker)
        copy.publish({})
    assert picture(store.restore("o-1")) == writers.instant
    return writers.read_in_pause


def fallocate(file, mode, offset, length):
    libc.fallocate(file, mode, ctypes.c_int64(offset), ctypes.c_int64(length))


def test_a_pause_reads_only_the_blocks_that_were_written(disk, tmp_path):
    chance = random.Random(0)
    (path := disk.files / "db").write_bytes(chance.randbytes(16 * MIB))
    with path.open("r+b", buffering=0) as file:
        read = copied(disk, tmp_path, lambda: os.pwrite(file.fileno(), b"row", chance.randrange(15 * MIB)))

    assert 0 < read < MIB / 2


def test_a_file_is_read_whole_if_a_write_was_missed(disk, tmp_path, monkeypatch):
    take_records, chance = block_writes._take_records, random.Random(0)
    monkeypatch.setattr(block_writes, "_take_records", lambda buffer: take_records(buffer)[:0])
    (path := disk.files / "db").write_bytes(chance.randbytes(8 * MIB))
    with path.open("r+b", buffering=0) as file:
        read = copied(disk, tmp_path, lambda: os.pwrite(file.fileno(), b"row", chance.randrange(7 * MIB)))

    assert read == 8 * MIB


@pytest.mark.parametrize("seed", range(6))
def test_a_copy_is_of_one_instant_whatever_is_done_to_its_files(disk, tmp_path, seed):
    chance, paths = random.Random(seed), [disk.files / name for name in "ab"]
    for path in paths:
        path.write_bytes(chance.randbytes(3 * MIB) + bytes(2 * MIB) + chance.randbytes(2 * MIB + 77))

    def change():
        for how in ("write", chance.choice(["write", "map", "resize", "swap", PUNCH, ZERO, COLLAPSE, INSERT])):
            with chance.choice(paths).open("r+b", buffering=0) as opened:
                size = os.fstat(file := opened.fileno()).st_size
                at, length = chance.randrange(size // PAGE - 9) * PAGE, chance.randrange(1, 9) * PAGE
                if how == "write":
                    os.pwrite(file, chance.randbytes(length - 5), at + 3)
                elif how == "map":
                    with mmap.mmap(file, 0) as pages:
                        pages[at : at + 9] = chance.randbytes(9)
                elif how == "resize":
                    os.ftruncate(file, size + chance.randrange(-MIB // 4, MIB))
                elif how == "swap":
                    spare = paths[0].rename(disk.files / "spare")
                    paths[1].rename(paths[0]), spare.rename(paths[1])
                else:
                    fallocate(file, how, at, length)

    copied(disk, tmp_path, change)
