"""What an HTTP request, a TCP connection and a peer's visit have in common: each borrows a connection to a program.

Until it has one a request is undelivered: no byte of it has left, so it can go to any route, any number of times.
"""

from abc import ABC, abstractmethod
from enum import IntEnum
from http import HTTPStatus
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from berth.router.errors import Refusal

if TYPE_CHECKING:
    from berth.router.routing.routes import Route
    from berth.router.routing.table import RouteTable

GUEST = 0
"""The port that stands for an actor's guest. No `Host` can name it."""


class Parting(IntEnum):
    """What is to become of a connection that is given back."""

    KEEP = 0
    """It is between two messages, and fit for another request."""
    CLOSE = 1
    FLUSH = 2
    """Close it once the program has taken what was written."""
    RESET = 3
    """Close it in a way that the program cannot take for the end of its input."""


class Channel(Protocol):
    """A borrowed connection to a program, on this node or another. After `release` its borrower hears no more."""

    choked: bool
    reused: bool

    def write(self, data: bytes) -> None: ...
    def write_eof(self) -> None: ...
    def throttle(self, *, paused: bool) -> None: ...
    def release(self, parting: Parting) -> None: ...


class Request(ABC):
    def __init__(self, table: "RouteTable", host: str) -> None:
        self.host = host
        self.port: int | None = None
        """Inside an actor, if it is not for the program's own."""
        self.attempt: str | None = None
        """Set only for a peer's visit, which no other attempt may serve."""
        self.fresh = False
        """Whether it needs a connection that has carried nothing yet."""
        self.route: Route | None = None
        self.routed_at = 0.0
        self.delivered = False
        self.obstacle: Refusal | None = None
        """Why its route has given it no connection so far."""
        self.refused_since: float | None = None
        self.arrived_at = monotonic()
        """At the router by which it entered."""
        self._table = table

    # While it is undelivered.

    def bears(self, digest: str) -> bool:
        """Whether it may reach an actor that demands the token with this digest."""
        return False

    def connected(self, channel: Channel) -> None:
        assert self.route
        if self.route.exclusive and not self._table.leased:  # It ran out while the connection was being made.
            channel.release(Parting.CLOSE)
            self._table.resubmit(self)
        else:
            route, self.delivered = self.route, True
            self.deliver(channel)
            if route.woken:
                self._table.count_wake(route, self)

    def thwarted(self, obstacle: Refusal) -> None:
        """A try at connecting failed, and the route will try again. Only a program's refusals cut the wait short."""
        self.obstacle = obstacle
        if obstacle.status is HTTPStatus.BAD_GATEWAY:
            self.refused_since = self.refused_since or monotonic()
            if monotonic() >= self.refused_since + self._table.limits.refused_s:
                self.refuse(obstacle)
                return
        self._table.pass_over(self)

    def bounced(self) -> None:
        """The attempt that it was meant for takes no requests."""
        self._table.bounce(self)

    def check_wait(self, now: float) -> None:
        limits = self._table.limits
        if now >= self.arrived_at + limits.wait_s:
            self._table.expire(self)
        elif self.route and now >= self.routed_at + limits.connect_s:
            self._table.pass_over(self)

    # What each sort does in its own way.

    @abstractmethod
    def deliver(self, channel: Channel) -> None: ...

    @abstractmethod
    def received(self, data: bytes) -> None: ...

    @abstractmethod
    def drained(self) -> None:
        """The channel is no longer choked."""

    @abstractmethod
    def output_ended(self) -> None:
        """The program will send no more. It may still be reading."""

    @abstractmethod
    def disconnected(self, *, clean: bool) -> None:
        """The connection is gone, `clean` if all of the program's output came first. The channel is still held."""

    @abstractmethod
    def refuse(self, refusal: Refusal) -> None:
        """End with an error: release the channel, if there is one, and withdraw from the table."""
