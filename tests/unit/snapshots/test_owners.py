"""Owners share chunks, and yet what only one of them held goes when it does."""

import os
import random
from collections import defaultdict

import pytest

from berth.model.attempts import RestoreNeeds
from berth.model.runtimes import RuntimeName
from berth.snapshots.chunks import packs, writer
from berth.snapshots.chunks.cutting import PAGE_BYTES, split
from berth.snapshots.chunks.offers import Offers, Owner
from berth.snapshots.directory import SnapshotDirectory

SEEDS = range(8)


class Node:
    """A snapshot's name is its owner's, a dash and a number."""

    def __init__(self, path):
        self.directory = SnapshotDirectory(path)

    def begin(self, name, pages, parent=None):
        (self.directory.images.begin(name) / "pages.img").write_bytes(b"".join(pages))
        self.directory.images.commit(name, RestoreNeeds(runtime=RuntimeName.GVISOR))
        self.directory.packed.begin(name)
        if parent:
            self.directory.packed.inherit(name, parent, owner_of(name))

    def finish(self, name, neighbour=None):
        if neighbour:
            self.directory.packed.borrow(name, neighbour)
        self.directory.pack(name, Owner("shop", owner_of(name)))
        self.directory.images.remove(name)

    def save(self, name, pages, parent=None, neighbour=None):
        """Returns how many pages more are then stored."""
        before = len(self.stored())
        self.begin(name, pages, parent)
        self.finish(name, neighbour)
        return len(self.stored()) - before

    def load(self, name):
        self.directory.assemble(name)
        data = (self.directory.images.folder(name) / "pages.img").read_bytes()
        self.directory.images.remove(name)
        return data

    def stored(self, name=None):
        """The pages in a snapshot's packs, which are what a server or a bucket gets, or else in any pack at all."""
        folder = self.directory.packed.folder(name) if name else self.directory.path
        paths = {path.name: path for path in folder.rglob("pack-*")}.values()
        return [page for path in paths for page in split(packs.read_chunks(path), packs.read_index(path).sizes)]


def owner_of(snapshot):
    return snapshot.partition("-")[0]


def new_pages(dice, count):
    return [dice.randbytes(16).ljust(PAGE_BYTES) for _ in range(count)]


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return Node(tmp_path / "snapshots")


def play_history(node, seed):
    """Owners start, fork, save and go. Some saves are packed only after later ones have begun."""
    dice, kept, unpacked, held = random.Random(seed), {}, [], defaultdict(set)
    program = new_pages(dice, 40)
    for step in range(30):
        parent = dice.choice(sorted(kept)) if kept and dice.random() < 0.75 else None
        owner = owner_of(parent) if parent and dice.random() < 0.5 else f"owner{step}"
        before = kept[parent] if parent else program
        changing = dice.choice([0, 0.1, 0.1, 0.3, 0.8])
        pages = [new_pages(dice, 1)[0] if dice.random() < changing else page for page in before]
        held[owner].update(pages, before if parent else ())
        node.begin(name := f"{owner}-{step}", pages, parent)
        kept[name] = pages
        unpacked.append(name)
        if dice.random() < 0.3:
            continue
        while unpacked:
            node.finish(name := unpacked.pop(dice.randrange(len(unpacked))), dice.choice(sorted(kept)))
            assert node.load(name) == b"".join(kept[name])
            assert len(set(node.stored(name)) - held[owner_of(name)]) == 0, "pages would outlive their owners"
        if dice.random() < 0.4:
            del held[gone := dice.choice(sorted(held))]
            for name in [each for each in kept if owner_of(each) == gone]:
                node.directory.remove(name)
                del kept[name]
        assert len(set(node.stored()).difference(*held.values())) == 0, "pages have outlived their owners"


@pytest.mark.parametrize("seed", SEEDS)
def test_every_stored_page_has_been_held_by_an_owner_that_still_exists(node, monkeypatch, seed):
    monkeypatch.setattr(writer, "MIN_COMMON_BYTES", 4 * PAGE_BYTES)
    play_history(node, seed)


def take_any_pack(offers, _wanted):
    return offers._found.values()


def take_a_parents_packs_whole(offers, _wanted):
    return [offer for name, offer in offers._found.items() if name in offers._of_parents]


@pytest.mark.parametrize("careless", [take_any_pack, take_a_parents_packs_whole])
def test_a_history_finds_the_leak_of_a_careless_writer(node, monkeypatch, careless):
    def play_all():
        for seed in SEEDS:
            play_history(Node(node.directory.path / str(seed)), seed)

    monkeypatch.setattr(Offers, "allowed", careless)
    with pytest.raises(AssertionError, match="outlive"):
        play_all()


def test_what_neighbours_have_in_common_comes_to_be_stored_once(node):
    program = new_pages(dice := random.Random(0), 40)
    added = [node.save(f"{each}-1", new_pages(dice, 5) + program, neighbour=f"{each - 1}-1") for each in range(4)]
    assert added == [45, 45, 5, 5]


def test_forks_share_one_copy_of_a_pack_without_what_their_source_had_overwritten(node):
    old, new, *rest = new_pages(random.Random(0), 40)
    assert [node.save("a-1", [old, *rest]), node.save("a-2", [new, *rest], "a-1")] == [39, 1]
    assert [node.save(f"{fork}-1", [new, *rest], "a-2") for fork in "bc"] == [38, 0]


def test_an_owner_keeps_its_packs_through_a_save_that_was_never_packed(node):
    old, new, *rest = new_pages(random.Random(0), 40)
    node.save("a-1", [old, *rest])
    node.begin("a-2", [new, *rest], "a-1")
    node.directory.remove("a-1")
    assert node.save("a-3", [new, *rest], "a-2") == 1
