from hypothesis import given, seed, settings
from hypothesis import strategies as st

from berth.agent.runtimes.gvisor.start.pool_size import MAX_EXTRA, SHRINK_EVERY_S, PoolSize

REFILL_S = 1.0


class Pool:
    """Every instance that it lacks is started at once, and takes `REFILL_S`. Times are rounded, so that none drifts."""

    def __init__(self, floor):
        self.size, self.now, self.ready_at = PoolSize(floor, 0), 0.0, [0.0] * floor

    def wait(self, duration_s):
        until = round(self.now + duration_s, 6)
        while self.now < until:
            self.now = min(until, self.now + 1)
            self.size.review(self.now)
            del self.ready_at[self.size.target :]

    def arrive(self):
        """Whether it found an instance."""
        self.size.note_arrival(ready := sum(at <= self.now for at in self.ready_at), self.now)
        del self.ready_at[: min(ready, 1)]
        self.ready_at += [round(self.now + REFILL_S, 6)] * (self.size.target - len(self.ready_at))
        return ready > 0

    def stream(self, count, period_s):
        return [self.wait(period_s) or self.arrive() for _ in range(count)]


floors = st.integers(1, 8)
quick = settings(max_examples=40, deadline=None, database=None)


@seed(0)
@quick
@given(floors, st.floats(1.01, 100))
def test_a_pool_that_keeps_up_stays_at_its_floor(floor, period_s):
    pool = Pool(floor)

    assert all(pool.stream(10, period_s))
    assert pool.size.target == floor


@seed(0)
@quick
@given(floors, st.integers(1, MAX_EXTRA))
def test_the_second_burst_of_a_size_is_all_warm(floor, count):
    pool = Pool(floor)
    pool.stream(count, 0)
    pool.wait(2 * REFILL_S)

    assert all(pool.stream(count, 0))


@seed(0)
@quick
@given(floors, st.integers(50, 1000).map(lambda ms: ms / 1000))
def test_a_stream_is_soon_all_warm_and_stays_so_with_little_to_spare(floor, period_s):
    pool = Pool(floor)
    pool.stream(int(5 / period_s), period_s)

    assert all(pool.stream(int(5 * SHRINK_EVERY_S / period_s), period_s))
    assert pool.size.target <= max(floor, REFILL_S / period_s + 3)


@seed(0)
@quick
@given(floors, st.lists(st.tuples(st.integers(1, 100), st.floats(0, 2)), max_size=6), st.booleans())
def test_it_is_bounded_and_returns_to_its_floor(floor, streams, trickles):
    pool = Pool(floor)
    for count, period_s in streams:
        pool.stream(count, period_s)
        assert floor <= pool.size.target <= floor + MAX_EXTRA

    for _ in range(8):
        pool.stream(3, SHRINK_EVERY_S / 3) if trickles else pool.wait(SHRINK_EVERY_S)

    assert pool.size.target == floor
