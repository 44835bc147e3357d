"""A task's small records: what is known of its program, what it has been ordered, and whose turn it waits for."""

from msgspec import Struct

from berth.agent.machine import events
from berth.model.attempts import Address, OutboundChange, OutboundReport
from berth.model.link.messages import Order, Want

MAX_TURN_WAIT_S = 60.0


class Execution(Struct):
    """What is known of the task's program on the host."""

    address: Address | None = None
    """None until it has been launched."""
    exit: events.Exited | None = None
    frozen: bool = False
    monitored: bool = False
    signalled: bool = False
    outbound_asked: OutboundChange | None = None
    outbound: OutboundReport | None = None


class Orders(Struct):
    latest: Order
    answered_ticket: int = 0
    """That of the last checkpoint order that was declined, or failed with `checkpoint_error`."""
    checkpoint_error: str | None = None

    def asks(self, want: Want) -> bool:
        return self.latest.want is want and self.latest.ticket > self.answered_ticket


class Turn(Struct):
    """A bounded wait for another task of the node to start or stop first."""

    waiting: bool = False
    deadline: float = 0.0

    def must_wait(self, blocked: bool, now: float) -> bool:
        deadline = self.deadline or now + MAX_TURN_WAIT_S
        self.waiting = blocked and now < deadline
        self.deadline = deadline if self.waiting else 0
        return self.waiting
