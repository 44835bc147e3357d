"""Packing behind the commit, by the real program."""

import asyncio
import random
import signal

import pytest

from berth.agent.storage import packer
from berth.model.attempts import RestoreNeeds
from berth.model.runtimes import RuntimeName
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory

PAGES = random.Random(0).randbytes(2 * packer.SMALL_BYTES)


@pytest.fixture
def directory(tmp_path):
    return SnapshotDirectory(tmp_path / "snapshots")


@pytest.fixture
async def packing(directory):
    yield (packing := packer.Packer(directory))
    await packing.close()


def save(directory, packing, name, pages=PAGES, restored=None, owner="actor"):
    (directory.images.begin(name) / "pages.img").write_bytes(pages)
    directory.images.commit(name, RestoreNeeds(runtime=RuntimeName.GVISOR))
    packing.add(name, Owner("shop", owner), name.partition("-")[0], restored)


def packs_of(directory, name):
    return directory.packed.manifest(name).files.keys() - {"layout"}


async def test_a_save_keeps_the_chunks_of_earlier_ones_that_are_deleted_before_it_is_packed(directory, packing):
    save(directory, packing, "a-1")
    assert await packing.packed("a-1")
    first = packs_of(directory, "a-1")
    for before, name in (("a-1", "a-2"), ("a-2", "a-3")):
        save(directory, packing, name, name.encode() + PAGES[3:])
        await packing.forget(before)
        directory.remove(before)
    assert await packing.packed("a-3")
    assert packs_of(directory, "a-3") > first


@pytest.mark.parametrize(("owner", "keeps_its_pack"), [("actor", True), ("another", False)])
async def test_only_the_same_owner_keeps_a_pack_with_a_page_that_it_lacks(directory, packing, owner, keeps_its_pack):
    save(directory, packing, "a")
    assert await packing.packed("a")
    save(directory, packing, "b", b"!" + PAGES[1:], owner=owner, restored="a" if keeps_its_pack else None)
    assert await packing.packed("b")
    assert (packs_of(directory, "a") <= packs_of(directory, "b")) == keeps_its_pack


async def test_a_packing_that_is_cut_short_leaves_no_pack_that_it_was_offered(directory, packing, monkeypatch):
    async def unlink_the_offers_and_die(snapshot, _owner):
        for path in directory.packed.draft(snapshot).iterdir():
            path.unlink()
        raise OSError("killed")

    save(directory, packing, "a-1")
    assert await packing.packed("a-1")
    monkeypatch.setattr(packing, "_pack_in_process", unlink_the_offers_and_die)
    save(directory, packing, "a-2")
    directory.remove("a-1")

    assert not await packing.packed("a-2")
    assert directory.packed.unused_packs() == []


async def test_the_next_agent_packs_what_the_last_one_left(directory, packing):
    save(directory, packing, "a")
    assert await packing.packed("a")
    save(directory, packing, "b", b"!" + PAGES[1:], restored="a")
    await packing.close()
    assert (directory.is_packed("b"), directory.packed.partial_ids()) == (False, [])

    await packing.recover()
    assert packs_of(directory, "b") > packs_of(directory, "a")


async def test_one_that_is_awaited_goes_ahead_of_those_that_wait_for_quiet(directory, packing, monkeypatch):
    monkeypatch.setattr(packer, "QUIET_S", 3600)
    monkeypatch.setattr(packer, "MAX_DELAY_S", 3600)
    for name in "ab":
        save(directory, packing, name)
    assert (await packing.packed("b"), directory.is_packed("a")) == (True, False)


async def test_the_program_is_replaced_if_it_dies_and_ends_with_its_input(directory, packing):
    save(directory, packing, "a")
    assert await packing.packed("a")
    (first,) = packing._processes._idle
    first.signal(signal.SIGKILL)
    await first.wait()
    save(directory, packing, "b")
    assert await packing.packed("b")

    (second,) = packing._processes._idle
    second.close_pipes()
    assert await asyncio.wait_for(second.wait(), 30) == 0


async def test_a_damaged_image_stays_as_it_is_and_is_named_once(directory, packing, caplog):
    save(directory, packing, "a")
    (directory.images.folder("a") / "pages.img").write_bytes(PAGES[::-1])
    assert [await packing.packed("a"), await packing.packed("a")] == [False, False]
    assert caplog.messages == ["Snapshot a stays whole for now: its file pages.img does not match its checksum"]
    assert directory.packed.partial_ids() == []
