"""The one host action that an attempt may have under way: its deadline, and the back-off after it has failed."""

from berth.agent.machine.context import Context
from berth.agent.machine.effects import (
    Action,
    AwaitReady,
    Begin,
    Cancel,
    Checkpoint,
    CheckReady,
    CheckWork,
    Destroy,
    Start,
    Stop,
    TakeSave,
)
from berth.model.attempts import Progress
from berth.model.backoff import back_off_s
from berth.model.link.messages import CHECKPOINT_TIMEOUT_S, CLEAN_UP_TIMEOUT_S
from berth.model.quantities import seconds
from berth.model.timeouts import stretched

CHECKPOINT_RETRY_S = 5.0
SAVE_PAUSE_TIMEOUT_S = stretched(20.0)
"""Requests wait while a save is written, and must not run out of time."""
WORK_CHECK_TIMEOUT_S = stretched(5.0)
PROBE_MARGIN_S = 5.0
"""A probe has a timeout of its own, which comes first."""


class CurrentAction:
    def __init__(self, attempt: str, context: Context) -> None:
        self._attempt, self._context = attempt, context
        self.action: Action | None = None
        self.deadline: float | None = None
        """None if the action has been cancelled. It keeps the slot until it has ended."""
        self.progress: Progress | None = None
        self._progressed_at = context.now
        """The start timeout counts from here, for `Start` and `AwaitReady` together."""
        self.failures = 0
        self.retry_at = 0.0

    @property
    def may_retry(self) -> bool:
        return self.retry_at <= self._context.now

    def begin(self, action: Action) -> None:
        self.action, self.deadline = action, self._deadline_for(action)
        self._context.emit(Begin(self._attempt, action))

    def progressed(self, progress: Progress | None) -> None:
        if isinstance(self.action, Start) and self.deadline is not None:
            self.progress, self.deadline = progress, self._deadline_for(self.action)

    def save_written(self) -> None:
        if self.deadline is not None:
            self.deadline = self._context.now + CHECKPOINT_TIMEOUT_S

    def cancel(self) -> None:
        if self.deadline is not None:
            self.deadline = None
            self._context.emit(Cancel(self._attempt))

    def cancel_if_late(self) -> None:
        if self.deadline is not None and self.deadline <= self._context.now:
            self.cancel()

    def clear(self) -> None:
        self.action = self.deadline = self.progress = None

    def back_off_checkpoint(self) -> None:
        self.failures += 1
        self.retry_at = self._context.now + CHECKPOINT_RETRY_S + back_off_s(self.failures, cap_s=300)

    def back_off_destroy(self) -> None:
        self.failures += 1
        self.retry_at = self._context.now + back_off_s(self.failures + 1)

    def _deadline_for(self, action: Action) -> float:
        now = self._context.now
        match action:
            case Start(launch):
                self._progressed_at = now
                return now + launch.start_timeout_s
            case AwaitReady(launch):
                return self._progressed_at + launch.start_timeout_s
            case CheckReady(launch):
                return now + stretched(seconds(launch.actor_probe.timeout) + PROBE_MARGIN_S)
            case CheckWork():
                return now + WORK_CHECK_TIMEOUT_S
            case Checkpoint():
                return now + CHECKPOINT_TIMEOUT_S
            case TakeSave():
                return now + SAVE_PAUSE_TIMEOUT_S
            case Stop(launch):
                return now + seconds(launch.task.stop_grace) + 1
            case Destroy():
                return now + CLEAN_UP_TIMEOUT_S
