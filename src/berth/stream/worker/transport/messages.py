"""The messages between workers. A caller sends requests to a worker's data port, and gets the replies."""

from msgspec import Struct

from berth.stream.processing.watermarks import Progress

KEEPALIVE_S = 1.0
"""A caller sends something at least this often, and is answered."""
PEER_TIMEOUT_S = 10.0
"""A peer that has sent nothing for this long is no longer waited for."""
DRAIN_TIMEOUT_S = 2.5
"""The same, once either end is stopping."""
WINDOW = 4
"""So many deliveries of a link may be without a receipt."""


class Message(Struct, frozen=True, array_like=True, tag=True):
    pass


class Request(Message, frozen=True):
    to: str
    """An attempt. The port of one that has died may be another's by now."""
    link: bytes
    """Names the conversation, which outlives a TCP connection."""


class Delivery(Request, frozen=True):
    sender: int | None
    """Its index in the stage before. None for events that were pushed."""
    number: int
    events: int
    data: bytes
    progress: Progress


class Receipt(Message, frozen=True):
    """The delivery has been processed. Any earlier one that has no receipt never will."""

    number: int


class Ping(Request, frozen=True):
    sender: int | None
    sent: int
    """The number of the latest delivery."""


class Pong(Message, frozen=True):
    settled: int
    """No delivery up to this one will get a receipt from now on."""


class Fetch(Request, frozen=True):
    """Opens a tap, or keeps it open."""

    query: str | None
    from_start: bool
    """The subscription is older than the worker, and so is owed its first events."""
    counted: bool
    """The worker is to count it as a subscriber, since no other does."""
    wanted: bool
    """Send the next lines once there are any."""


class Lines(Message, frozen=True):
    events: int
    data: bytes
    offset: int
    """How many events the tap has sent or lost before these."""


class TapState(Message, frozen=True):
    stopping: bool
    ended: bool
    offset: int


class Hangup(Request, frozen=True):
    pass


AnyRequest = Delivery | Ping | Fetch | Hangup
AnyReply = Receipt | Pong | Lines | TapState
