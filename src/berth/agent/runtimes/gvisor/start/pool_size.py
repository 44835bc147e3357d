"""How many warm instances a revision should have: its `warm`, and more while new actors outrun the refills."""

MAX_EXTRA = 32
SHRINK_EVERY_S = 30.0


class PoolSize:
    def __init__(self, floor: int, now: float) -> None:
        self.floor, self.extra = floor, 0
        self._has_been_drawn_on = False
        self._period_began = now
        self._most_lacking = 0
        """The most that the pool was short of its target when an actor came, in this period."""

    @property
    def target(self) -> int:
        return self.floor + self.extra

    def note_arrival(self, ready: int, now: float) -> None:
        """It grows by one for each actor that comes before it is refilled, and takes the last instance or finds none.

        So a burst leaves it as large as the burst, and a stream as large as what comes during one refill.
        """
        lacking = self.target - ready if self._has_been_drawn_on else 0
        self._has_been_drawn_on = True
        if lacking > 0 and ready <= 1:
            self.extra = min(self.extra + 1, MAX_EXTRA)
            self._period_began, self._most_lacking = now, 0
        else:
            self._most_lacking = max(self._most_lacking, lacking)

    def review(self, now: float) -> None:
        """After each period without growth, it gives up half of what it did not need."""
        if now - self._period_began < SHRINK_EVERY_S:
            return
        # An actor that leaves one behind causes no growth.
        needed_extra = max(0, self._most_lacking + 2 - self.floor) if self._most_lacking else 0
        self.extra = min(self.extra, (self.extra + needed_extra) // 2)
        self._period_began, self._most_lacking = now, 0
