import asyncio

import pytest

from berth.agent.runtimes.gvisor.start import spares

RECIPE = object()


class Yard:
    """Builds numbers in place of sandboxes."""

    def __init__(self):
        self.spares = spares.Spares(self.build, self.destroy)
        self.built, self.destroyed = 0, []
        self.free_to_build = asyncio.Event()
        self.free_to_build.set()

    async def build(self, _recipe):
        self.built = number = self.built + 1
        try:
            await self.free_to_build.wait()
        except asyncio.CancelledError:
            self.spares.discard(number)
            raise
        return number

    async def destroy(self, number):
        await asyncio.sleep(0)
        self.destroyed.append(number)

    async def settled(self):
        for _ in range(20):
            await asyncio.sleep(0)
        return self.built


@pytest.fixture
async def yard(monkeypatch):
    monkeypatch.setattr(spares, "REFILL_DELAY_S", 0)
    yard = Yard()
    yard.spares.stock("r", RECIPE)
    assert await yard.settled() == 2
    return yard


async def test_a_refill_waits_for_the_last_restore_to_end(yard):
    assert yard.spares.take("r", RECIPE) == 1
    with yard.spares.starting():
        with yard.spares.starting():
            yard.spares.stock("r", RECIPE)
        assert await yard.settled() == 2
    assert await yard.settled() == 3


async def test_wakes_that_leave_no_lull_still_find_spares(yard, monkeypatch):
    monkeypatch.setattr(spares, "REFILL_DELAY_S", 3600)
    for number in range(1, 8):
        assert yard.spares.take("r", RECIPE) == number
        with yard.spares.starting():
            await yard.settled()
        yard.spares.stock("r", RECIPE)


async def test_dropping_a_revision_removes_the_spare_that_is_half_built(yard):
    yard.free_to_build.clear()
    yard.spares.take("r", RECIPE)
    yard.spares.stock("r", RECIPE)
    assert await yard.settled() == 3

    await yard.spares.retain(set())

    assert sorted(yard.destroyed) == [2, 3]
