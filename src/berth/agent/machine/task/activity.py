"""A task's requests in flight, and for an actor, when it has been idle for long enough to be frozen or suspended."""

from berth.agent.machine.context import Context
from berth.agent.machine.task.work import Work
from berth.model.attempts import ActorLaunch

FIRST_REQUEST_S = 1.0
"""How long a woken actor is kept for the request that woke it."""
MIN_IDLE_CHECK_S = 0.05


class Activity:
    def __init__(self, context: Context, actor: ActorLaunch | None, work: str) -> None:
        """`work` is what an earlier agent had found."""
        self._context = context
        self.work = Work(context, watched=bool(actor and actor.awake_while_at_work), found=work)
        self.freeze_after_s = actor.freeze_after_s if actor else None
        self.suspend_after_s = actor.suspend_after_s if actor else None
        self._expects_request = bool(actor and actor.awaited)
        self.busy = False
        self.last_used = context.now
        self._reserved_until = self._awake_until = 0.0

    @property
    def in_use(self) -> bool:
        return self.busy or self.work.possible or self._context.now < max(self._reserved_until, self._awake_until)

    @property
    def idle_from(self) -> float:
        """While it is busy, a moment from now. Alarms go by this, so the end of a request never touches a timer."""
        if self.busy or self.work.possible:
            return max(self._context.now + MIN_IDLE_CHECK_S, self._awake_until)
        return max(self.last_used, self.work.seen_at, self._awake_until)

    @property
    def work_check_at(self) -> float | None:
        return None if self.busy else self.work.check_at

    @property
    def unused_from(self) -> float:
        return max(self.idle_from, self._reserved_until)

    def used(self, busy: bool) -> None:
        self.busy, self.last_used, self._reserved_until = busy, self._context.now, 0
        self.work.may_have_begun()

    def became_ready(self) -> None:
        self.last_used = self._context.now
        self.work.may_have_begun()
        if self._expects_request:
            self._reserved_until = self.last_used + FIRST_REQUEST_S

    def keep_awake(self, for_s: float | None) -> None:
        self._awake_until = self._context.now + for_s if for_s else 0

    def idle_for(self, period_s: float | None) -> bool:
        return period_s is not None and not self.busy and self._context.now >= self.idle_from + period_s

    def alarms(self, *, running: bool) -> list[float]:
        idle_from, periods = self.idle_from, (self.freeze_after_s, self.suspend_after_s) if running else ()
        return [self._reserved_until, self._awake_until, *(idle_from + each for each in periods if each is not None)]
