"""What every sort of request does with the route table and with its channel."""

from abc import abstractmethod
from http import HTTPStatus
from time import monotonic

from berth.model.directory import CallFault, FailedCall
from berth.router.errors import HttpError, suspended
from berth.router.request import Channel, Disposition, ProxyRequest
from berth.router.routing.table import RouteTable


class RoutedRequest(ProxyRequest):
    def __init__(self, table: RouteTable, host: str) -> None:
        super().__init__(host)
        self.channel: Channel | None = None
        self.finished = False
        self._table = table

    @abstractmethod
    def deliver(self, channel: Channel) -> None:
        """Begin to use the channel."""

    def connected(self, channel: Channel) -> None:
        route = self._table.route_of[self]
        if route.exclusive and not self._table.leased:  # It ran out while the connection was being made.
            channel.release(Disposition.CLOSE)
            self._table.resubmit(self)
        else:
            self.channel, self.delivered = channel, True
            self.deliver(channel)
            if route.woken:
                self._table.count_wake(route, self)

    def connect_failed(self, error: HttpError) -> None:
        """Only a program that refuses connections cuts the wait short."""
        self.connect_error = error
        if error.status is HTTPStatus.BAD_GATEWAY:
            self.refused_since = self.refused_since or monotonic()
            if monotonic() >= self.refused_since + self._table.limits.refused_s:
                if self.call:
                    self._table.note_failed_call(FailedCall(self.host, CallFault.REFUSED, self.call.port))
                self.refuse(error)
                return
        self._table.fail_over(self)

    def misdirected(self) -> None:
        self._table.misdirect(self)

    def check_wait(self, now: float) -> None:
        limits = self._table.limits
        if now >= self.arrived_at + limits.wait_s:
            self._table.expire(self)
        elif self in self._table.route_of and now >= self.routed_at + limits.connect_s:
            self._table.fail_over(self)

    def suspension(self) -> HttpError | None:
        """What to say of a connection that has ended, if the cause is a suspend and not the program."""
        route = self._table.route_of.get(self)
        return suspended(self.host) if route and route.suspended else None

    def throttle(self, *, paused: bool) -> None:
        """Read from the program only as fast as its output is taken."""
        if self.channel:
            self.channel.throttle(paused=paused)

    def finish(self, disposition: Disposition) -> None:
        """Release the channel, if there is one, and withdraw from the table."""
        channel, self.channel, self.finished = self.channel, None, True
        if channel:
            channel.release(disposition)
        self._table.withdraw(self)
