"""An alarm as its node delivers it: a request like any other, so it thaws its actor and keeps it from being idle."""

import asyncio

from berth.model.link.calls import ALARM_TIMEOUT_S, AlarmFired, FireAlarm
from berth.model.quantities import show_seconds
from berth.router.downstream.base import RoutedRequest
from berth.router.errors import HttpError, ParseError
from berth.router.http.bodies import Body
from berth.router.http.heads import ResponseHead
from berth.router.http.syntax import head_length
from berth.router.request import Channel, Disposition
from berth.router.routing.table import RouteTable

VISIT_S = 1.0
"""How long an alarm with no path counts as a request in flight."""


async def fire(table: RouteTable, alarm: FireAlarm) -> AlarmFired:
    request = _AlarmRequest(table, alarm)
    try:
        table.admit(request)
        if alarm.path is None:
            routed = request in table.route_of
            await asyncio.wait([request.result], timeout=VISIT_S)
            return AlarmFired(missed=request.result.done() or not routed)
        await asyncio.wait([request.result], timeout=table.limits.wait_s)
        if not (request.result.done() or request.delivered):
            table.expire(request)
        await asyncio.wait([request.result], timeout=ALARM_TIMEOUT_S)
        request.end(f"The program did not answer within {show_seconds(ALARM_TIMEOUT_S)}.")
        return request.result.result()
    finally:
        request.finish(Disposition.CLOSE)


class _AlarmRequest(RoutedRequest):
    def __init__(self, table: RouteTable, alarm: FireAlarm) -> None:
        super().__init__(table, alarm.host)
        self.attempt, self.pinned, self.fresh = alarm.attempt, True, True
        self.delivered = alarm.path is None  # Then it is given no connection.
        self.result: asyncio.Future[AlarmFired] = asyncio.Future()
        self._alarm = alarm
        self._head, self._status = b"", 0
        self._body: Body | None = None

    def end(self, unanswered: str) -> None:
        """A status that has come stands, whatever becomes of the body."""
        refusal = f"The program answered POST {self._alarm.path} with {self._status}." if self._status else unanswered
        self._conclude(AlarmFired(None if 200 <= self._status < 300 else refusal))

    def _conclude(self, result: AlarmFired) -> None:
        if not self.result.done():
            self.result.set_result(result)
        self.finish(Disposition.CLOSE)

    def has_token(self, digest: str) -> bool:
        """Whoever set the alarm was allowed to."""
        return True

    def deliver(self, channel: Channel) -> None:
        alarm = self._alarm
        fields = f"Host: {alarm.host}.localhost\r\nX-Berth-Alarm: {alarm.name}\r\nX-Berth-Alarm-Id: {alarm.id}\r\n"
        channel.write(f"POST {alarm.path} HTTP/1.1\r\n{fields}Content-Length: 0\r\nConnection: close\r\n\r\n".encode())

    def received(self, data: bytes) -> None:
        try:
            if self._body is None:
                data = self._read_heads(self._head + data)
            if self._body:
                self._body.read(data)
                if self._body.done:
                    self.end("")
        except ParseError as error:
            self.end(f"The program did not answer in HTTP/1.1: {error}.")

    def _read_heads(self, data: bytes) -> bytes:
        """Returns what follows the last."""
        limit = self._table.limits.head_bytes
        while length := head_length(data, limit):
            head, data = ResponseHead(data[:length]), data[length:]
            if head.status >= 200:
                self._status, self._body = head.status, head.body()
                return data
        if len(data) >= limit:
            raise ParseError(f"the head exceeds {limit} bytes")
        self._head = data
        return b""

    def drained(self) -> None:
        pass

    def output_ended(self) -> None:
        self.disconnected(clean=True)

    def disconnected(self, *, clean: bool) -> None:
        if self.suspension():
            self.end("The actor was suspended before it answered.")
        else:
            self.end("The program closed the connection without an answer. See `berth logs`.")

    def misdirected(self) -> None:
        self._conclude(AlarmFired(missed=True))

    def refuse(self, error: HttpError) -> None:
        self.end(error.message)
