"""When an actor is saved in the background, and whether it has run since.

A program that has the CPU runs timers and may call out, even with no request. So an actor is *clean* only if it was
frozen before it could go on from its save, and has not been thawed. That save can then stand as its suspend.

An actor is saved once it has settled after its last request; again when it is frozen, or is next in line for eviction,
which makes it clean; and whenever it has been running for `saveEvery`.
"""

from enum import Enum, auto

from berth.agent.machine import events
from berth.agent.machine.context import Context
from berth.agent.machine.task.activity import Activity
from berth.model.attempts import Launch, Save, SaveProblem, Snapshot, save_id, save_number
from berth.model.backoff import back_off_s
from berth.model.link.messages import Order, Want
from berth.model.quantities import show_seconds

SETTLE_S = 3.0
REST_S = 10.0
"""An actor that has been idle for so long is not busy, so `MAX_SHARE` does not apply to saving its last work."""
NEXT_IN_LINE_SETTLE_S = 0.1
"""After its last use, and after it has moved up. A wake moves the line up a moment before it is itself ordered."""
MAX_SHARE = 0.02
"""Of its time, how much an actor may spend held or paused for saves."""
DRAIN_S = 0.1
"""How long new requests are held so that those in flight can finish. One that is older already is not waited for."""
LONG_DRAIN_S = 1.0
"""The same, for an actor that has turned out not to be savable until they have."""
RETRY_S = 5.0
MAX_BACK_OFF_S = 300.0


class Stage(Enum):
    NONE = auto()
    DRAINING = auto()
    WRITING = auto()
    SYNCING = auto()
    """The program is free to go on, while its snapshot is checksummed and synced."""


