import asyncio
from types import SimpleNamespace

import pytest

from berth.agent.runtimes.gvisor.start import spare_pool
from berth.model.spec.tasks import Outbound

SPEC = SimpleNamespace(namespace="default")


class Builder:
    """Builds numbers in place of sandboxes."""

    def __init__(self):
        self.built, self.destroyed = 0, []
        self.room = 100
        self.spares = spare_pool.SparePool(self.build, self.destroyed.append, self.admit)
        self.free_to_build = asyncio.Event()
        self.free_to_build.set()

    def admit(self, _size_bytes):
        return self.spares.holding.sandboxes < self.room

    async def build(self, _spec, _outbound):
        self.built = number = self.built + 1
        try:
            await self.free_to_build.wait()
        except asyncio.CancelledError:
            self.destroyed.append(number)
            raise
        return number

    async def settled(self):
        for _ in range(20):
            await asyncio.sleep(0)
        return self.built


@pytest.fixture
async def builder(monkeypatch):
    monkeypatch.setattr(spare_pool, "REFILL_DELAY_S", 0)
    builder = Builder()
    builder.spares.replenish("r", SPEC, Outbound())
    assert await builder.settled() == 2
    return builder


async def test_a_refill_waits_for_the_last_restore_to_end(builder):
    assert builder.spares.take("r", SPEC) == 1
    with builder.spares.starting("default"):
        with builder.spares.starting("default"):
            builder.spares.replenish("r", SPEC, Outbound())
        assert await builder.settled() == 2
    assert await builder.settled() == 3


async def test_another_namespaces_start_puts_off_no_refill(builder):
    with builder.spares.starting("noisy"):
        with builder.spares.starting("default"):
            assert builder.spares.take("r", SPEC) == 1
            builder.spares.replenish("r", SPEC, Outbound())
        assert await builder.settled() == 3


async def test_wakes_that_leave_no_quiet_still_find_spares(builder, monkeypatch):
    monkeypatch.setattr(spare_pool, "REFILL_DELAY_S", 3600)
    for number in range(1, 8):
        assert builder.spares.take("r", SPEC) == number
        with builder.spares.starting("default"):
            await builder.settled()
        builder.spares.replenish("r", SPEC, Outbound())


async def test_dropping_a_revision_removes_the_spare_that_is_half_built(builder):
    builder.free_to_build.clear()
    builder.spares.take("r", SPEC)
    builder.spares.replenish("r", SPEC, Outbound())
    assert await builder.settled() == 3

    await builder.spares.retain(set())

    assert sorted(builder.destroyed) == [2, 3]


async def test_a_spare_that_gave_way_is_built_again_when_there_is_room(builder):
    builder.room = 1
    builder.spares.shed()
    builder.spares.review(unused_after_s=3600)
    assert (await builder.settled(), builder.destroyed) == (2, [2])

    builder.room = 2
    builder.spares.review(unused_after_s=3600)

    assert await builder.settled() == 3


async def test_the_spares_of_an_unused_revision_go(builder):
    builder.spares.review(unused_after_s=0)

    assert (await builder.settled(), builder.destroyed, builder.spares.in_use) == (2, [1, 2], False)


async def test_a_namespace_with_many_revisions_pushes_out_only_its_own():
    spares, noisy = Builder().spares, SimpleNamespace(namespace="noisy")
    spares.replenish("quiet", SPEC, Outbound())
    for number in range(10):
        spares.replenish(f"r{number}", noisy, Outbound())

    assert [spares.note_use(each) for each in ("quiet", "r6", "r7", "r9")] == [True, False, True, True]
    await spares.retain(set())
