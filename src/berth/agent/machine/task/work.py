"""Whether anything is at work in an actor that is to stay awake while that is so.

Only its guest can say. Work begins with a request, so the guest is asked a moment after each, and then for as long as
it finds any. Until it has answered, the actor counts as at work. Nothing stays connected in between, so nothing is in
the way of a save, and an agent that is restarted simply asks again.
"""

from berth.agent.machine.context import Context

FIRST_CHECK_S = 0.25
"""After a request. Calls that follow one another more closely cost no check."""
CHECK_EVERY_S = 2.0
UNKNOWN = "its guest does not say what it is doing"
"""It may be too busy to, and to freeze it would stall that."""


class Work:
    def __init__(self, context: Context, *, watched: bool, found: str) -> None:
        self._context, self.watched = context, watched
        self.found = found
        self.checked_at = -1.0
        """When the last check began."""
        self.seen_at = 0.0
        """The last moment at which there may have been any."""
        self._due_at: float | None = context.now if watched else None
        self._checking = False

    @property
    def possible(self) -> bool:
        return self._checking or self._due_at is not None

    @property
    def check_at(self) -> float | None:
        return self._due_at

    def may_have_begun(self) -> None:
        if self.watched:
            self._due_at = self._context.now + FIRST_CHECK_S

    def check_began(self) -> None:
        self._checking, self._due_at, self.checked_at = True, None, self._context.now

    def check_ended(self, found: str) -> None:
        if found or self.found:
            self.seen_at = self._context.now
        self._checking, self.found = False, found
        if found and self._due_at is None:
            self._due_at = self._context.now + CHECK_EVERY_S

    def check_abandoned(self) -> None:
        self._checking, self._due_at = False, self._context.now
