"""The interface between a request and the pool that gives it a connection to a program.

Until it has one a request is undelivered: no byte of it has left, so it can go to any route, any number of times.
"""

from abc import ABC, abstractmethod
from enum import IntEnum
from time import monotonic
from typing import Protocol

from berth.model.directory import Call
from berth.model.guards import Origin
from berth.router.errors import HttpError

GUEST_PORT = 0
"""The port that stands for an actor's guest. No `Host` can name it."""


class Disposition(IntEnum):
    """What is to become of a connection that is released."""

    REUSE = 0
    """It is between two messages, and fit for another request."""
    CLOSE = 1
    FLUSH = 2
    """Close it once the program has taken what was written."""
    RESET = 3
    """Close it in a way that the program cannot take for the end of its input."""
    HANG_UP = 4
    """Close it in order, but free its port at once. Kept for the usual minute, ports would run out at 500 a second."""


class Channel(Protocol):
    """A connection to a program, on this node or another. After `release` its request gets no more calls."""

    write_paused: bool
    reused: bool

    def write(self, data: bytes) -> None: ...
    def write_eof(self) -> None: ...
    def throttle(self, *, paused: bool) -> None: ...
    def release(self, disposition: Disposition) -> None: ...


class ProxyRequest(ABC):
    """An HTTP request, a TCP connection, a peer's request or the agent's own, as pools and the route table see it."""

    origin: Origin | None = None
    """None unless it is a client's HTTP request, which alone a service's or a stream's `access` concerns."""

    def __init__(self, host: str) -> None:
        self.host = host
        self.port: int | None = None
        """Inside an actor, if it is not for the program's own."""
        self.actor_only = False
        """Whether no service or stream may serve it."""
        self.call: Call | None = None
        self.attempt = ""
        """The one that it was last routed to."""
        self.pinned = False
        """Whether no other attempt may serve it, as with a peer's request."""
        self.fresh = False
        """Whether it needs a connection that has carried nothing yet."""
        self.delivered = False
        self.arrived_at = monotonic()
        """At the router by which it entered."""
        self.routed_at = 0.0
        self.connect_error: HttpError | None = None
        """Why its route has given it no connection so far."""
        self.refused_since: float | None = None

    def is_local(self) -> bool:
        """Whether `access: auto` lets it in with no token, at a router that is not exposed."""
        return True

    @property
    def subscribes(self) -> bool:
        """Whether it asks for no more than a stream's events."""
        return False

    def has_token(self, digest: str) -> bool:
        """Whether it may reach a workload that demands the token with this digest."""
        return False

    @abstractmethod
    def connected(self, channel: Channel) -> None: ...

    @abstractmethod
    def connect_failed(self, error: HttpError) -> None:
        """A try at connecting failed, and the pool will try again."""

    @abstractmethod
    def misdirected(self) -> None:
        """The attempt that it was meant for takes no requests."""

    @abstractmethod
    def received(self, data: bytes) -> None: ...

    @abstractmethod
    def drained(self) -> None:
        """The channel is no longer `write_paused`."""

    @abstractmethod
    def output_ended(self) -> None:
        """The program will send no more. It may still be reading."""

    @abstractmethod
    def disconnected(self, *, clean: bool) -> None:
        """The connection is gone, `clean` if all of the program's output came first. The channel is still held."""

    @abstractmethod
    def refuse(self, error: HttpError) -> None:
        """End with an error, and withdraw from the table."""
