"""The node's end of the link protocol: the handshake, frame numbers and the lease."""

from enum import Enum, auto

from berth.agent.machine.context import Context, Timer
from berth.agent.machine.effects import Send
from berth.model.link.messages import FromNode, Hello, NodeFrame, Sequencer
from berth.model.timeouts import stretched

LEASE_SHARE = 0.9
"""A node acts on this much of its lease, so that it has frozen its actors before the server replaces them."""
HEARTBEATS_PER_LEASE = 5
WELCOME_TIMEOUT_S = stretched(30.0)


class LinkState(Enum):
    DOWN = auto()
    AWAITING_WELCOME = auto()
    JOINED = auto()


class Link:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.state = LinkState.DOWN
        self.sequencer = Sequencer()
        self._lease_s = 0.0

    def opened(self, hello: Hello) -> None:
        self.state, self.sequencer = LinkState.AWAITING_WELCOME, Sequencer()
        self._context.emit(Send(NodeFrame(self.sequencer.stamp(), hello)))
        self._context.set_timer(Timer.HANG_UP, WELCOME_TIMEOUT_S)

    def welcomed(self, lease_s: float) -> None:
        self.state, self._lease_s, self._context.disconnected_at = LinkState.JOINED, lease_s, None

    def closed(self) -> None:
        if self.state is LinkState.JOINED:
            self._context.disconnected_at = self._context.now
        self.state, self._context.server_ahead_s = LinkState.DOWN, None

    def send(self, message: FromNode) -> None:
        """Dropped unless the node has joined."""
        if self.state is LinkState.JOINED:
            self._context.emit(Send(NodeFrame(self.sequencer.stamp(), message)))

    def renew_lease(self, stamp: float) -> float:
        """Returns when the node must fence itself. `stamp` is when it sent the frame that the server has answered."""
        until = stamp + self._lease_s * LEASE_SHARE
        self._context.set_timer(Timer.HANG_UP, self._lease_s)
        self._context.timers.set(Timer.FENCE, until)
        return until

    def note_time(self, server_time: float | None) -> None:
        self._context.server_ahead_s = None if server_time is None else server_time - self._context.now

    def schedule_heartbeat(self) -> None:
        self._context.set_timer(Timer.HEARTBEAT, self._lease_s / HEARTBEATS_PER_LEASE)
