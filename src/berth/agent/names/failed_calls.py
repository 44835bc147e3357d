"""Tells the server of calls that have failed, seldom enough that no caller can flood it."""

from collections.abc import Callable

from berth.model.directory import CallFault, FailedCall
from berth.system.clock import uptime

REPEAT_AFTER_S = 30.0
MAX_PER_PERIOD = 256


class FailedCalls:
    def __init__(self) -> None:
        self.report: Callable[[FailedCall], None] = lambda _: None
        self._told: set[tuple[str, CallFault]] = set()
        self._period_ends_at = 0.0

    def note(self, call: FailedCall | None) -> None:
        if (now := uptime()) >= self._period_ends_at:
            self._told, self._period_ends_at = set(), now + REPEAT_AFTER_S
        if call and (call.host, call.fault) not in self._told and len(self._told) < MAX_PER_PERIOD:
            self._told.add((call.host, call.fault))
            self.report(call)
