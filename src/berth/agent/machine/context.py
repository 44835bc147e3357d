"""What all parts of the machine share: the time, the node's condition, its timers and the current step's effects."""

from enum import Enum, auto
from typing import NamedTuple

from berth.agent.machine.effects import Effect
from berth.agent.machine.save_slots import SaveSlots
from berth.core.timers import Timers


class Timer(Enum):
    HEARTBEAT = auto()
    FENCE = auto()
    HANG_UP = auto()
    RETRY_DISCARD = auto()
    REPORT = auto()
    SAMPLES = auto()
    ABANDON_UPLOADS = auto()


class RepeatWake(NamedTuple):
    host: str


TimerKey = Timer | RepeatWake | str
"""A task's timer has its attempt's id as its key."""


class Context:
    def __init__(self) -> None:
        self.now = 0.0
        self.fenced = True
        """The lease has run out, so this node's actors may have successors."""
        self.leaving = False
        self.disconnected_at: float | None = None
        """When the node lost the server, if it had it and has not got it back."""
        self.server_ahead_s: float | None = None
        """The server's clock is at least this far ahead of `now`. Known while the node is joined."""
        self.save_slots = SaveSlots()
        self.timers: Timers[TimerKey] = Timers()
        self.effects: list[Effect] = []

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)

    def set_timer(self, key: TimerKey, after_s: float) -> None:
        self.timers.set(key, self.now + after_s)