class Saves:
    def __init__(self, attempt: str, launch: Launch | None, context: Context, activity: Activity) -> None:
        self._attempt, self._context, self._activity = attempt, context, activity
        self._enabled = bool(launch and launch.is_saved_unasked)
        self._every_s = launch.actor.save_every_s if launch and launch.actor else None
        self._order = Order(attempt, Want.RUN)
        self.stage = Stage.NONE
        self.latest: Save | None = None
        self.problem: SaveProblem | None = None
        self.still = False
        """It has been frozen ever since its last save was written."""
        self.alarm: float | None = None
        self.was_frozen = False
        """When the last try began."""
        self._dirty_since = self._dirty_before = context.now
        self._used = True
        self._follow_up_is_free = False
        self._longest_request_s, self._drain_s = 0.0, DRAIN_S
        self._waiting_since: float | None = None
        self._held_at = self._taken_at = self._paced_until = self._unheld_until = self._retry_at = 0.0
        self._pause_s = self._in_line_since = 0.0
        self._suspect = self._was_paced = self._was_at_rest = False
        self._failures = self._damaged = 0

    @property
    def clean(self) -> bool:
        return self.still and self.stage is Stage.NONE

    @property
    def hindrance(self) -> SaveProblem | None:
        """Why it may go unsaved for longer than `saveEvery`."""
        if self.problem or self._every_s is None or self._pause_s / MAX_SHARE <= self._every_s:
            return self.problem
        pause = show_seconds(self._pause_s)
        why = f"the last one paused it for {pause}, and saves get {MAX_SHARE:.0%} of its time."
        return SaveProblem(why, failed=False, paced=True)

    @property
    def next_in_line(self) -> bool:
        return self._order.next_in_line

    @property
    def holds_route(self) -> bool:
        return self.stage in (Stage.DRAINING, Stage.WRITING)

    # Facts.

    def ordered(self, order: Order) -> None:
        if not self.next_in_line:
            self._in_line_since = self._context.now
        self._order = order
        self._used |= order.awake_s > 0

    def became_ready(self) -> None:
        self._dirty_since = self._context.now

    def note_use(self) -> bool:
        """True if that may change what is due, which for nearly every request it does not."""
        if self._used:
            return self.stage is Stage.DRAINING
        self._used = True
        return True

    def traffic_seen(self, traffic: events.TrafficSeen) -> None:
        self._longest_request_s = traffic.longest_s

    def note_running(self) -> None:
        if self.still:
            self.still, self._dirty_since = False, self._context.now

    def found_damaged(self, snapshot: str) -> None:
        """It will never reach the server, so the next is not to wait for it."""
        if (number := save_number(snapshot)) > self._damaged:
            self._damaged, self._used = number, True
            self.still &= self.stage is Stage.SYNCING

    def written(self, *, suspect: bool) -> None:
        """It counts as still until the same step has left it thawed."""
        self._pay()
        self.stage, self.still, self._suspect = Stage.SYNCING, True, suspect
        self._used = self._activity.in_use

    def ended(self, event: events.ActionEnded) -> None:
        match event:
            case events.ActionSucceeded(result=Snapshot() as snapshot):
                self._made(snapshot)
            case events.ActionSucceeded(result=events.PutOff(why)):
                self._drain_s = LONG_DRAIN_S
                self._not_made(SaveProblem(why, failed=False), RETRY_S)
            case events.ActionFailed():
                self._failed(event.ending.message)
            case _:
                self._failed("It took too long.")

    def _made(self, snapshot: Snapshot) -> None:
        self.latest = Save(snapshot=snapshot, taken_at=self._taken_at, suspect=self._suspect)
        self.problem, self._failures, self._retry_at = None, 0, 0
        self._follow_up_is_free = not self.still and self._was_paced
        self._finish()

    def _failed(self, error: str) -> None:
        self._failures += 1
        self._not_made(SaveProblem(error, failed=True), RETRY_S + back_off_s(self._failures, MAX_BACK_OFF_S))

    def _not_made(self, problem: SaveProblem, pause_s: float) -> None:
        if self.stage is Stage.WRITING and problem.failed:
            self._pay()
        elif self.stage is Stage.WRITING:  # Requests were held in vain, which cannot happen again while it is idle.
            self._unheld_until = self._held_at + (self._context.now - self._held_at) / MAX_SHARE
        self.problem, self._retry_at = problem, self._context.now + pause_s
        self.still, self._used, self._dirty_since = False, True, min(self._dirty_since, self._dirty_before)
        self._finish()

    def _pay(self) -> None:
        """The debt adds up, so a save that was let ahead of its time puts off the next for both."""
        self._pause_s = self._context.now - self._held_at
        if not self._was_at_rest:
            self._paced_until = max(self._paced_until, self._held_at) + self._pause_s / MAX_SHARE

    def _finish(self) -> None:
        self.stage = Stage.NONE
        self._context.save_slots.leave(self._attempt)

    # Decisions.

    def begin_if_due(self, *, allowed: bool, frozen: bool) -> str | None:
        """The id of a save to write now. To be asked in each drive in which the task has no action under way."""
        now, ahead_s = self._context.now, self._context.server_ahead_s
        self.alarm = None
        if not self._enabled:
            return None
        if not allowed or ahead_s is None:
            self._stand_down()
            return None
        if self.stage is Stage.NONE and not self._take_turn(frozen):
            return None
        if self._activity.busy and self._longest_request_s < self._drain_s and now < self._held_at + self._drain_s:
            self.alarm = self._held_at + self._drain_s
            return None
        self.stage, self._taken_at, self.was_frozen = Stage.WRITING, now + ahead_s, frozen
        self._dirty_before = self._dirty_since
        return save_id(self._attempt, self._order.saves + 1)

    def _stand_down(self) -> None:
        self._waiting_since = None
        self._finish()

    def _take_turn(self, frozen: bool) -> bool:
        now, slots, due_at = self._context.now, self._context.save_slots, self._due_at(frozen)
        if due_at is None or due_at > now:
            self._stand_down()
            self.alarm = due_at
            return False
        self._waiting_since = self._waiting_since or now
        urgent = self.next_in_line or (self._every_s is not None and now >= self._dirty_since + self._every_s)
        if (opens_at := slots.opens_at(self._waiting_since, urgent=urgent)) is None or opens_at > now:
            slots.wait(self._attempt, urgent=urgent)
            self.alarm = opens_at
            return False
        slots.take(self._attempt)
        self._was_at_rest = self._used and self._activity.idle_for(REST_S)
        self._was_paced = self._was_at_rest or now >= self._paced_until
        self.stage, self._held_at, self._waiting_since = Stage.DRAINING, now, None
        return True

    def _due_at(self, frozen: bool) -> float | None:
        order, activity = self._order, self._activity
        unrecorded = self.latest is not None and save_number(self.latest.snapshot.id) > order.saves
        if self.still or unrecorded or (order.copying and order.saves != self._damaged):
            return None
        if (
            frozen
            and self.was_frozen
            and self.problem
            and not self.problem.failed
            and activity.last_used < self._held_at
        ):
            return None  # What stood in the way cannot go while it is frozen.
        times = []
        if self._every_s is not None:
            times.append(max(self._dirty_since + self._every_s, self._paced_until, self._unheld_until))
        if self._used:
            times.append(max(activity.idle_from + SETTLE_S, min(self._paced_until, activity.idle_from + REST_S)))
        # The save that makes an idle actor clean delays no request, so it need not wait out the one before.
        paced_until = 0 if self._follow_up_is_free and not self._used else self._paced_until
        if activity.freeze_after_s is not None:
            times.append(max(activity.idle_from + max(SETTLE_S, activity.freeze_after_s), paced_until))
        if order.next_in_line:
            times.append(max(max(activity.unused_from, self._in_line_since) + NEXT_IN_LINE_SETTLE_S, paced_until))
        return max(min(times), self._retry_at) if times else None
